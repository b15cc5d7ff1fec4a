"""DCGAN (Radford et al., arXiv:1511.06434), with the layer sizes of tensorflow/tpu."""

from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from official.models.batch_norm import FusedBatchNorm


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The discriminator's layers, which the generator mirrors."""

    image_shape: tuple[int, int, int]
    filters: tuple[int, ...]
    """The number of filters in each convolution. Each convolution halves the resolution."""
    kernel_size: int
    """The kernel size, also of the generator's first convolution. Its later ones use 4."""
    hidden: int | None = None
    """The number of units in an extra dense layer before the last. None leaves it out."""


def mnist_architecture(width: int = 64) -> Architecture:
    return Architecture(
        image_shape=(28, 28, 1), filters=(width, 2 * width), kernel_size=4, hidden=16 * width
    )


def colour_architecture(size: int = 32, width: int = 64) -> Architecture:
    """Returns the CIFAR-10 architecture, with one more convolution for each doubling of `size`."""
    if size < 8 or size & (size - 1):
        raise ValueError(f"image_size must be a power of two, from 8 on; got {size}")
    filters = tuple(width * min(2**n, 8) for n in range(size.bit_length() - 3))
    return Architecture(image_shape=(size, size, 3), filters=filters, kernel_size=5)


def generator(architecture: Architecture, noise_dim: int) -> keras.Model:
    """Builds the network that maps noise to float32 images in [-1, 1]."""
    size, _, channels = architecture.image_shape
    *filters, deepest = architecture.filters
    side = size >> len(architecture.filters)
    x = noise = keras.Input((noise_dim,))
    for name, units in (("hidden", architecture.hidden), ("projection", side * side * deepest)):
        if units:
            x = layers.Dense(units, **_options(name, use_bias=False))(x)
            x = layers.ReLU()(_normalized(x, name))
    x = layers.Reshape((side, side, deepest))(x)
    kernel_size = architecture.kernel_size
    for number, count in enumerate(reversed(filters), 1):
        name = f"conv{number}"
        options = _options(name, use_bias=False)
        x = layers.Conv2DTranspose(count, kernel_size, 2, "same", **options)(x)
        x, kernel_size = layers.ReLU()(_normalized(x, name)), 4
    x = layers.Conv2DTranspose(channels, 4, 2, "same", **_options("pixels"))(x)
    return keras.Model(noise, layers.Activation("tanh", dtype="float32")(x), name="generator")


def discriminator(
    architecture: Architecture, *, batch_norm: bool = True, spectral_norm: bool = False
) -> keras.Model:
    """Builds the network that maps images in [-1, 1] to float32 logits, [batch, 1]."""

    def linear(kind: type, *shape: int | str, **options: object) -> keras.Layer:
        layer = kind(*shape, **options)
        if spectral_norm:
            return SpectralNorm(layer, name=f"{layer.name}_sn", dtype=layer.dtype_policy)
        return layer

    def block(x: keras.KerasTensor, name: str, kind: type, *shape: int | str) -> keras.KerasTensor:
        has_norm = batch_norm and x is not images
        x = linear(kind, *shape, **_options(name, use_bias=not has_norm))(x)
        return layers.LeakyReLU(0.2)(_normalized(x, name) if has_norm else x)

    x = images = keras.Input(architecture.image_shape)
    for number, count in enumerate(architecture.filters, 1):
        x = block(x, f"conv{number}", layers.Conv2D, count, architecture.kernel_size, 2, "same")
    x = layers.Flatten()(x)
    if architecture.hidden:
        x = block(x, "hidden", layers.Dense, architecture.hidden)
    logits = linear(layers.Dense, 1, dtype="float32", **_options("logit"))(x)
    return keras.Model(images, logits, name="discriminator")


def _normalized(x: keras.KerasTensor, name: str) -> keras.KerasTensor:
    norm = FusedBatchNorm(momentum=0.9, epsilon=1e-5, name=f"{name}_bn")
    return norm(x) if x.ndim == 4 else layers.Flatten()(norm(layers.Reshape((1, 1, -1))(x)))


def _options(name: str, use_bias: bool = True) -> dict[str, object]:
    """Returns the options of every layer. Callers drop the bias before batch norm."""
    initializer = keras.initializers.TruncatedNormal(stddev=0.02)
    return {"name": name, "use_bias": use_bias, "kernel_initializer": initializer}


@keras.saving.register_keras_serializable(package="official")
class SpectralNorm(keras.layers.Wrapper):
    """Divides a Dense or Conv2D kernel by its largest singular value (arXiv:1802.05957).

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
