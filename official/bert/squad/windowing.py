"""Cuts each passage into overlapping windows that fit the model beside their question."""

import array
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import numpy as np
import tensorflow as tf
from pydantic import PositiveInt
from tokenizers import Tokenizer

from official.bert import sequences, tokenization
from official.bert.sequences import Sequences
from official.bert.settings import BertSettings
from official.utils import InputContext, InputError, setting
from official.utils.data import cache
from official.utils.data.packed import Numbers, chunks
from official.utils.data.squad import Question, text_key
from official.utils.data.text.buckets import starts_of_windows
from official.utils.flags.fields import Group

_FORMAT = 2  # of the cached arrays


@dataclass(frozen=True, kw_only=True)
class Windowing(Group):
    """How a question and its passage are cut to fit max_seq_length."""

    help_topic: ClassVar[str] = "Questions and answers"

    doc_stride: PositiveInt = setting(
        128, "Start each window of a long passage this many tokens after the one before."
    )
    max_query_length: PositiveInt = setting(64, "Cut questions off after this many tokens.")


@dataclass(frozen=True)
class Windows:
    """The windows of some questions, in order. An array has a row for each, unless it says so."""

    questions: Sequence[Question]
    sequences: Sequences
    question: np.ndarray
    """The number of the window's question."""
    first_token: np.ndarray
    """The row in `offsets` of the window's first passage token."""
    targets: np.ndarray
    """The places of the answer's first and last token, or 0 if the window lacks the answer."""
    offsets: np.ndarray
    """For each token of each passage, its first character and the one after its last."""
    truncated: np.ndarray
    """For each question, whether it was cut off at max_query_length."""

    def batches(
        self,
        is_training: bool,
        batch_size: int,
        params: BertSettings,
        context: InputContext | None = None,
    ) -> tf.data.Dataset:
        columns = {
            "start_positions": self.targets[:, 0],
            "end_positions": self.targets[:, 1],
            "window": np.arange(len(self.question), dtype=np.int32),
        }
        return self.sequences.batches(is_training, batch_size, params, columns, context)

    def unreachable(self) -> list[Question]:
        """The questions whose answer is whole in none of their windows."""
        missed = np.ones(len(self.questions), bool)
        missed[self.question[self.targets[:, 0] > 0]] = False
        return [
            each for n in np.flatnonzero(missed).tolist() if (each := self.questions[n]).answers
        ]

    def of_question(self, number: int) -> range:
        return range(self._bounds[number], self._bounds[number + 1])

    @cached_property
    def _bounds(self) -> np.ndarray:
        return np.searchsorted(self.question, np.arange(len(self.questions) + 1))

    def passage_part(self, window: int) -> range:
        """The places of the passage's tokens in the window's sequence."""
        return range(self.sequences.first_lengths[window], self.sequences.lengths[window] - 1)


def cut(
    questions: Sequence[Question],
    tokenizer: Tokenizer,
    params: BertSettings,
    *,
    cached: bool = True,
) -> Windows:
    """Tokenizes the questions and cuts their passages. `params` are run_squad's settings."""
    marks = 2 + len(tokenization.marks(tokenizer)[1])
    if params.max_seq_length <= params.max_query_length + marks:
        raise InputError(
            f"max_seq_length {params.max_seq_length} leaves no room for a passage beside "
            f"max_query_length {params.max_query_length} and {marks} special tokens"
        )
    key = cache.fingerprint(
        *(_FORMAT, cached and tokenization.digest(tokenizer)),
        *(params.max_seq_length, params.max_query_length, params.doc_stride),
        cache.fingerprint_of_rows(_contents(questions)),
    )
    compute = partial(_cut, questions, tokenizer, params)
    arrays = dict(cache.arrays(f"squad-{key}", compute) if cached else compute())
    rows = Sequences(*map(arrays.pop, ("ids", "lengths", "first_lengths")))
    return Windows(questions, rows, **arrays)


def _contents(questions: Sequence[Question]) -> Iterator[object]:
    for passage, own in itertools.groupby(questions, lambda each: each.passage):
        yield passage
        yield from ((each.text, each.answers[:1]) for each in own)


class _Passages:
    """The tokens of all passages. A passage that several questions share is stored once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.ids, self.offsets, self._tokenizer = Numbers(), Numbers(), tokenizer
        self._places: dict[bytes, range] = {}

    def add(self, texts: Sequence[str]) -> list[range]:
        """Returns the places of each text's tokens."""
        keys = {text: text_key(text) for text in dict.fromkeys(texts)}
        new = [text for text, key in keys.items() if key not in self._places]
        for text, encoded in zip(new, sequences.encode(self._tokenizer, new), strict=True):
            self._places[keys[text]] = range(len(self.ids), len(self.ids) + len(encoded))
            self.ids.extend(encoded.ids)
            self.offsets.extend(list(itertools.chain.from_iterable(encoded.offsets)))
        return [self._places[keys[text]] for text in texts]


def _cut(questions: Sequence[Question], tokenizer: Tokenizer, params: BertSettings) -> cache.Arrays:
    passages, table, truncated = _Passages(tokenizer), array.array("i"), array.array("b")
    leading = 1 + len(tokenization.marks(tokenizer)[1])  # the special tokens before the passage

    def windows(question: Question, asked: list[int], own: range) -> Iterator[list[int]]:
        offsets = np.asarray(passages.offsets.part(2 * own.start, 2 * own.stop)).reshape(-1, 2)
        first, last = question.answer_tokens(offsets) or (-1, -1)
        room = params.max_seq_length - len(asked) - leading - 1
        for start in starts_of_windows(len(own), room, params.doc_stride):
            shift, at = len(asked) + leading - start, own.start + start
            is_inside = start <= first and last < start + room
            targets = (first + shift, last + shift) if is_inside else (0, 0)
            table.extend((len(truncated), at, *targets))
            yield passages.ids.part(at, min(at + room, own.stop)).tolist()

    def pairs() -> Iterator[tuple[list[int], list[int]]]:
        for chunk in chunks(questions):
            places = passages.add([each.passage for each in chunk])
            texts = sequences.encode(tokenizer, [each.text for each in chunk], offsets=False)
            for question, own, encoded in zip(chunk, places, texts, strict=True):
                asked = encoded.ids[: params.max_query_length]
                yield from ((asked, ids) for ids in windows(question, asked, own))
                truncated.append(len(encoded) > len(asked))

    rows = Sequences.of(tokenizer, pairs())
    columns = np.asarray(table).reshape(-1, 4)
    return rows.arrays() | {
        "question": columns[:, 0],
        "first_token": columns[:, 1],
        "targets": columns[:, 2:],
        "offsets": passages.offsets.finished().reshape(-1, 2),
        "truncated": np.array(truncated, bool),
    }
