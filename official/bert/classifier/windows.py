"""Reads a text that is longer than max_seq_length in windows, and pools their logits.

A text is cut into the fewest equal parts that fit. In a pair, a text that fits is in every window.
A batch with such texts holds them whole, and has the feature TEXT_LENGTHS.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer

from official.bert import tokenization
from official.bert.sequences import Sequences
from official.models.bert.networks import Features, token_inputs

TEXT_LENGTHS = "text_lengths"
"""The number of tokens in an example's first and second text, without the special tokens."""

Columns = dict[str, np.ndarray]


def columns(rows: Sequences, tokenizer: Tokenizer, length: int) -> Columns:
    """TEXT_LENGTHS, if any sequence has more than `length` tokens."""
    if rows.lengths.max(initial=0) <= length:
        return {}
    second = np.maximum(rows.lengths - rows.first_lengths - 1, 0)
    first = rows.first_lengths - 1 - np.where(second, len(tokenization.marks(tokenizer)[1]), 1)
    return {TEXT_LENGTHS: np.stack([first, second], 1).astype(np.int32)}


def _cut(ops: Any, texts: Any, totals: Any, length: int, number: Any) -> tuple[Any, Any, Any]:
    """Each example's count of windows, and where window `number` starts and ends in its two texts.

    `ops` is NumPy or TensorFlow. The texts share the room as in `truncated_lengths`.
    """
    first, second = texts[:, 0], texts[:, 1]
    room = length - (totals - first - second)
    for_second = ops.minimum(second, ops.maximum(room - first, room // 2))
    rooms = ops.maximum(ops.stack([room - for_second, for_second], 1), 1)
    parts = ops.maximum((texts + rooms - 1) // rooms, 1)  # ONNX rounds a negative quotient up
    counts, sizes = ops.maximum(parts[:, 0], parts[:, 1]), (texts + parts - 1) // parts
    starts = ops.minimum(number, counts - 1)[:, None] * parts // counts[:, None] * sizes
    return counts, starts, ops.minimum(starts + sizes, texts)


def apart(
    rows: Sequences, others: Mapping[str, np.ndarray], tokenizer: Tokenizer, length: int
) -> tuple[Sequences, Columns]:
    """Makes each window an example with its text's label, so that a training step stays small."""
    if (texts := others.get(TEXT_LENGTHS)) is None:
        return rows, dict(others)
    counts = _cut(np, texts, rows.lengths, length, 0)[0]
    owners = np.arange(len(rows)).repeat(counts)
    numbers = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    _, starts, ends = _cut(np, texts[owners], rows.lengths[owners], length, numbers)
    after = rows.lengths.cumsum()
    origins = np.stack([after - rows.lengths + 1, after - 1 - texts[:, 1]], 1)[owners]

    def pairs() -> Iterator[tuple[list[int], list[int]]]:
        for start, end in zip(origins + starts, origins + ends, strict=True):
            yield rows.ids[start[0] : end[0]].tolist(), rows.ids[start[1] : end[1]].tolist()

    repeated = {name: column[owners] for name, column in others.items() if name != TEXT_LENGTHS}
    return Sequences.of(tokenizer, pairs()).whole(), repeated


def pooled(
    network: Callable[[Features], tf.Tensor],
    features: Features,
    length: int,
    outputs: int,
    takes_max: bool = False,
) -> tf.Tensor:
    """The mean or the maximum of the network's `outputs` numbers over each example's windows.

    It reads one window of each example at a time, so a long text needs no more memory.
    """
    texts, features = features.get(TEXT_LENGTHS), token_inputs(features)
    if texts is None:
        return network(features)
    totals = tf.reduce_sum(features["input_mask"], 1)
    counts = _cut(tf, texts, totals, length, 0)[0]
    places = tf.range(tf.minimum(tf.shape(features["input_ids"])[1], length))

    def add_window(number: tf.Tensor, so_far: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        _, starts, ends = _cut(tf, texts, totals, length, number)
        is_real, (first, second) = number < counts, tf.unstack(ends - starts, 2, 1)
        size = totals - texts[:, 0] - texts[:, 1] + first + second
        # The window skips tokens at four of its places: before and after each of its two parts.
        gaps = tf.stack([tf.ones_like(size), 1 + first, size - 1 - second, size - 1], 1)
        skipped = tf.reshape(tf.stack([starts, texts - ends], 2), [-1, 4, 1])
        at = places + tf.reduce_sum(tf.where(places >= gaps[..., None], skipped, 0), 1)
        mask = tf.cast(places < tf.where(is_real, size, 1)[:, None], tf.int32)
        window = {
            name: tf.gather(features[name], at * mask, batch_dims=1) * mask
            for name in ("input_ids", "segment_ids")
        }
        found = tf.ensure_shape(network(window | {"input_mask": mask}), so_far.shape)
        share = found / tf.cast(counts, tf.float32)[:, None]
        joined = tf.maximum(so_far, found) if takes_max else so_far + share
        return number + 1, tf.where(is_real[:, None], joined, so_far)

    start = tf.fill([tf.shape(texts)[0], outputs], -np.inf if takes_max else 0.0)
    return tf.while_loop(
        lambda number, _: number < tf.reduce_max(counts),
        add_window,
        (0, start),
        parallel_iterations=1,
    )[1]
