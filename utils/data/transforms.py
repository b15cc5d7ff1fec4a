"""Stateless transforms of whole batches of images, [batch, height, width, channels]."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from official.utils.training.contract import Serving


def shift_and_flip(images: tf.Tensor, seeds: tf.Tensor, *, pad: int, flip: bool) -> tf.Tensor:
    """Zero-pads each image, crops it back to size at random, and mirrors half of them.

    Two gathers do this for the whole batch, several times faster than an op for each image.
    """
    height, width = images.shape[1:3]
    places = 2 * pad + 1
    top, left = seeds[:, :1] % places, seeds[:, :1] // places % places
    columns = tf.range(width)[None]
    if flip:
        columns = tf.where(seeds[:, 1:] % 2 == 1, columns[:, ::-1], columns)
    padded = tf.pad(images, [[0, 0], [pad, pad], [pad, pad], [0, 0]])
    rows = tf.gather(padded, top + tf.range(height), axis=1, batch_dims=1)
    return tf.gather(rows, left + columns, axis=2, batch_dims=1)


def standardize(images: tf.Tensor) -> tf.Tensor:
    """Gives each image mean 0 and variance 1."""
    return tf.image.per_image_standardization(tf.cast(images, tf.float32))


def decode_image(content: tf.Tensor, channels: int) -> tf.Tensor:
    """A JPEG, PNG, GIF or BMP file, whatever its name says, as uint8 grey or RGB."""
    image = tf.io.decode_image(content, channels=3, expand_animations=False)
    image = tf.ensure_shape(image, [None, None, 3])
    return tf.image.rgb_to_grayscale(image) if channels == 1 else image


def fixed_size_serving(
    shape: tuple[int, int, int], preprocess: Callable[[tf.Tensor], tf.Tensor], names: Sequence[str]
) -> Serving:
    """Takes uint8 images of this shape, or files, which it resizes to it."""

    def decode(content: tf.Tensor) -> tf.Tensor:
        image = tf.image.resize(decode_image(content, shape[2]), shape[:2], antialias=True)
        return tf.saturate_cast(tf.round(image), tf.uint8)

    return Serving(tf.TensorSpec([None, *shape], tf.uint8), preprocess, names, decode)
