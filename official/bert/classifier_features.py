"""Turns a task's examples into token sequences, and reads and writes the original's TFRecords."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer

from official.bert import records, sequences, tasks, tokenization
from official.bert.export import TOKEN_INPUTS
from official.bert.sequences import Sequences
from official.bert.tasks import InputExample
from official.bert.tokenization import FullTokenizer
from official.utils import InputContext, files
from official.utils.data import cache
from official.utils.data.packed import chunks

_FORMAT = 2  # of the cached arrays


def convert(
    examples: Sequence[InputExample], tokenizer: Tokenizer, max_seq_length: int
) -> tuple[Sequences, int]:
    """Does what `tokenize` does, through the cache."""

    def compute() -> cache.Arrays:
        rows, truncated = tokenize(examples, tokenizer, max_seq_length)
        return vars(rows) | {"truncated": np.array(truncated)}

    texts = cache.fingerprint_of_rows((each.text_a, each.text_b or "") for each in examples)
    key = cache.fingerprint(_FORMAT, tokenization.digest(tokenizer), max_seq_length, texts)
    arrays = dict(cache.arrays(f"classifier-{key}", compute))
    truncated = int(arrays.pop("truncated"))
    return Sequences(**arrays), truncated


def tokenize(
    examples: Sequence[InputExample], tokenizer: Tokenizer, max_seq_length: int
) -> tuple[Sequences, int]:
    """Returns the sequences of the examples, and how many of those were truncated."""
    truncated, between = 0, len(tokenization.marks(tokenizer)[1])

    def pairs() -> Iterator[tuple[list[int], list[int]]]:
        nonlocal truncated
        for first, second in _encoded(examples, tokenizer):
            kept = fit(len(first), len(second), max_seq_length - 2 - between * bool(second))
            truncated += kept != (len(first), len(second))
            yield first[: kept[0]], second[: kept[1]]

    return Sequences.of(tokenizer, pairs()), truncated


def _encoded(
    examples: Sequence[InputExample], tokenizer: Tokenizer
) -> Iterator[tuple[list[int], list[int]]]:
    for chunk in chunks(examples):
        firsts = sequences.encode(tokenizer, [each.text_a for each in chunk], offsets=False)
        seconds = sequences.encode(tokenizer, [e.text_b for e in chunk if e.text_b], offsets=False)
        for each, first in zip(chunk, firsts, strict=True):
            yield first.ids, next(seconds).ids if each.text_b else []


def fit(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns the lengths of two texts after truncating them to `room` tokens in all.

    The longer text loses one token at a time; in a tie, the second does.
    """
    kept = min(second, max(room - first, room // 2))
    return min(first, room - kept), kept


class InputFeatures(NamedTuple):
    """One example, padded to the sequence length, as google-research/bert holds it."""

    input_ids: list[int]
    input_mask: list[int]
    segment_ids: list[int]
    label_id: int
    is_real_example: bool = True


def convert_examples_to_features(
    examples: Sequence[InputExample],
    label_list: Sequence[str],
    max_seq_length: int,
    tokenizer: Tokenizer | FullTokenizer,
) -> list[InputFeatures]:
    """Tokenizes and pads each example. A missing label becomes 0."""
    return list(_padded(examples, label_list, max_seq_length, tokenizer))


def _padded(
    examples: Sequence[InputExample], labels: Sequence[str], length: int, tokenizer: Any
) -> Iterator[InputFeatures]:
    rows, _ = convert(examples, getattr(tokenizer, "tokenizer", tokenizer), length)
    labelled = iter(tasks.label_ids([e for e in examples if e.label is not None], labels))
    all_ids = np.split(rows.ids, np.cumsum(rows.lengths)[:-1])
    for example, ids, first in zip(examples, all_ids, rows.first_lengths, strict=True):
        tokens: dict[str, Any] = dict(records.token_features(ids.tolist(), int(first), length))
        yield InputFeatures(**tokens, label_id=0 if example.label is None else next(labelled))


def file_based_convert_examples_to_features(
    examples: Sequence[InputExample],
    label_list: Sequence[str],
    max_seq_length: int,
    tokenizer: Tokenizer | FullTokenizer,
    output_file: files.PathLike,
) -> None:
    """Writes a TFRecord file for `file_based_input_fn_builder`. A missing label is written as 0."""
    with records.writer(os.fspath(output_file)) as write:
        for each in _padded(examples, label_list, max_seq_length, tokenizer):
            tokens = {name: getattr(each, name) for name in TOKEN_INPUTS}
            write(tokens | {"label_ids": [each.label_id], "is_real_example": [1]})


def file_based_input_fn_builder(
    input_file: files.PathLike, seq_length: int, is_training: bool, drop_remainder: bool
) -> Callable[..., tf.data.Dataset]:
    """Returns an input_fn that batches records by `params["batch_size"]`, endlessly in training."""
    spec = {name: tf.io.FixedLenFeature([seq_length], tf.int64) for name in TOKEN_INPUTS}
    spec["label_ids"] = tf.io.FixedLenFeature([], tf.int64)
    spec["is_real_example"] = tf.io.FixedLenFeature([], tf.int64, default_value=1)

    def input_fn(params: Any, context: InputContext | None = None) -> tf.data.Dataset:
        stored, size = records.Records.open([os.fspath(input_file)], spec), params["batch_size"]
        return stored.batches(is_training, size, context, drop_remainder=drop_remainder)

    return input_fn
