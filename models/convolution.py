"""A convolution that trains faster on a CPU, with the weights and the results of Keras's own."""

import itertools
from typing import Any

import keras
import tensorflow as tf

from official.models import winograd

_MIN_WINOGRAD_CHANNELS = 128
"""With fewer channels, Winograd's transforms cost about as much as they save."""


@keras.saving.register_keras_serializable(package="official")
class Convolution(keras.layers.Conv2D):
    """Chooses how to compute a 3x3 "same" convolution from its shapes alone.

    It does so only for training on a CPU. Evaluation, exports and accelerators get the plain op.
    """

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not (training and self._is_plain_3x3(inputs) and _has_only_cpus()):
            return super().call(inputs)
        _, height, width, channels = inputs.shape
        kernel = tf.convert_to_tensor(self.kernel)
        if max(height, width) <= 2:
            return _on_a_tiny_map(inputs, kernel)
        # 16 bits are too few for Winograd's transforms.
        if min(channels, self.filters) >= _MIN_WINOGRAD_CHANNELS and inputs.dtype == tf.float32:
            return winograd.convolve(inputs, kernel)
        return super().call(inputs)

    def _is_plain_3x3(self, inputs: Any) -> bool:
        return (
            (self.kernel_size, self.padding, self.data_format) == ((3, 3), "same", "channels_last")
            and self.strides == self.dilation_rate == (1, 1)
            and (self.groups, self.use_bias, self.activation)
            == (1, False, keras.activations.linear)
            and inputs.shape[1:].is_fully_defined()
        )


def _on_a_tiny_map(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolves a map of at most 2x2 pixels as a sum of matrix products, one for each pixel.

    On a processor without AVX-512, oneDNN's own gradient is 25 times too slow on such a map.
    Slicing the kernel instead would be slow too, since each slice's gradient is a whole kernel.
    """
    _, height, width, channels = images.shape
    places, filters = list(itertools.product(range(height), range(width))), kernel.shape[-1]
    pixels = tf.unstack(tf.reshape(images, [-1, len(places), channels]), axis=1)
    taps = tf.unstack(tf.reshape(kernel, [9, channels, filters]))

    def output(row: int, column: int) -> tf.Tensor:
        own = (taps[3 * (down - row + 1) + across - column + 1] for down, across in places)
        return tf.add_n([pixel @ tap for pixel, tap in zip(pixels, own, strict=True)])

    outputs = tf.stack([output(*place) for place in places], axis=1)
    return tf.reshape(outputs, [-1, height, width, filters])


def _has_only_cpus() -> bool:
    return all(each.device_type == "CPU" for each in tf.config.list_logical_devices())
