"""The few lengths that batches of sequences are padded to, and windows for longer ones.

Few, since XLA compiles a step for each shape, and oneDNN builds a kernel for each.
"""

import tensorflow as tf


def bucket_width(maximum: int, buckets: int) -> int:
    return -(-maximum // buckets)


def bucket_length(lengths: tf.Tensor, maximum: int, buckets: int) -> tf.Tensor | int:
    """The shortest of `buckets` evenly spaced lengths, up to `maximum`, that holds `lengths`."""
    if buckets == 1:
        return maximum  # which keeps the shape static
    step = bucket_width(maximum, buckets)
    return tf.minimum(-(-tf.reduce_max(lengths) // step) * step, maximum)


def starts_of_windows(tokens: int, room: int, stride: int) -> range:
    """Every token is in some window, even if the stride is longer than one."""
    stride = min(stride, room)
    return range(0, max(0, tokens - room) + stride, stride)
