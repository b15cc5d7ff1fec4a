"""Pads batches of sequences to one of a few lengths, and cuts longer sequences into windows.

The lengths are few because XLA compiles a step for each shape, and oneDNN builds a kernel for each.
"""

import tensorflow as tf


def bucket_width(maximum: int, buckets: int) -> int:
    return -(-maximum // buckets)


def bucket_length(lengths: tf.Tensor, maximum: int, buckets: int) -> tf.Tensor | int:
    """Rounds the longest of `lengths` up to one of `buckets` even steps that end at `maximum`."""
    if buckets == 1:
        return maximum  # which keeps the shape static
    step = bucket_width(maximum, buckets)
    return tf.minimum(-(-tf.reduce_max(lengths) // step) * step, maximum)


def starts_of_windows(tokens: int, room: int, stride: int) -> range:
    """Returns where each window of `room` tokens starts. No token is skipped, at any `stride`."""
    stride = min(stride, room)
    return range(0, max(0, tokens - room) + stride, stride)
