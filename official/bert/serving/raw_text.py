"""Takes raw texts through a finished classifier, tagger or SQuAD model, or a bare encoder."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer

from official.bert.classifier import tagging, task_features, words
from official.bert.classifier.heads import Head, stacked
from official.bert.classifier.tasks import InputExample
from official.bert.pretrained.initial_model import ConfigAndTokenizer
from official.bert.sequences import Sequences
from official.bert.serving.pooling import Pooling
from official.bert.squad import answering, windowing
from official.utils.data.squad import Question
from official.utils.run.finished import FinishedModel, TextReader, Texts

_log = logging.getLogger(__name__)

_BATCH_SIZE = 16

Outputs = dict[str, Any]
Columns = Mapping[str, np.ndarray]


class Reader(TextReader):
    """Gives the embeddings of an encoder, with or without a head. Subclasses read the head."""

    optional_column: str | None = "text_pair"

    def __init__(self, model: FinishedModel, pool: Pooling | None = None) -> None:
        super().__init__(model)
        run, self._params, self._pool = model.run, model.params, pool or Pooling()
        bert = ConfigAndTokenizer.of_run(run) if run else ConfigAndTokenizer.of(model.params)
        self._tokenizer = bert.require_tokenizer()
        self._truncating = None if run else Tokenizer.from_str(self._tokenizer.to_str())
        if self._truncating:
            self._truncating.enable_truncation(self._params.max_seq_length)

    def embeddings(self, rows: Texts) -> np.ndarray:
        batches = _batches(*self._whole_texts(rows))
        embed = self.model.traced(self._embedded, _spec(batches[0]))
        return np.concatenate([embed(batch) for batch in batches])

    def features(self, rows: Texts) -> dict[str, np.ndarray]:
        """A network reads one window, so a long text is cut."""
        return _padded(self._tokenized(rows, Head((), self._params.max_seq_length))[0], {})

    def _predict(self, sequences: Sequences, columns: Columns) -> Iterator[Outputs]:
        batches = _batches(sequences, columns)
        return self.model.predict(batches, _spec(batches[0]))

    def _whole_texts(self, rows: Texts) -> tuple[Sequences, Columns]:
        cut = Head((), self._params.max_seq_length)  # for SQuAD and pretraining, which have no head
        return self._tokenized(rows, getattr(self._params, "head", cut))

    def _tokenized(self, rows: Texts, head: Head) -> tuple[Sequences, Columns]:
        """A run reads texts as it was trained to, and a published model as transformers does."""
        if self._truncating:
            found, columns, truncated = _as_transformers(rows, self._truncating)
        else:
            examples, convert = [InputExample("", *row) for row in rows], task_features.tokenize
            found, columns, truncated = head.tokenize(examples, self._tokenizer, convert)
        if truncated:
            _log.warning("%d texts are cut to max_seq_length, %d", truncated, head.max_seq_length)
        return found, columns

    def _embedded(self, features: Mapping[str, tf.Tensor]) -> tf.Tensor:
        encoder = getattr(self.model.network, "encoder", self.model.network)
        return self._pool(encoder, features, self._params.max_seq_length)


def _as_transformers(rows: Texts, tokenizer: Tokenizer) -> tuple[Sequences, Columns, int]:
    """The tokenizer itself joins and truncates, so an empty second text keeps its separator."""
    encoded = tokenizer.encode_batch_fast([row if row[1:] else row[0] for row in rows])
    lengths = np.array([(len(each), each.type_ids.count(0)) for each in encoded])
    ids = np.concatenate([each.ids for each in encoded])
    return Sequences(ids, *lengths.T), {}, sum(bool(each.overflowing) for each in encoded)


def _padded(sequences: Sequences, columns: Columns, rows: Any = slice(None)) -> Outputs:
    """Some rows as `Sequences.batches` gives them. A dataset takes longer to start than a text."""
    lengths = sequences.lengths[rows, None]
    places = np.arange(lengths.max())
    mask = places < lengths
    at = sequences.lengths.cumsum()[rows, None] - lengths + places * mask
    is_second = places >= sequences.first_lengths[rows, None]
    batch = {"input_ids": sequences.ids[at], "input_mask": mask, "segment_ids": is_second}
    return {name: (each * mask).astype(np.int32) for name, each in batch.items()} | {
        name: np.where(mask, each[at], -1) if len(each) > len(sequences) else each[rows]
        for name, each in columns.items()
    }


def _batches(sequences: Sequences, columns: Columns) -> list[Outputs]:
    starts = range(0, len(sequences), _BATCH_SIZE)
    return [_padded(sequences, columns, slice(start, start + _BATCH_SIZE)) for start in starts]


def _spec(batch: Outputs) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec([None] * each.ndim, each.dtype) for name, each in batch.items()}


def classifier_reader(model: FinishedModel) -> Reader:
    """The reader for a model of run_classifier."""
    return (TaggerReader if model.params.head.tags_words else ClassifierReader)(model)


class ClassifierReader(Reader):
    """Gives the `probabilities` of the classes, or else the predicted number as `label`."""

    def __init__(self, model: FinishedModel) -> None:
        super().__init__(model)
        params = model.params
        self.columns = (params.text_column, params.text_pair_column)[: 1 + params.task.takes_pairs]
        self.optional_column = None if model.run else params.text_pair_column  # a run knows
        self.label_names = params.head.class_names

    def outputs(self, rows: Texts) -> Iterator[Outputs]:
        outputs = self._predict(*self._whole_texts(rows))
        numbers = ({"label": each["values"], "probability": None} for each in outputs)
        return outputs if self.label_names else numbers


class TaggerReader(Reader):
    """Gives the kind of each entity as `label`, and where it is in the text as `spans`."""

    optional_column = None

    def __init__(self, model: FinishedModel) -> None:
        super().__init__(model)
        self.columns, self.label_names = (model.params.text_column,), model.params.label_names
        self._whole_words = words.of_run(model.run) if model.run else set()

    def features(self, rows: Texts) -> dict[str, np.ndarray]:
        _, sequences, columns = self._words(rows)
        if (extra := len(sequences) - len(rows)) > 0:
            _log.warning("texts are cut to max_seq_length, which leaves out %d windows", extra)
        return _padded(sequences, {}, np.unique(columns["sentence"], return_index=True)[1])

    def _words(self, rows: Texts) -> tuple[list[list[tuple[int, int]]], Sequences, Columns]:
        """Where the words of each text are, and their sequences and columns."""
        split = [list(words.spans(text, self._whole_words)) for (text,) in rows]
        examples = [
            InputExample("", "\n".join(text[start:end] for start, end in spans))
            for (text,), spans in zip(rows, split, strict=True)
        ]
        sequences, columns, _ = self._params.head.encode(examples, self._tokenizer, False)
        return split, sequences, columns

    def outputs(self, rows: Texts) -> Iterator[Outputs]:
        """An entity's probability is the mean of its words'."""
        split, sequences, columns = self._words(rows)
        outputs, names = stacked(self._predict(sequences, columns)), self.label_names
        for number, (shares,) in tagging.by_sentence(outputs, "probabilities").items():
            spans, (text,) = split[number], rows[number]
            found = tagging.entities(names[each] for each in shares.argmax(-1)[: len(spans)])
            places = [(spans[each.start][0], spans[each.end - 1][1]) for each in found]
            yield {
                "label": [each.kind for each in found],
                "probability": [float(shares[e.start : e.end].max(-1).mean()) for e in found],
                "spans": [{"text": text[a:b], "start": a, "end": b} for a, b in places],
            }


class SquadReader(Reader):
    """Gives the answer as `label`, with its first character in the passage and the one after it."""

    columns, optional_column = ("question", "context"), None

    def outputs(self, rows: Texts) -> Iterator[Outputs]:
        questions = [Question(str(number), row[0], row[1]) for number, row in enumerate(rows)]
        windows = windowing.cut(questions, self._tokenizer, self._params, cached=False)
        both = (
            (row["start_logits"], row["end_logits"]) for row in self._predict(windows.sequences, {})
        )
        for verdict in answering.verdicts(windows, dict(enumerate(both)), self._params).values():
            rank = [each.text for each in verdict.best].index(verdict.text)
            start, share = verdict.best[rank].start, verdict.n_best()[rank]["probability"]
            end = start + len(verdict.text)
            yield {"label": verdict.text, "probability": share, "start": start, "end": end}
