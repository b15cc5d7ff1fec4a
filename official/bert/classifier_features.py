"""Turns a task's examples into token sequences, and reads and writes the original's TFRecords."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer

from official.bert import records, sequences, tasks, tokenization
from official.bert.export import TOKEN_INPUTS
from official.bert.sequences import Sequences
from official.bert.tasks import InputExample
from official.utils import InputContext, files
from official.utils.data import cache
from official.utils.data.packed import chunks

_FORMAT = 2  # of the cached arrays


def convert(
    examples: Sequence[InputExample], tokenizer: Tokenizer, max_seq_length: int
) -> tuple[Sequences, int]:
    """Tokenizes the examples. Returns their sequences, and how many of those were truncated."""

    def compute() -> cache.Arrays:
        truncated = 0

        def pairs() -> Iterator[tuple[list[int], list[int]]]:
            nonlocal truncated
            for first, second in _encoded(examples, tokenizer):
                kept = fit(len(first), len(second), max_seq_length - 2 - bool(second))
                truncated += kept != (len(first), len(second))
                yield first[: kept[0]], second[: kept[1]]

        return vars(Sequences.of(tokenizer, pairs())) | {"truncated": np.array(truncated)}

    texts = cache.fingerprint_of_rows((each.text_a, each.text_b or "") for each in examples)
    key = cache.fingerprint(_FORMAT, tokenization.digest(tokenizer), max_seq_length, texts)
    arrays = dict(cache.arrays(f"classifier-{key}", compute))
    truncated = int(arrays.pop("truncated"))
    return Sequences(**arrays), truncated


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


def file_based_convert_examples_to_features(
    examples: Sequence[InputExample],
    label_list: Sequence[str],
    max_seq_length: int,
    tokenizer: Tokenizer,
    output_file: files.PathLike,
) -> None:
    """Writes a TFRecord file for `file_based_input_fn_builder`. A missing label is written as 0."""
    rows, _ = convert(examples, tokenizer, max_seq_length)
    labelled = iter(tasks.label_ids([e for e in examples if e.label is not None], label_list))
    all_ids = np.split(rows.ids, np.cumsum(rows.lengths)[:-1])
    with records.writer(os.fspath(output_file)) as write:
        for example, ids, first in zip(examples, all_ids, rows.first_lengths, strict=True):
            label = 0 if example.label is None else next(labelled)
            features = records.token_features(ids.tolist(), first, max_seq_length)
            write(features | {"label_ids": [label], "is_real_example": [1]})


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
