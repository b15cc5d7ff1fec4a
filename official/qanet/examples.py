"""Questions as batches of ids, and spans of those as answers."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count

import numpy as np
import tensorflow as tf

from official.models.qanet import CHARACTERS, PADDING, UNKNOWN
from official.qanet.settings import QANetSettings
from official.qanet.vocabulary import TOKEN, Vocabulary
from official.utils import InputContext, InputError
from official.utils.data import order
from official.utils.data.buckets import bucket_length, bucket_width, starts_of_windows
from official.utils.data.squad import Question, distinct_texts

_log = logging.getLogger(__name__)

_MOST_UNKNOWN = 0.3
_ROW = np.dtype(
    [
        (name, np.int32)
        for name in (
            "question",
            "context_at",
            "context_length",
            "question_at",
            "question_length",
            "start",
            "end",
        )
    ]
)
"""A window. `_at` is a place among all tokens. `start` and `end` count from the window's first, and
are -1 if the answer is not whole in it."""


def character_ids(token: str, length: int) -> list[int]:
    """Code points, which wrap round from CHARACTERS on."""
    ids = [1 + (ord(each) - 1) % (CHARACTERS - 1) for each in token[:length]]
    return ids + [PADDING] * (length - len(ids))


class Examples:
    """A row for each question, or for each of its overlapping windows if its passage is long.

    The rows are sorted by length, unless evaluation is to stop early. For training, only those
    that hold their answer are kept.
    """

    def __init__(
        self,
        questions: Sequence[Question],
        vocabulary: Vocabulary,
        params: QANetSettings,
        *,
        is_training: bool,
    ) -> None:
        self.questions, self._params, self._is_training = questions, params, is_training
        forms: dict[str, int] = defaultdict(count(1).__next__)  # 0 is padding
        tokens, offsets, places = [0], [np.zeros((1, 2), np.int32)], {}
        for text in distinct_texts(questions):
            matches = list(TOKEN.finditer(text))
            places[text] = range(len(tokens), len(tokens) + len(matches))
            tokens += [forms[match[0]] for match in matches]
            offsets.append(np.array([match.span() for match in matches], np.int32).reshape(-1, 2))
        self._tokens, self._offsets = np.array(tokens, np.int32), np.concatenate(offsets)
        self._words = np.pad(vocabulary.ids(forms), (1, 0))
        self._chars = np.array(
            [character_ids(t, params.max_word_length) for t in ("", *forms)], np.int32
        )
        rows = np.array(list(self._windows(places)), _ROW)
        rows = rows[rows["start"] >= 0] if is_training else rows
        is_cut_short = params.max_eval_steps and not is_training
        self._rows = (
            rows if is_cut_short else rows[np.argsort(rows["context_length"], kind="stable")]
        )
        self._report("Training set" if is_training else "Dev set")

    def __len__(self) -> int:
        return len(self._rows)

    def _windows(self, places: Mapping[str, range]) -> Iterable[tuple[int, ...]]:
        room = self._params.max_length
        for number, question in enumerate(self.questions):
            passage = places[question.passage]
            asked = places[question.text][: self._params.max_question_length]
            answer = question.answer_tokens(self._offsets[passage.start : passage.stop])
            for shift in starts_of_windows(len(passage), room, room // 2):
                first, last = (each - shift for each in answer or (-1, -1))
                span = (first, last) if first >= 0 and last < room else (-1, -1)
                length = min(room, len(passage) - shift)
                yield number, passage.start + shift, length, asked.start, len(asked), *span

    def _report(self, source: str) -> None:
        if not len(self):
            raise InputError(f"no answer fits in a window of max_length {self._params.max_length}")
        unknown = np.mean(self._words[self._tokens] == UNKNOWN)
        _log.log(
            logging.WARNING if unknown > _MOST_UNKNOWN else logging.INFO,
            "%s: %d questions in %d windows; %.1f%% of the words are unknown",
            *(source, len(self.questions), len(self), 100 * unknown),
        )
        if lost := sorted(set(range(len(self.questions))) - set(self._rows["question"].tolist())):
            _log.warning(
                "%s: %d answers, such as that of %s, are whole in no window of max_length, and are "
                "not trained on",
                *(source, len(lost), self.questions[lost[0]].id),
            )

    def input_fn(self, context: InputContext | None = None) -> tf.data.Dataset:
        """The model's features, and `start`, `end` and `row`."""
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
                    batch[f"{part}_chars"] = tf.gather(chars, forms)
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

    def answers(self, spans: Mapping[str, np.ndarray]) -> dict[str, str]:
        """By id, the best of a question's spans. `spans` has `row`, `start`, `end` and `score`."""
        texts = {}
        for index in np.argsort(spans["score"], kind="stable"):
            row = self._rows[spans["row"][index]]
            question, at = self.questions[row["question"]], row["context_at"]
            first, last = at + spans["start"][index], at + spans["end"][index]
            is_real = row["context_length"] > 0
            texts[question.id] = (
                question.passage[self._offsets[first, 0] : self._offsets[last, 1]]
                if is_real
                else ""
            )
        return {each.id: texts[each.id] for each in self.questions if each.id in texts}
