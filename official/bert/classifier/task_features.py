"""Turns a task's examples into token sequences."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Tokenizer

from official.bert import sequences, tokenization
from official.bert.classifier.tasks import InputExample
from official.bert.sequences import Sequences
from official.utils.data import cache
from official.utils.data.packed import chunks

_FORMAT = 2  # of the cached arrays
WHOLE = 2**30
"""A max_seq_length that truncates nothing."""


def convert(
    examples: Sequence[InputExample], tokenizer: Tokenizer, max_seq_length: int
) -> tuple[Sequences, int]:
    """Does what `tokenize` does, through the cache."""

    def compute() -> cache.Arrays:
        rows, truncated = tokenize(examples, tokenizer, max_seq_length)
        return rows.arrays() | {"truncated": np.array(truncated)}

    texts = cache.fingerprint_of_rows((each.text_a, each.text_b or "") for each in examples)
    key = cache.fingerprint(_FORMAT, tokenization.digest(tokenizer), max_seq_length, texts)
    stored = cache.arrays(f"classifier-{key}", compute)
    rows = Sequences(stored["ids"], stored["lengths"], stored["first_lengths"])
    return rows, int(stored["truncated"])


def looks(examples: Sequence[InputExample], tokenizer: Tokenizer, length: int) -> np.ndarray:
    """A hash of each example's first `length` tokens. It holds only within this process."""
    rows = convert(examples, tokenizer, length)[0]
    spans = itertools.pairwise(itertools.accumulate(map(int, rows.lengths), initial=0))
    return np.fromiter((hash(rows.ids[a:b].astype(np.int32).tobytes()) for a, b in spans), np.int64)


def tokenize(
    examples: Sequence[InputExample], tokenizer: Tokenizer, max_seq_length: int
) -> tuple[Sequences, int]:
    """Returns the sequences of the examples, and how many of those were truncated."""
    truncated, between = 0, len(tokenization.marks(tokenizer)[1])

    def pairs() -> Iterator[tuple[list[int], list[int]]]:
        nonlocal truncated
        for chunk in chunks(examples):
            firsts = sequences.encode(tokenizer, [e.text_a for e in chunk], offsets=False)
            others = [e.text_b for e in chunk if e.text_b]
            seconds = sequences.encode(tokenizer, others, offsets=False)
            for each, encoded in zip(chunk, firsts, strict=True):
                first, second = encoded.ids, next(seconds).ids if each.text_b else []
                room = max_seq_length - 2 - between * bool(second)
                kept = sequences.truncated_lengths(len(first), len(second), room)
                truncated += kept != (len(first), len(second))
                yield first[: kept[0]], second[: kept[1]]

    return Sequences.of(tokenizer, pairs()), truncated
