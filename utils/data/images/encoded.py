"""Labelled images that stay on disk, encoded, and are read one at a time by number."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from official.utils.data import cache, holdout, identity
from official.utils.data.images import decoding, image_ops, pictures
from official.utils.data.input_fn import InputContext, without_autotuner
from official.utils.data.order import index_batches
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

_FORMAT = 2  # of the cached checks
_UNREADABLE = np.iinfo(np.int64).min
_THREADS = 2 * (os.cpu_count() or 1)  # more than the cores, since some wait for the disk


class Encoded(NamedTuple):
    content: tf.Tensor
    label: tf.Tensor
    """int64."""
    boxes: tf.Tensor
    """[count, 4]: ymin, xmin, ymax, xmax, as fractions."""


def no_boxes() -> tf.Tensor:
    return tf.zeros([0, 4])


@dataclass(frozen=True)
class EncodedSplit:
    origin: str
    """Where the split is, for messages."""
    numbers: np.ndarray
    """Which of the source's images the split holds."""
    read: Callable[[tf.Tensor], Encoded]
    """Reads one image, by number. It runs inside the input pipeline."""
    describe: Callable[[int], str]
    """Says where an image is, for messages."""
    class_ids: tuple[str, ...]
    """The id of the class that each label stands for."""
    fingerprint: str | None
    """A cache key that changes with the files. It is None for a source that needs no checking."""
    background_is_empty: bool = False
    """Whether label 0 is a placeholder that no image has."""
    blocks: np.ndarray | None = None
    """For remote shards, the block that each of the source's images is fetched with."""
    digest: str | None = None
    """A hash of the images and their labels, in any order. `checked` computes it."""
    labels: np.ndarray | None = None
    """The label of each image of the split. `checked` finds them."""
    hashes: np.ndarray | None = None
    """A hash of each image's file. `checked` computes them."""
    bits_used: np.ndarray | None = None
    """Each image's `Picture.bits_used`. `checked` finds them."""
    aspect_ratios: np.ndarray | None = None
    """Each image's long side over its short one. `checked` finds them."""
    looks: np.ndarray | None = None
    """A hash of each image's pixels, as a viewer shows them. `checked` computes them."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """For a table, the columns that were read, by their role."""
    label_sets: Sequence[np.ndarray] | None = None
    """Where an image may have several classes, the numbers of those that each label stands for."""

    def __len__(self) -> int:
        return len(self.numbers)

    def identify(self) -> identity.DataIdentity:
        """Returns the fingerprint that a run records of this split. Call `checked` first."""
        return identity.DataIdentity.of(self.origin, len(self), self.digest or len(self))

    def checked(self, *, skip_unreadable: bool) -> Self:
        """Decodes every image once, so that none can fail in the middle of a run.

        The outcome is cached until the files change.
        """
        if self.fingerprint is None:
            return self
        rules = pictures.readable_formats(), pictures.LIMITS
        key = cache.fingerprint(_FORMAT, self.fingerprint, rules)
        found = cache.array(f"measured-{key}", self._check_all)
        labels, hashes, looks, bits_used, percents = found
        # Images that failed are tried again, since the cause may have been a disk or a permission.
        if (failed := labels == _UNREADABLE).any():
            found[:, failed] = self._examine(self.numbers[failed])
        unreadable = self.numbers[labels == _UNREADABLE]
        if len(unreadable):
            first = f"{self.describe(unreadable[0])}: {self._fault_of(unreadable[0])}"
            count = f"{len(unreadable)} of {len(self)}"
            if len(unreadable) == len(self):
                raise InputError(f"{first}. No image of {self.origin} is readable")
            if not skip_unreadable:
                raise InputError(
                    f"{first}. To leave out the unreadable images, which are {count}, give "
                    "--skip_unreadable_images"
                )
            _log.warning("skipping %s images, which are unreadable, such as %s", count, first)
        lowest = int(self.background_is_empty)
        wrong = (labels != _UNREADABLE) & ((labels < lowest) | (labels >= len(self.class_ids)))
        if wrong.any():
            raise InputError(
                f"{self.describe(self.numbers[wrong][0])}: has label {labels[wrong][0]}, "
                f"but labels go from {lowest} to {len(self.class_ids) - 1}"
            )
        readable = labels != _UNREADABLE
        if len(empty := np.setdiff1d(np.arange(lowest, len(self.class_ids)), labels)):
            _log.warning(
                "%s has no readable image of %d of the %d classes: %s",
                *(self.origin, len(empty), len(self.class_ids) - lowest),
                some_of([self.class_ids[label] for label in empty]),
            )
        measured = replace(self, bits_used=bits_used, aspect_ratios=percents / 100)
        return replace(measured, labels=labels, hashes=hashes, looks=looks).part(readable)

    def warn_of_bit_depth(self, bit_depth: int = pictures.FULL_DEPTH) -> None:
        """Warns if reading 16-bit files at this depth spoils some of the images."""
        if self.bits_used is None:
            return
        faults = [pictures.depth_fault(bits, bit_depth) for bits in self.bits_used.tolist()]
        if spoilt := [index for index, fault in enumerate(faults) if fault]:
            first, fault = self.describe(self.numbers[spoilt[0]]), faults[spoilt[0]]
            _log.warning(
                "%d of %d images, such as %s, have %s", len(spoilt), len(self), first, fault
            )

    def part(self, chosen: np.ndarray, origin: str | None = None) -> Self:
        """Returns the images of a checked split for which `chosen` is true."""
        assert self.labels is not None and self.hashes is not None and self.looks is not None
        labels, hashes = self.labels[chosen], self.hashes[chosen]
        meanings = self.class_ids if self.label_sets is None else self.label_sets
        of_classes = np.array([holdout.key_of(each) for each in meanings])
        return replace(
            self,
            origin=origin or self.origin,
            numbers=self.numbers[chosen],
            labels=labels,
            hashes=hashes,
            bits_used=None if self.bits_used is None else self.bits_used[chosen],
            aspect_ratios=None if self.aspect_ratios is None else self.aspect_ratios[chosen],
            looks=self.looks[chosen],
            digest=identity.digest(np.sort(hashes ^ of_classes[labels])),
        )

    def relabelled(self, class_ids: tuple[str, ...], new_labels: Iterable[int]) -> Self:
        """Replaces each label by `new_labels[label]`."""
        table = np.array(list(new_labels), np.int64)
        tensor = tf.constant(table)

        def read(number: tf.Tensor) -> Encoded:
            example = self.read(number)
            return example._replace(label=tf.gather(tensor, example.label))

        labels = None if self.labels is None else table[self.labels]
        return replace(
            self, read=read, class_ids=class_ids, background_is_empty=False, labels=labels
        )

    def with_label_sets(self, class_ids: tuple[str, ...], sets: Sequence[np.ndarray]) -> Self:
        """Reads each label as a row of 0 and 1, with ones at the places in `sets[label]`."""
        places = tf.constant(np.concatenate(sets), tf.int32)
        ends = tf.constant(np.cumsum([0, *map(len, sets)]))

        def read(number: tf.Tensor) -> Encoded:
            example = self.read(number)
            own = places[ends[example.label] : ends[example.label + 1], None]
            row = tf.scatter_nd(own, tf.ones_like(own[:, 0], tf.int64), [len(class_ids)])
            return example._replace(label=row)

        return replace(self, read=read, class_ids=class_ids, label_sets=sets)

    def class_counts(self) -> np.ndarray:
        """Returns the number of images in each class, or all ones if the split was not checked."""
        if self.labels is None:
            return np.ones(len(self.class_ids), int)
        sets = self.label_sets
        classes = np.concatenate([sets[label] for label in self.labels]) if sets else self.labels
        return np.bincount(classes, minlength=len(self.class_ids))

    def picture(self, index: int, bit_depth: int = pictures.FULL_DEPTH) -> tuple[str, np.ndarray]:
        """Returns where the image at `index` is, and its pixels as a viewer shows them."""
        number = int(self.numbers[index])
        content = self.read(tf.constant(number, tf.int64)).content
        return self.describe(number), decoding.as_viewed(content, None, bit_depth).numpy()

    def batches(
        self,
        is_training: bool,
        batch_size: int,
        preprocess: Callable[[Encoded, tf.Tensor | None], tf.Tensor],
        *,
        num_epochs: int | None = 1,
        context: InputContext | None = None,
        parallel_calls: int | None = None,
        across_epochs: bool = False,
        balanced: bool = False,
    ) -> tf.data.Dataset:
        """Returns batches of (features, int32 labels). `preprocess` gets a seed in training only.

        If `balanced`, training draws each example at random, with every class equally likely.
        """
        numbers = tf.constant(self.numbers, tf.int64)
        is_drawn = balanced and is_training and self.labels is not None
        ends = np.cumsum(1 / self.class_counts()[self.labels]) if is_drawn else np.ones(1)

        def load(index: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            if is_drawn:
                point = tf.random.stateless_uniform([1], seed[::-1], 0, ends[-1], tf.float64)
                index = tf.searchsorted(ends, point)[0]
            example = self.read(tf.gather(numbers, index))
            features = preprocess(example, seed if is_training else None)
            return features, tf.cast(example.label, tf.int32)

        order = index_batches(
            len(self),
            batch_size,
            is_training=is_training,
            num_epochs=num_epochs,
            context=context,
            across_epochs=across_epochs,
            blocks=None if self.blocks is None else self.blocks[self.numbers],
        )
        length = batch_size // (context.num_shards if context else 1)
        examples = order.unbatch().map(load, num_parallel_calls=parallel_calls or _THREADS)
        batches = examples.batch(length, drop_remainder=is_training)
        if not is_training:
            return batches
        return batches.apply(tf.data.experimental.assert_cardinality(order.cardinality()))

    def _check_all(self) -> np.ndarray:
        _log.info("Checking the %d images of %s, once", len(self), self.origin)
        return self._examine(self.numbers)

    def _examine(self, chosen: np.ndarray) -> np.ndarray:
        """Returns rows: labels or _UNREADABLE, hashes, looks, bits used, and aspect ratios in %."""
        numbers = tf.constant(chosen, tf.int64)

        def decode(index: tf.Tensor) -> tuple[tf.Tensor, ...]:
            example = self.read(tf.gather(numbers, index))
            hashed = tf.strings.to_hash_bucket_fast(example.content, 2**62)
            pixels, orientation, bits = decoding.as_stored(example.content)
            pixels = image_ops.upright(pixels, orientation)
            sides = tf.shape(pixels, tf.int64)[:2]
            look = tf.bitcast(tf.fingerprint(pixels[None])[0], tf.int64) + sides[0]
            # Dim 16-bit files may differ only in bits that a lower bit_depth would show.
            look = tf.where((bits > 0) & (bits < pictures.FULL_DEPTH), hashed, look)
            percent = 100 * tf.reduce_max(sides) // tf.reduce_min(sides)
            return index, example.label, hashed, look, bits, percent

        found = np.full((5, len(chosen)), _UNREADABLE)
        decoded = tf.data.Dataset.range(len(chosen)).map(decode, num_parallel_calls=_THREADS)
        for indices, *rows in without_autotuner(decoded.ignore_errors().batch(1024)):
            found[:, indices.numpy()] = [row.numpy() for row in rows]
        return found

    def _fault_of(self, number: int) -> str:
        try:
            return pictures.fault_of(self.read(tf.constant(number, tf.int64)).content.numpy())
        except tf.errors.NotFoundError:
            return "the file is missing, or is a broken link. Restore it"
        except tf.errors.PermissionDeniedError:
            return "permission to read it is denied. Make it readable"
        except (tf.errors.OpError, InputError):
            return "not a whole file or record. Fetch or write it again"


def some_of(names: Sequence[str]) -> str:
    """Lists the first ten names, quoted, for a message."""
    rest = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(map(repr, names[:10])) + rest


def synthetic(size: int, class_ids: tuple[str, ...]) -> EncodedSplit:
    """Returns a split that repeats one image of noise, with each label in turn."""
    noise = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    content = tf.io.encode_jpeg(noise, quality=50)
    return EncodedSplit(
        "the synthetic data",
        np.arange(size),
        lambda number: Encoded(content, number % len(class_ids), no_boxes()),
        str,
        class_ids,
        None,
    )
