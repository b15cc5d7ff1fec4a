"""Decodes image files for training, evaluation and `predict`, as a viewer shows them.

JPEG stays with TensorFlow's ops, and every other format goes to Pillow. A SavedModel cannot call
Pillow, so it takes `transforms.decode_image` instead.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from official.utils.data.images import image_ops, pictures
from official.utils.data.images.pictures import FULL_DEPTH, Picture
from official.utils.errors import InputError

Window = Callable[[tf.Tensor], tf.Tensor]
"""Maps an image's stored shape to the top, left, height and width of the crop to decode."""


def as_stored(
    content: tf.Tensor, window: Window | None = None, bit_depth: int = FULL_DEPTH
) -> Picture:
    """Decodes a file, but does not rotate it. An unreadable one raises InvalidArgumentError."""

    def jpeg() -> Picture:
        if window is None:
            pixels = image_ops.decode_jpeg(content)
        else:  # decodes only the window
            crop = window(image_ops.jpeg_shape(content))
            pixels = tf.io.decode_and_crop_jpeg(content, crop, 3, dct_method=image_ops.JPEG_METHOD)
        return Picture(pixels, image_ops.jpeg_orientation(content), tf.constant(0))

    def other() -> Picture:
        types = (tf.uint8, tf.int32, tf.int32, tf.string)
        *found, fault = tf.numpy_function(_with_pillow, [content, bit_depth], types, stateful=False)
        with tf.control_dependencies([tf.debugging.Assert(fault == "", [fault])]):
            pixels, orientation, bits = map(tf.ensure_shape, found, ([None, None, 3], [], []))
        if window is not None:
            top, left, height, width = tf.unstack(window(tf.shape(pixels)))
            pixels = pixels[top : top + height, left : left + width]
        return Picture(pixels, orientation, bits)

    return tf.cond(tf.io.is_jpeg(content), jpeg, other)


def as_viewed(
    content: tf.Tensor, window: Window | None = None, bit_depth: int = FULL_DEPTH
) -> tf.Tensor:
    """Decodes a file to uint8 RGB, rotated upright, with any transparency shown over white."""
    stored = as_stored(content, window, bit_depth)
    return image_ops.upright(stored.pixels, stored.orientation)


def is_plain(content: tf.Tensor) -> bool:
    """Whether a file is an upright JPEG, which any export decodes as `as_viewed` does. Eager."""
    if not (tf.io.is_jpeg(content) and image_ops.jpeg_orientation(content) == 1):
        return False
    image_ops.jpeg_shape(content)  # checks the size limits
    return True


def as_png(pixels: tf.Tensor) -> tf.Tensor:
    """A file that any export decodes to these pixels. To compress it would take far longer."""
    return tf.io.encode_png(pixels, compression=0)


def _with_pillow(content: Any, bit_depth: Any) -> tuple[np.ndarray, np.int32, np.int32, str]:
    """Returns an error as its last value, since TensorFlow would print a raised one's traceback."""
    try:
        pixels, orientation, bits = pictures.read(
            np.asarray(content, object).item(), int(bit_depth)
        )
    except InputError as error:
        return np.zeros([0, 0, 3], np.uint8), np.int32(1), np.int32(0), str(error)
    return pixels, np.int32(orientation), np.int32(bits), ""
