"""The layers and functions that BERT, QANet and the Vision Transformer share."""

from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from official import _internals as internals

MASKED = -10_000.0
"""A logit that softmax turns into zero, and that float16 can hold."""


def require_keys(features: object, needed: Sequence[str], optional: Sequence[str] = ()) -> None:
    """Refuses a network's input if it lacks a key, or has one that the network would ignore."""
    known = dict.fromkeys([*needed, *optional])
    if not (isinstance(features, Mapping) and {*needed} <= features.keys() <= known.keys()):
        given = list(features) if isinstance(features, Mapping) else type(features).__name__
        raise ValueError(
            f"the network takes a dict with the keys {list(needed)}, and none but {list(known)}; "
            f"got {given}"
        )


class Packing:
    """Moves between padded sequences, [batch, length, ...], and rows of tokens, [tokens, ...].

    Layers that treat each token alone then need not work on padding. XLA cannot have a row count
    that depends on the data, so there the rows always include the padding.
    """

    def __init__(self, mask: tf.Tensor, *, skip_padding: bool) -> None:
        self.mask = tf.cast(mask, tf.bool)
        self._places = None
        if skip_padding and not internals.is_tracing_for_xla():
            self._places = tf.cast(tf.where(self.mask), tf.int32)

    def pack(self, padded: tf.Tensor) -> tf.Tensor:
        if self._places is None:
            return tf.reshape(padded, [-1, *padded.shape[2:]])
        return tf.gather_nd(padded, self._places)

    def unpack(self, rows: tf.Tensor) -> tf.Tensor:
        shape = [*tf.unstack(tf.shape(self.mask)), *rows.shape[1:]]
        if self._places is None:
            return tf.reshape(rows, shape)
        return tf.scatter_nd(self._places, rows, shape)


def attend(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    key_mask: tf.Tensor,
    heads: int,
    dropout: Callable[[tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    """Computes multi-head scaled dot-product attention on projections, [batch, length, width]."""
    width = query.shape[-1]

    def by_head(tensor: tf.Tensor) -> tf.Tensor:
        batch, length, _ = tf.unstack(tf.shape(tensor))
        return tf.transpose(
            tf.reshape(tensor, [batch, length, heads, width // heads]), [0, 2, 1, 3]
        )

    scores = tf.matmul(by_head(query * (width // heads) ** -0.5), by_head(key), transpose_b=True)
    scores += tf.cast(tf.where(key_mask, 0.0, MASKED), scores.dtype)[:, None, None]
    context = tf.matmul(dropout(tf.nn.softmax(scores)), by_head(value))
    batch, length, _ = tf.unstack(tf.shape(query))
    return tf.reshape(tf.transpose(context, [0, 2, 1, 3]), [batch, length, width])


class Linear(keras.layers.Dense):
    """A Dense layer whose bias TensorFlow does not fuse into the product.

    oneDNN's fused kernel is built anew for each row count, and is slower than its plain product.
    """

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        rows = tf.reshape(inputs, [-1, inputs.shape[-1]])
        outputs = tf.expand_dims(tf.matmul(rows, self.kernel), 0)
        outputs = self.activation(tf.nn.bias_add(outputs, self.bias))
        return tf.reshape(outputs, [*tf.unstack(tf.shape(inputs))[:-1], self.units])


class LayerNorm(keras.layers.LayerNormalization):
    """Layer norm over the last axis, with an explicit gradient that is faster than TensorFlow's."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def standardize(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            centred = values - _mean(values)
            scale = tf.math.rsqrt(_mean(tf.square(centred)) + self.epsilon)
            unit = centred * scale
            return unit, lambda slope: (slope - _mean(slope) - unit * _mean(slope * unit)) * scale

        unit = standardize(tf.cast(inputs, tf.float32))
        return tf.cast(tf.nn.bias_add(unit * self.gamma, self.beta), self.compute_dtype)


def _mean(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(values, -1, keepdims=True)
