"""Decoding, stateless transforms and serving of images. Batches have their channels last."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from official.utils.data.images import image_ops
from official.utils.data.images.pictures import FULL_DEPTH
from official.utils.data.input_fn import InputContext
from official.utils.data.serving import Serving

Augment = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
"""From one uint8 image and a seed for `tf.random.stateless_*` to an image of the same shape."""


def augmented(augment: Augment | None, images: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
    """Applies a user's own augmentation, if there is one, to an image or to each in a batch."""
    if augment is None:
        return images
    if images.shape.rank == 4:
        # Traced beforehand, since an error inside map_fn leaves TensorFlow unable to train.
        one = tf.function(partial(augmented, augment)).get_concrete_function(images[0], seeds[0])
        return tf.map_fn(lambda both: one(*both), (images, seeds), fn_output_signature=tf.uint8)
    # The recipe's own augmentation has used the seed, and this one must not follow its choices.
    changed = augment(images, tf.random.fold_in(seeds, 0))
    if changed.dtype != tf.uint8 or not changed.shape.is_compatible_with(images.shape):
        raise ValueError(  # AutoGraph would hide an InputError in an error of its own
            f"augment must return uint8 pixels of the shape {images.shape}; got "
            f"{changed.dtype.name} of {changed.shape}. tf.saturate_cast(image, tf.uint8) converts"
        )
    return tf.ensure_shape(changed, images.shape)


def shift_and_flip(
    images: tf.Tensor, seeds: tf.Tensor, *, pad: int, flip: bool, reflect: bool = False
) -> tf.Tensor:
    """Pads each image, crops it back to size at random, and mirrors it if its second seed is odd.

    The padding is zeros, or a reflection. Every op here copies whole rows of pixels, which is
    three times as fast as gathering single pixels. So the images that move sideways by the same
    amount are cut out together.
    """
    height, width, channels = images.shape[1:]
    count, places = tf.shape(images)[0], 2 * pad + 1
    top, left = seeds[:, :1] % places, seeds[:, 0] // places % places
    rows = tf.reshape(images, [-1, width * channels])
    row_numbers = top - pad + tf.range(height)
    if reflect:
        row_numbers = height - 1 - tf.abs(height - 1 - tf.abs(row_numbers))
    is_inside = (row_numbers >= 0) & (row_numbers < height)
    row_numbers += height * tf.range(count)[:, None]
    if flip:
        mirrored = tf.reverse(tf.reshape(images, [-1, width, channels]), [1])
        rows = tf.concat([rows, tf.reshape(mirrored, [-1, width * channels])], axis=0)
        row_numbers += seeds[:, 1:] % 2 * count * height
        left = tf.where(seeds[:, 1] % 2 == 1, 2 * pad - left, left)
    rows = _padded_rows(rows, pad, channels, reflect)
    row_numbers = tf.where(is_inside, row_numbers, tf.shape(rows)[0] - 1)
    groups = [
        tf.gather(rows, numbers)[..., start * channels : (start + width) * channels]
        for start, numbers in enumerate(tf.dynamic_partition(row_numbers, left, places))
    ]
    crops = tf.dynamic_stitch(tf.dynamic_partition(tf.range(count), left, places), groups)
    return tf.ensure_shape(tf.reshape(crops, [-1, height, width, channels]), images.shape)


def _padded_rows(rows: tf.Tensor, pad: int, channels: int, reflect: bool) -> tf.Tensor:
    """Adds `pad` pixels at both ends of each row. With zeros, it also adds a last row of them."""
    if not reflect:
        return tf.pad(rows, [[0, 1], [pad * channels] * 2])
    width = rows.shape[1] // channels
    before, after = range(pad, 0, -1), range(width - 2, width - 2 - pad, -1)
    pixels = [rows[:, each * channels : (each + 1) * channels] for each in (*before, *after)]
    return tf.concat([*pixels[:pad], rows, *pixels[pad:]], axis=1)


def standardize(images: tf.Tensor) -> tf.Tensor:
    """Gives each image mean 0 and variance 1."""
    return tf.image.per_image_standardization(tf.cast(images, tf.float32))


def decode_image(content: tf.Tensor, channels: int, bit_depth: int = FULL_DEPTH) -> tf.Tensor:
    """Decodes JPEG, PNG, GIF, BMP or WebP to upright uint8 grey or RGB, over a white background.

    It uses only TensorFlow's ops, as an export must. `decoding.as_viewed` reads more formats.
    """
    image = image_ops.decode(content, bit_depth)
    return tf.image.rgb_to_grayscale(image) if channels == 1 else image


def resize(images: tf.Tensor, size: Sequence[int]) -> tf.Tensor:
    """Resizes uint8 images with antialiasing, and returns uint8."""
    return tf.saturate_cast(tf.round(tf.image.resize(images, size, antialias=True)), tf.uint8)


def fixed_size_serving(
    shape: tuple[int, int, int],
    preprocess: Callable[[tf.Tensor], tf.Tensor],
    names: Sequence[str],
    scaling: Mapping[str, Any] | None = None,
) -> Serving:
    """Describes an export that takes uint8 images of this shape, or files, which it resizes.

    `scaling` describes a `preprocess` other than `standardize`, as `subtract` and `divide_by`.
    """

    def from_pixels(image: tf.Tensor) -> tf.Tensor:
        return resize(tf.image.rgb_to_grayscale(image) if shape[2] == 1 else image, shape[:2])

    def decode(content: tf.Tensor) -> tf.Tensor:
        return from_pixels(image_ops.decode(content))

    about = {"stretch_to": shape[:2], "interpolation": "bilinear", "antialias": True}
    about |= {"standardize_each_image": True} if preprocess is standardize else scaling or {}
    pixels = tf.TensorSpec([None, *shape], tf.uint8)
    return Serving(pixels, preprocess, names, decode, from_pixels=from_pixels, description=about)


def mixup(
    batches: tf.data.Dataset, num_classes: int, context: InputContext, *, reverse: bool = False
) -> tf.data.Dataset:
    """Blends each example with another of its batch (Zhang et al., arXiv:1710.09412).

    Each example gets its own mixing weight, from Beta(0.2, 0.2), and its label becomes a
    distribution. Its partner comes from the shuffled batch, or with `reverse` the reversed one.
    """

    def mix(step: tf.Tensor, batch: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        images, labels = batch
        multi_hot = labels.shape.rank == 2
        targets = tf.cast(labels, tf.float32) if multi_hot else tf.one_hot(labels, num_classes)
        size = images.shape[0] or tf.shape(images)[0]
        key = tf.stack(
            [tf.constant(context.seed + 2**32 * (1 + context.shard_index), tf.int64), step]
        )
        share_key, order_key = tf.unstack(tf.random.split(key, 2))
        draws = tf.random.stateless_gamma([2, size], share_key, 0.2, dtype=tf.float64)
        share = tf.cast(draws[0] / (draws[0] + draws[1]), tf.float32)[:, None]
        shuffled = tf.argsort(tf.random.stateless_uniform([size], order_key))
        partners = tf.range(size)[::-1] if reverse else tf.reshape(shuffled, [size])

        def blend(values: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
            share = tf.cast(share, values.dtype)
            return share * values + (1 - share) * tf.gather(values, partners)

        return blend(images, share[..., None, None]), blend(targets, share)

    return batches.enumerate(context.start_step).map(mix)
