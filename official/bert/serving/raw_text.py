"""Takes raw texts through a finished classifier, tagger or SQuAD model, for `predict`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.bert.classifier import tagging, task_features, windows, words
from official.bert.classifier.heads import Head, stacked
from official.bert.classifier.tasks import InputExample
from official.bert.pretrained.initial_model import ConfigAndTokenizer
from official.bert.sequences import Sequences
from official.bert.squad import answering, windowing
from official.utils.data.squad import Question
from official.utils.run.finished import FinishedModel

_log = logging.getLogger(__name__)

_BATCH_SIZE = 16

Rows = Sequence[tuple[str, ...]]
Outputs = dict[str, Any]


class _Reader:
    columns: Sequence[str]
    label_names: Sequence[str] = ()

    def __init__(self, model: FinishedModel) -> None:
        self._model, self._params = model, model.params
        self._tokenizer = ConfigAndTokenizer.of_run(model.run).require_tokenizer()
        self._embed = tf.function(self._mean_of_windows, autograph=False)

    def __call__(self, rows: Rows, embeddings: bool) -> Iterator[Mapping[str, Any]]:
        outputs = self._outputs(rows)
        if not embeddings:
            return outputs
        sequences, columns = self._whole_texts(rows)
        batches = sequences.batches(False, _BATCH_SIZE, self._params, columns)
        embed = self._embed.get_concrete_function(batches.element_spec)
        vectors = np.concatenate([embed(batch) for batch in batches])
        return (own | {"features": vector} for own, vector in zip(outputs, vectors, strict=True))

    def _outputs(self, rows: Rows) -> Iterator[Outputs]:
        raise NotImplementedError

    def _predict(
        self, rows: Sequences, columns: Mapping[str, np.ndarray] = {}
    ) -> Iterator[Outputs]:
        return self._model.predict(rows.batches(False, _BATCH_SIZE, self._params, columns))

    def _whole_texts(self, rows: Rows) -> tuple[Sequences, dict[str, np.ndarray]]:
        examples, length = [InputExample("", *row) for row in rows], self._params.max_seq_length
        head = getattr(self._params, "head", Head((), length))  # SQuAD has none
        found, columns, truncated = head.tokenize(examples, self._tokenizer, task_features.tokenize)
        if truncated:
            _log.warning("%d texts are cut to the run's max_seq_length, %d", truncated, length)
        return found, columns

    def _mean_of_windows(self, features: Mapping[str, tf.Tensor]) -> tf.Tensor:
        encoder, length = self._model.network.encoder, self._params.max_seq_length
        return windows.pooled(encoder.mean_of_tokens, features, length, encoder.config.hidden_size)


def classifier_reader(model: FinishedModel) -> _Reader:
    """The reader for a run of run_classifier."""
    return (TaggerReader if model.params.head.tags_words else ClassifierReader)(model)


class ClassifierReader(_Reader):
    """Gives the `probabilities` of the classes, or else the predicted number as `label`."""

    def __init__(self, model: FinishedModel) -> None:
        super().__init__(model)
        params = model.params
        self.columns = (params.text_column, params.text_pair_column)[: 1 + params.task.takes_pairs]
        self.label_names = params.head.class_names

    def _outputs(self, rows: Rows) -> Iterator[Outputs]:
        outputs = self._predict(*self._whole_texts(rows))
        numbers = ({"label": each["values"], "probability": None} for each in outputs)
        return outputs if self.label_names else numbers


class TaggerReader(_Reader):
    """Gives the kind of each entity as `label`, and where it is in the text as `spans`."""

    def __init__(self, model: FinishedModel) -> None:
        super().__init__(model)
        self.columns, self._whole_words = (model.params.text_column,), words.of_run(model.run)

    def _outputs(self, rows: Rows) -> Iterator[Outputs]:
        """An entity's probability is the mean of its words'."""
        texts = [text for (text,) in rows]
        split = [list(words.spans(text, self._whole_words)) for text in texts]
        examples = [
            InputExample("", "\n".join(text[start:end] for start, end in spans))
            for text, spans in zip(texts, split, strict=True)
        ]
        sequences, columns, _ = self._params.head.encode(examples, self._tokenizer, False)
        outputs, names = stacked(self._predict(sequences, columns)), self._params.label_names
        for number, (shares,) in tagging.by_sentence(outputs, "probabilities").items():
            spans, text = split[number], texts[number]
            found = tagging.entities(names[each] for each in shares.argmax(-1)[: len(spans)])
            places = [(spans[each.start][0], spans[each.end - 1][1]) for each in found]
            yield {
                "label": [each.kind for each in found],
                "probability": [float(shares[e.start : e.end].max(-1).mean()) for e in found],
                "spans": [{"text": text[a:b], "start": a, "end": b} for a, b in places],
            }


class SquadReader(_Reader):
    """Gives the answer as `label`, with its first character in the passage and the one after it."""

    columns: Sequence[str] = ("question", "context")

    def _outputs(self, rows: Rows) -> Iterator[Outputs]:
        questions = [Question(str(number), row[0], row[1]) for number, row in enumerate(rows)]
        windows = windowing.cut(questions, self._tokenizer, self._params, cached=False)
        both = (
            (row["start_logits"], row["end_logits"]) for row in self._predict(windows.sequences)
        )
        for verdict in answering.verdicts(windows, dict(enumerate(both)), self._params).values():
            rank = [each.text for each in verdict.best].index(verdict.text)
            start, share = verdict.best[rank].start, verdict.n_best()[rank]["probability"]
            end = start + len(verdict.text)
            yield {"label": verdict.text, "probability": share, "start": start, "end": end}
