"""Spectral normalisation (Miyato et al., arXiv:1802.05957)."""

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="official")
class SpectralNorm(keras.layers.Wrapper):
    """A Dense or Conv2D layer, with its kernel divided by its largest singular value.

    Keras's own wrapper overwrites the kernel instead, so no gradient passes through that value.
    """

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.direction = self.add_weight(
            name="direction",
            shape=(self.layer.kernel.shape[-1], 1),
            initializer="random_normal",
            trainable=False,
            autocast=False,
        )

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        kernel = tf.cast(self.layer.kernel.value, tf.float32)
        matrix = tf.reshape(kernel, [-1, self.direction.shape[0]])
        left = tf.stop_gradient(tf.math.l2_normalize(matrix @ self.direction.value))
        right = tf.matmul(matrix, left, transpose_a=True)  # one round of power iteration
        if training and self.trainable:
            self.direction.assign(tf.stop_gradient(tf.math.l2_normalize(right)))
        # The layer is linear, so dividing its input divides its kernel.
        return self.layer(inputs / tf.cast(tf.norm(right), inputs.dtype))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)
