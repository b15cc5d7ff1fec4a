"""From an encoded image of any size to the network's input.

Resizing uses TensorFlow 2's half-pixel centres, where TensorFlow 1 shifted images slightly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from official.utils import Serving
from official.utils.data.images import decoding, transforms
from official.utils.data.images.encoded import Encoded
from official.utils.data.images.pictures import FULL_DEPTH

CHANNEL_MEANS = (123.68, 116.78, 103.94)
_UPSTREAMS_AREA = (0.05, 1.0)
UNCROPPED = ("stretch", "whole")
"""The framings with which evaluation sees all of an image."""
_GRID = 1000
_MAX_RESIZED_RATIO = 20
"""A longer image loses both its ends before it is resized, since the centre is all that counts."""


@dataclass(frozen=True)
class Normalization:
    """Subtracts `mean` from the colour channels of images, and divides them by `std`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        # On whole rows: TensorFlow is several times slower when it broadcasts over 3 channels.
        height, width = images.shape[-3:-1]
        rows = tf.cast(tf.reshape(images, [-1, width * 3]), tf.float32)
        rows -= tf.constant(self.mean * width)
        if set(self.std) != {1}:
            rows /= tf.constant(self.std * width)
        batch = [-1] * (images.shape.rank - 3)
        return tf.reshape(rows, [*batch, height, width, 3])


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are those of tensorflow/models."""

    size: int = 224
    crop_fraction: float = 0.875
    """Evaluation resizes the short side to size / crop_fraction, and takes the centre."""
    resize: str = "bilinear"
    """Or pil_bilinear or pil_bicubic, which antialias and round as Pillow does."""
    mean: tuple[float, ...] = CHANNEL_MEANS
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    framing: str = "centre"
    """Or torchvision, which rounds the crop's place to even, or one of UNCROPPED."""
    crop_area: tuple[float, ...] = _UPSTREAMS_AREA
    """The least and the most of an image that training sees. (1, 1) is evaluation's view."""
    mirror: bool = True
    bit_depth: int = FULL_DEPTH
    augment: transforms.Augment | None = None
    """The user's own augmentation, which follows the random crop."""

    def describe(self) -> dict[str, Any]:
        """What `centre` does, for a client that must do it itself."""
        is_whole = self.framing in UNCROPPED
        crop = {"short_side": int(self.size / self.crop_fraction), "centre_crop": self.size}
        return ({"stretch_to": [self.size] * 2} if is_whole else crop) | {
            "interpolation": self.resize.removeprefix("pil_"),
            "antialias": self.resize.startswith("pil_"),
            "subtract": self.mean,
            "divide_by": self.std,
            **({"bit_depth": self.bit_depth} if self.bit_depth < FULL_DEPTH else {}),
        }

    def serving(self, label_names: Sequence[str], *, files_by_default: bool) -> Serving:
        """The export takes a batch of uint8 images of any one size, or image files."""
        return Serving(
            tf.TensorSpec([None, None, None, 3], tf.uint8),
            self.centre,
            label_names,
            partial(transforms.decode_image, channels=3, bit_depth=self.bit_depth),
            files_by_default=files_by_default,
            from_pixels=tf.identity,
            description=self.describe(),
        )

    def __call__(self, example: Encoded, seed: tf.Tensor | None) -> tf.Tensor:
        if seed is None:
            return self.centre(decoding.as_viewed(example.content, None, self.bit_depth))
        view = self.random_pixels if self.augment else self._random_view
        return self.normalization(view(example, seed))

    def random_pixels(self, example: Encoded, seed: tf.Tensor | None) -> tf.Tensor:
        """The training view before its normalization, rounded to uint8."""
        pixels = tf.cast(self._random_view(example, seed) + 0.5, tf.uint8)
        return transforms.augmented(self.augment, pixels, seed)

    @property
    def normalization(self) -> Normalization:
        return Normalization(self.mean, self.std)

    def centre(self, images: tf.Tensor) -> tf.Tensor:
        """The evaluation view of one uint8 image, or of a batch."""
        shape = [*images.shape[:-3], self.size, self.size, 3]
        return self.normalization(tf.ensure_shape(self._framed(images), shape))

    def _framed(self, images: tf.Tensor) -> tf.Tensor:
        if self.framing in UNCROPPED:
            return self._resize(images, (self.size, self.size))
        whole = tf.shape(images)[-3:-1]
        ends = tf.maximum(whole - _MAX_RESIZED_RATIO * tf.reduce_min(whole), 0) // 2
        (top, left), (bottom, right) = tf.unstack(ends), tf.unstack(whole - ends)
        middle, shape = images[..., top:bottom, left:right, :], whole - 2 * ends
        resized = shape * int(self.size / self.crop_fraction) // tf.reduce_min(shape)
        spare = resized - self.size
        if self.framing == "torchvision":
            spare += tf.cast(spare % 4 == 3, tf.int32)
        top, left = tf.unstack(spare // 2)
        return self._resize(middle, resized)[..., top : top + self.size, left : left + self.size, :]

    def _random_view(self, example: Encoded, seed: Any) -> tf.Tensor:
        is_whole = self.crop_area[0] == 1
        window = None if is_whole else partial(self._random_window, example.boxes, seed)
        crop = decoding.as_viewed(example.content, window, self.bit_depth)
        if self.mirror:  # before the resize, which moves bytes rather than floats
            crop = tf.cond(seed[1] % 2 == 1, lambda: tf.reverse(crop, [1]), lambda: crop)
        view = self._framed(crop) if is_whole else self._resize(crop, (self.size, self.size))
        return tf.ensure_shape(view, [self.size, self.size, 3])

    def _random_window(self, boxes: tf.Tensor, seed: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
        """A share of the image within `crop_area`. Upstream's also covers a tenth of some box.

        The boxes refer to the pixels as they are stored, so the crop is turned upright afterwards.
        The crop is roughly square, or with the framing `whole` roughly of the image's own shape.
        """
        keeps_shape = self.framing == "whole"
        begin, size, _ = tf.image.stateless_sample_distorted_bounding_box(
            [_GRID, _GRID, 3] if keeps_shape else shape,
            boxes[None],
            seed,
            min_object_covered=0.1 if self.crop_area == _UPSTREAMS_AREA else 0.0,
            aspect_ratio_range=(0.75, 1.33),
            area_range=self.crop_area,
            max_attempts=100,
            use_image_if_no_bounding_boxes=True,
        )
        if keeps_shape:
            begin, size = begin * shape // _GRID, tf.maximum(size * shape // _GRID, 1)
        return tf.concat([begin[:2], size[:2]], axis=0)

    def _resize(self, images: tf.Tensor, shape: tf.Tensor | tuple[int, int]) -> tf.Tensor:
        if not self.resize.startswith("pil_"):
            return tf.image.resize(images, shape, self.resize)
        resized = tf.image.resize(images, shape, self.resize.removeprefix("pil_"), antialias=True)
        return tf.clip_by_value(tf.round(resized), 0, 255)
