"""Turns questions into batches of ids, and predicted spans of tokens back into text."""

import array
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, count, groupby

import numpy as np
import tensorflow as tf

from official.models.qanet import CHARACTERS, PADDING, UNKNOWN
from official.qanet.settings import QuestionSettings
from official.qanet.vocabulary import TOKEN, Vocabulary
from official.utils import InputContext, InputError
from official.utils.data import order
from official.utils.data.squad import Question, text_key
from official.utils.data.text.buckets import bucket_length, bucket_width, starts_of_windows

_log = logging.getLogger(__name__)

Spans = Mapping[str, np.ndarray]
"""The model's predictions, with a value for each window: `row`, `start`, `end` and `score`."""

_MOST_UNKNOWN = 0.3
_COLUMNS = ("question", "shift", "context_at", "context_length", "question_at", "question_length")
_ROW = np.dtype([(name, np.int32) for name in (*_COLUMNS, "start", "end")])
"""A window. `shift` is its place in its passage, and `_at` a place among all tokens. `start` and
`end` count from the window's first token, and are -1 unless the whole answer is in it."""


def character_ids(token: str, length: int) -> list[int]:
    """Returns the token's code points, padded to `length`. They wrap round at CHARACTERS."""
    ids = [1 + (ord(each) - 1) % (CHARACTERS - 1) for each in token[:length]]
    return ids + [PADDING] * (length - len(ids))


def _offsets(text: str) -> np.ndarray:
    """For each token, its first character and the one after its last."""
    spans = chain.from_iterable(match.span() for match in TOKEN.finditer(text))
    return np.fromiter(spans, np.int32).reshape(-1, 2)


class Examples:
    """A row for each question, or for each of its overlapping windows if its passage is long.

    The rows are sorted by length, unless evaluation is to stop early. For training, only those
    that hold their answer are kept.
    """

    def __init__(
        self,
        questions: Sequence[Question],
        vocabulary: Vocabulary,
        params: QuestionSettings,
        *,
        is_training: bool,
    ) -> None:
        self.questions, self._params, self._is_training = questions, params, is_training
        forms: dict[str, int] = defaultdict(count(1).__next__)  # 0 is padding
        tokens = array.array("i", [0])
        rows = np.fromiter(self._windows(tokens, forms), _ROW)
        self._tokens = np.asarray(tokens)
        self._words = np.pad(vocabulary.ids(forms), (1, 0))
        chars = (character_ids(each, params.max_word_length) for each in ("", *forms))
        self._chars = np.fromiter(chars, np.dtype((np.int16, params.max_word_length)))
        rows = rows[rows["start"] >= 0] if is_training else rows
        is_cut_short = params.max_eval_steps and not is_training
        self._rows = (
            rows if is_cut_short else rows[np.argsort(rows["context_length"], kind="stable")]
        )
        self._report("Training set" if is_training else "Dev set")

    def __len__(self) -> int:
        return len(self._rows)

    def _windows(
        self, tokens: "array.array[int]", forms: Mapping[str, int]
    ) -> Iterator[tuple[int, ...]]:
        """Yields the rows, and adds to `tokens` those of each question and of each new passage."""

        def add(text: str) -> range:
            start = len(tokens)
            tokens.extend(map(forms.__getitem__, TOKEN.findall(text)))
            return range(start, len(tokens))

        room, places = self._params.max_length, dict[bytes, range]()
        for text, own in groupby(enumerate(self.questions), lambda each: each[1].passage):
            if (key := text_key(text)) not in places:
                places[key] = add(text)
            passage, offsets = places[key], _offsets(text)
            for number, question in own:
                asked = add(question.text)[: self._params.max_question_length]
                answer = question.answer_tokens(offsets)
                for shift in starts_of_windows(len(passage), room, room // 2):
                    first, last = (each - shift for each in answer or (-1, -1))
                    span = (first, last) if first >= 0 and last < room else (-1, -1)
                    length = min(room, len(passage) - shift)
                    at = passage.start + shift
                    yield number, shift, at, length, asked.start, len(asked), *span

    def _report(self, source: str) -> None:
        if not len(self):
            raise InputError(f"no answer fits in a window of max_length {self._params.max_length}")
        unknown = np.mean((self._words == UNKNOWN)[self._tokens])
        _log.log(
            logging.WARNING if unknown > _MOST_UNKNOWN else logging.INFO,
            "%s: %d questions in %d windows; %.1f%% of the words are unknown",
            *(source, len(self.questions), len(self), 100 * unknown),
        )
        lost = np.flatnonzero(np.bincount(self._rows["question"], None, len(self.questions)) == 0)
        if len(lost):
            _log.warning(
                "%s: %d answers, such as that of %s, are whole in no window of max_length, and are "
                "not trained on",
                *(source, len(lost), self.questions[lost[0]].id),
            )

    def input_fn(self, context: InputContext | None = None) -> tf.data.Dataset:
        """Returns batches of the model's features, with `start`, `end` and the number `row`."""
        params = self._params
        tokens, words, chars = map(tf.constant, (self._tokens, self._words, self._chars))
        columns = {name: tf.constant(self._rows[name]) for name in _ROW.names or ()}

        def features(numbers: tf.Tensor, seeds: tf.Tensor) -> dict[str, tf.Tensor]:
            row = {name: tf.gather(column, numbers) for name, column in columns.items()}
            batch = {"start": row["start"], "end": row["end"], "row": numbers}
            longest = tf.maximum(row["context_length"], 1)
            for part, length in (
                ("context", bucket_length(longest, params.max_length, params.length_buckets)),
                ("question", params.max_question_length),
            ):
                is_real = tf.range(length) < row[f"{part}_length"][:, None]
                forms = tf.gather(
                    tokens, tf.where(is_real, row[f"{part}_at"][:, None] + tf.range(length), 0)
                )
                batch[f"{part}_words"] = tf.gather(words, forms)
                if params.char_dim:
                    batch[f"{part}_chars"] = tf.cast(tf.gather(chars, forms), tf.int32)
            return batch

        step = bucket_width(params.max_length, params.length_buckets)
        return order.index_batches(
            len(self),
            params.batch_size if self._is_training else params.eval_batch_size,
            is_training=self._is_training,
            num_epochs=None if self._is_training else 1,
            context=context,
            groups=(self._rows["context_length"] - 1) // step,
        ).map(features)

    def has_rows_of(self, spans: Spans) -> bool:
        """Whether an evaluation was of these examples, to judge by where its answers start."""
        rows, starts = spans["row"], self._rows["start"]
        return rows.max() < len(self) and np.array_equal(starts[rows], spans["true_start"])

    def answers(self, spans: Spans) -> dict[str, str]:
        """The text of each question's best span, by the question's id."""
        return {each.id: each.passage[start:end] for each, _, start, end in self.best(spans)}

    def best(self, spans: Spans) -> Iterator[tuple[Question, int, int, int]]:
        """Each question, the place of its best span in `spans`, and that span's characters."""
        ranking = np.argsort(spans["score"], kind="stable")
        rows = self._rows[spans["row"]]
        best = dict(zip(rows["question"][ranking].tolist(), ranking.tolist(), strict=True))
        offsets_of = lru_cache(1)(_offsets)
        for number in sorted(best):
            index, question, start, end = best[number], self.questions[number], 0, 0
            if rows["context_length"][index]:
                offsets, shift = offsets_of(question.passage), rows["shift"][index]
                start = int(offsets[shift + spans["start"][index], 0])
                end = int(offsets[shift + spans["end"][index], 1])
            yield question, index, start, end
