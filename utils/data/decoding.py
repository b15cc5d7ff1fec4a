"""Decodes image files for training, evaluation and `predict`, as a viewer shows them.

JPEG stays with TensorFlow's ops, and every other format goes to Pillow. A SavedModel cannot call
Pillow, so it takes `transforms.decode_image` instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official.utils.data import image_ops, pictures
from official.utils.errors import InputError


class Stored(NamedTuple):
    """A `pictures.Picture` in tensors."""

    pixels: tf.Tensor
    orientation: tf.Tensor
    is_dim: tf.Tensor


def as_stored(content: tf.Tensor, window: Callable[[tf.Tensor], tf.Tensor] | None = None) -> Stored:
    """Decodes a file without turning it. One that is unreadable gives an InvalidArgumentError.

    `window` maps the stored shape to the top, left, height and width of the part that is wanted.
    """

    def jpeg() -> Stored:
        if window is None:
            pixels = image_ops.decode_jpeg(content)
        else:  # decodes only the window
            chosen = window(image_ops.jpeg_shape(content))
            pixels = tf.io.decode_and_crop_jpeg(
                content, chosen, 3, dct_method=image_ops.JPEG_METHOD
            )
        return Stored(pixels, image_ops.jpeg_orientation(content), tf.constant(False))

    def other() -> Stored:
        types = (tf.uint8, tf.int32, tf.bool, tf.string)
        *found, fault = tf.numpy_function(_with_pillow, [content], types, stateful=False)
        with tf.control_dependencies([tf.debugging.Assert(fault == "", [fault])]):
            pixels, orientation, is_dim = map(tf.ensure_shape, found, ([None, None, 3], [], []))
        if window is not None:
            top, left, height, width = tf.unstack(window(tf.shape(pixels)))
            pixels = pixels[top : top + height, left : left + width]
        return Stored(pixels, orientation, is_dim)

    return tf.cond(tf.io.is_jpeg(content), jpeg, other)


def as_viewed(
    content: tf.Tensor, window: Callable[[tf.Tensor], tf.Tensor] | None = None
) -> tf.Tensor:
    """uint8 RGB, upright and over white. `window` is as for `as_stored`."""
    stored = as_stored(content, window)
    return image_ops.upright(stored.pixels, stored.orientation)


def plain_file(content: tf.Tensor) -> tuple[tf.Tensor, bool]:
    """A file in which any export sees the viewer's picture, and whether that picture is dim.

    It is the file itself for an upright JPEG, and otherwise an 8-bit RGB PNG. This runs eagerly.
    """
    if tf.io.is_jpeg(content) and image_ops.jpeg_orientation(content) == 1:
        image_ops.jpeg_shape(content)
        return content, False
    pixels, orientation, is_dim = as_stored(content)
    return tf.io.encode_png(image_ops.upright(pixels, orientation), compression=1), bool(is_dim)


def _with_pillow(content: Any) -> tuple[np.ndarray, np.int32, bool, str]:
    """Returns a fault instead of raising it, for which TensorFlow would print a traceback."""
    try:
        pixels, orientation, is_dim = pictures.read(np.asarray(content, object).item())
    except InputError as error:
        return np.zeros([0, 0, 3], np.uint8), np.int32(1), False, str(error)
    return pixels, np.int32(orientation), is_dim, ""
