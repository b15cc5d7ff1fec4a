"""Quantization-aware training (Jacob et al., arXiv:1712.05877).

Kernels are rounded to a grid, and so is whatever they are applied to: the image, each ReLU's
output and the pooled features. Gradients pass straight through the rounding.

Each range starts as the mean over the first 8 batches, is averaged over the replicas, and is
checkpointed. With --online_quantize, every 25th batch then moves it an eighth of the way towards
that batch's range. All of a ReLU's levels are spent on positive values, as int8 kernels do, and
unlike in the compression fork of MLPerf's ResNet.
"""

from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from official.resnet.compression import ranges

PREFIX = "quantize_"
"""Of the layers that hold the ranges."""
OUTER_BITS = 8
"""Of the first convolution and of the head."""
CALIBRATION_BATCHES = 8
ONLINE_PERIOD = 25


def rounded_kernel(kernel: tf.Tensor, bits: int) -> tf.Tensor:
    """Symmetric, with a scale for each output channel."""
    values = tf.cast(kernel, tf.float32)
    largest = tf.reduce_max(tf.abs(values), list(range(len(values.shape) - 1)))
    step = largest / (2 ** (bits - 1) - 1)
    rounded = tf.round(tf.math.divide_no_nan(values, step)) * step
    return tf.cast(values + tf.stop_gradient(rounded - values), kernel.dtype)


class _RoundsKernel:
    bits: int
    _kernel: keras.Variable

    @property
    def kernel(self) -> tf.Tensor:
        return rounded_kernel(tf.convert_to_tensor(self._kernel), self.bits)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"bits": self.bits}  # type: ignore[misc]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        layer = super().from_config({k: v for k, v in config.items() if k != "bits"})  # type: ignore[misc]
        layer.bits = config.get("bits", OUTER_BITS)
        return layer

    def save_own_variables(self, store: Any) -> None:
        """Saves the kernel as it is trained, and not rounded."""
        keras.Layer.save_own_variables(self, store)


@keras.saving.register_keras_serializable(package="official")
class QuantizedConv2D(_RoundsKernel, layers.Conv2D):
    pass


@keras.saving.register_keras_serializable(package="official")
class QuantizedDense(_RoundsKernel, layers.Dense):
    pass


@keras.saving.register_keras_serializable(package="official")
class Quantizer(keras.Layer):
    """Rounds its input to 2^bits levels, from zero or, if `signed`, from -range, to range.

    The range is the mean of the first training batches' estimates, and `online` goes on moving it.
    A batch is rounded with the range from before it, which the driver keeps equal across replicas.
    The first is not rounded.
    """

    def __init__(
        self, bits: int, mode: str, *, online: bool, name: str, signed: bool = False
    ) -> None:
        super().__init__(name=name, autocast=False)
        self.bits, self.mode, self.signed, self.online = bits, mode, signed, online

    def build(self, input_shape: Any) -> None:
        self.range, self.batches = (
            self.add_weight(
                name=name, shape=(), initializer="zeros", trainable=False, autocast=False
            )
            for name in ("range", "batches")
        )

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        values, high = tf.cast(inputs, tf.float32), tf.identity(self.range.value)
        if training and self.trainable:
            self._calibrate(tf.stop_gradient(values), high)
        rounded = tf.quantization.fake_quant_with_min_max_vars(
            values, -high * self.signed, high, self.bits
        )
        return tf.cast(tf.where(high > 0, rounded, values), inputs.dtype)

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("bits", "mode", "online", "name", "signed")}

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def _calibrate(self, values: tf.Tensor, high: tf.Tensor) -> None:
        seen = tf.round(self.batches.value)  # averaging over replicas may have blurred it
        due = (seen < CALIBRATION_BATCHES) | (tf.equal(seen % ONLINE_PERIOD, 0) & self.online)
        levels = 2 ** (self.bits - self.signed)
        estimate = tf.cond(due, lambda: ranges.estimate(values, self.mode, levels), lambda: high)
        self.range.assign(high + (estimate - high) / tf.minimum(seen + 1, CALIBRATION_BATCHES))
        self.batches.assign(seen + 1)


def quantized(
    network: keras.Model, bits: int, mode: str = "kl", *, online: bool = False
) -> keras.Model:
    """A copy of a ResNet with its weights, under the same names. Other layers are shared."""
    mixing = [each for each in network.layers if isinstance(each, layers.Conv2D | layers.Dense)]

    quantizer = partial(Quantizer, mode=mode, online=online)

    def call(layer: keras.Layer, inputs: Any, **kwargs: Any) -> Any:
        if layer is network.layers[1]:
            inputs = quantizer(OUTER_BITS, signed=True, name=f"{PREFIX}images")(inputs)
        if layer is mixing[-1]:
            inputs = quantizer(OUTER_BITS, name=f"{PREFIX}features")(inputs)
        if isinstance(layer, layers.ReLU):
            return quantizer(bits, name=PREFIX + layer.name)(layer(inputs))
        if layer not in mixing:
            return layer(inputs, **kwargs)
        kind = QuantizedDense if isinstance(layer, layers.Dense) else QuantizedConv2D
        twin = _twin(layer, kind, inputs, layer.get_weights())
        twin.bits = OUTER_BITS if layer in (mixing[0], mixing[-1]) else bits
        return twin(inputs)

    return keras.models.clone_model(network, clone_function=lambda layer: layer, call_function=call)


def frozen(network: keras.Model) -> keras.Model:
    """A quantized network as a converter needs it: rounded kernels, and constant 8-bit ranges."""

    def call(layer: keras.Layer, inputs: Any, **kwargs: Any) -> Any:
        if isinstance(layer, Quantizer):
            high = float(layer.range.numpy())
            low = -high * layer.signed
            fixed = lambda x: tf.quantization.fake_quant_with_min_max_args(x, low, high)  # noqa: E731
            return (
                layers.Lambda(fixed, output_shape=lambda shape: shape)(inputs) if high else inputs
            )
        if isinstance(layer, QuantizedConv2D | QuantizedDense):
            kind = layers.Dense if isinstance(layer, layers.Dense) else layers.Conv2D
            return _twin(layer, kind, inputs, [layer.kernel.numpy(), *layer.get_weights()[1:]])(
                inputs
            )
        return layer(inputs, **kwargs)

    return keras.models.clone_model(network, clone_function=lambda layer: layer, call_function=call)


def _twin(layer: keras.Layer, kind: Any, inputs: Any, weights: list[Any]) -> keras.Layer:
    twin = kind.from_config({k: v for k, v in layer.get_config().items() if k != "bits"})
    twin.build(inputs.shape)
    twin.set_weights(weights)
    return twin
