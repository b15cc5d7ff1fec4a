"""Labelled images that fit in memory, and the pipeline over them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from official.utils.data.identity import DataIdentity
from official.utils.data.input_fn import Expand, InputContext, default_context, sent_compactly
from official.utils.data.order import index_batches
from official.utils.errors import InputError

Preprocess = Callable[[tf.Tensor, tf.Tensor | None], tf.Tensor]
"""Turns a batch of uint8 images into features. In training it also gets a seed for each image."""

_SYNTHETIC_POOL = 256
_SYNTHETIC_TEST = 100


@dataclass(frozen=True)
class Split:
    images: np.ndarray
    """uint8, [count, height, width, channels]."""
    labels: np.ndarray
    repeated_to: int | None = None
    """The size of an epoch of synthetic data, which repeats a few images."""

    def __len__(self) -> int:
        return self.repeated_to or len(self.labels)

    def identify(self, origin: str) -> DataIdentity:
        """Returns the fingerprint that a run records of this split. Messages call it `origin`."""
        return DataIdentity.of(origin, len(self), self.images, self.labels.astype(np.int64))

    @functools.cached_property
    def tensors(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The images and labels as tensors, which every pipeline over this split shares."""
        with tf.init_scope(), tf.device("CPU:0"):
            return tf.constant(self.images), tf.constant(self.labels, tf.int32)


@dataclass(frozen=True)
class ImageSet:
    train: Split
    test: Split
    label_names: tuple[str, ...]

    def batches(
        self,
        is_training: bool,
        batch_size: int,
        preprocess: Preprocess,
        *,
        num_epochs: int | None = 1,
        context: InputContext | None = None,
        parallel_batches: int | None = None,
        alternate: bool = False,
        expand: Expand | None = None,
    ) -> tf.data.Dataset:
        """Returns batches of (features, int32 labels). A whole batch is preprocessed at once.

        With `expand`, `preprocess` leaves the images in uint8 and `expand` turns them into
        features. Training then sends the uint8 images to the devices, and expands them there.

        With `alternate`, an image's second seed rises by one in each epoch. So it is mirrored in
        every other epoch, which trains better than random flips (Jordan, arXiv:2404.00498).
        """
        context = context or default_context()
        split = self.train if is_training else self.test
        images, labels = split.tensors

        def load(numbers: tf.Tensor, seeds: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            rows = numbers % len(split.labels)
            features = preprocess(tf.gather(images, rows), seeds if is_training else None)
            return features, tf.gather(labels, rows)

        def alternating(
            step: tf.Tensor, batch: tuple[tf.Tensor, tf.Tensor]
        ) -> tuple[tf.Tensor, ...]:
            numbers, seeds = batch
            turns = tf.cast(numbers + step // (len(split) // batch_size), tf.int32)
            return numbers, tf.stack([seeds[:, 0], turns], axis=1)

        batches = index_batches(
            len(split), batch_size, is_training=is_training, num_epochs=num_epochs, context=context
        )
        if alternate and is_training:
            batches = batches.enumerate(context.start_step).map(alternating)
        batches = batches.map(load, num_parallel_calls=parallel_batches)
        return sent_compactly(batches, expand) if expand else batches

    def identities(self, origin: str) -> dict[str, Any]:
        """Returns the `train_data` and `eval_data` of an Experiment, for a set at `origin`."""
        return {"train_data": self.train.identify(origin), "eval_data": self.test.identify(origin)}

    def test_picture(self, index: int) -> tuple[str, np.ndarray]:
        """Returns a name for an image of the test set, and its pixels."""
        return f"image {index + 1}", self.test.images[index]

    def holding_out(self, count: int) -> "ImageSet":
        """Returns a set whose test split is the last `count` training images."""
        images, labels = self.train.images, self.train.labels
        if not 0 < count < len(labels):
            raise InputError(f"cannot hold out {count} of {len(labels)} training images")
        kept, held = (Split(images[s], labels[s]) for s in (slice(-count), slice(-count, None)))
        return ImageSet(kept, held, self.label_names)


def unchanged(images: tf.Tensor, seeds: tf.Tensor | None) -> tf.Tensor:
    """The `preprocess` of a recipe without augmentation, whose `expand` does all the work."""
    return images


def synthetic(shape: tuple[int, int, int], num_classes: int, train_size: int) -> ImageSet:
    """Returns random images with random labels, the same each time."""
    random = np.random.default_rng(0)
    images = random.integers(256, size=(_SYNTHETIC_POOL, *shape), dtype=np.uint8)
    labels = random.integers(num_classes, size=_SYNTHETIC_POOL)
    test = Split(images[:_SYNTHETIC_TEST], labels[:_SYNTHETIC_TEST])
    return ImageSet(Split(images, labels, train_size), test, numbered_classes(num_classes))


def numbered_classes(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def require_labels(labels: np.ndarray, num_classes: int, source: str) -> None:
    if not len(labels):
        raise InputError(f"{source}: holds no examples")
    if (wrong := np.flatnonzero((labels < 0) | (labels >= num_classes))).size:
        raise InputError(
            f"{source}: example {wrong[0] + 1} has label {labels[wrong[0]]}, "
            f"but labels go from 0 to {num_classes - 1}"
        )
