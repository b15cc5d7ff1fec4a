"""Three ways to choose the magnitude at which a quantized tensor is clipped.

`kl` minimises the divergence over 2,048 bins, `maximum` takes the largest value, and `percentile`
the 99.999th percentile.
"""

import tensorflow as tf

BINS = 2048
PERCENTILE = 99.999
_CANDIDATE_STRIDE = 32


def estimate(values: tf.Tensor, mode: str, levels: int) -> tf.Tensor:
    """`mode` is maximum, percentile or kl. `levels` are those between zero and the range."""
    sizes = tf.abs(tf.reshape(values, [-1]))
    largest = tf.reduce_max(sizes)
    if mode == "maximum" or (mode == "kl" and levels >= BINS):
        return largest
    # Bin 0 has the exact zeros, such as a ReLU's, which every range keeps exactly.
    bins = tf.cast(tf.math.ceil(tf.math.divide_no_nan(sizes, largest) * BINS), tf.int32)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, BINS + 1)
    counts = tf.cast(counts, tf.float64)
    if mode == "kl":
        kept = _least_divergence(tf.cast(counts[1:], tf.float32), levels)
    else:
        kept = tf.argmax(tf.cumsum(counts) >= PERCENTILE / 100 * tf.reduce_sum(counts))
    return largest * tf.cast(kept, tf.float32) / BINS


def _least_divergence(counts: tf.Tensor, levels: int) -> tf.Tensor:
    """The bins to keep, as in TensorRT (Migacz, "8-bit inference with TensorRT", 2017).

    For each candidate, the histogram with its outliers clipped is compared with one in which each
    level's count is spread over the bins that are in use.
    """
    kept = tf.range(BINS, max(levels, 128) - 1, -_CANDIDATE_STRIDE)[:, None]
    bins = tf.range(BINS)
    level, inside = tf.minimum(bins * levels // kept, levels - 1), tf.cast(bins < kept, tf.float32)
    first, beyond = (-(-each * kept // levels) for each in (level, level + 1))

    def per_level(values: tf.Tensor) -> tf.Tensor:
        sums = tf.pad(tf.cumsum(values), [[1, 0]])
        return tf.gather(sums, beyond) - tf.gather(sums, first)

    outliers = tf.reduce_sum(counts * (1 - inside), 1, keepdims=True)
    clipped = counts * inside + outliers * tf.cast(tf.equal(bins, kept - 1), tf.float32)
    used = tf.sign(counts)
    spread = tf.math.divide_no_nan(per_level(counts), per_level(used)) * used * inside
    p, q = (tf.math.divide_no_nan(each, tf.reduce_sum(each, 1, True)) for each in (clipped, spread))
    divergence = tf.reduce_sum(tf.math.xlogy(p, p / (q + 1e-12)), 1)
    # A range under most of the values would leave one spike on both sides, and look perfect.
    divergence += tf.where(outliers[:, 0] > tf.reduce_sum(counts) / 10, 1e9, 0.0)
    return tf.gather(kept[:, 0], tf.argmin(divergence))
