"""The images that a GAN learns from: MNIST, CIFAR-10, a folder, or TFRecord files."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from official.gan.settings import GanSettings
from official.utils import DataIdentity, InputError, files
from official.utils.data import cache
from official.utils.data.datasets import cifar10, folders, mnist
from official.utils.data.images import decoding, in_memory, transforms
from official.utils.data.images.encoded import Encoded, EncodedSplit
from official.utils.data.input_fn import without_autotuner
from official.utils.errors import NoSuchData

_log = logging.getLogger(__name__)

MAX_BYTES = 2**32
"""The most memory that the images may take, once they are decoded and resized."""
Shape = tuple[int, int, int]


@dataclass(frozen=True)
class RealImages:
    """Arrays of uint8, each [count, height, width, channels]."""

    name: str
    train: np.ndarray
    test: np.ndarray
    """At most `eval_samples` test images, or training images if there are no others."""

    def identities(self, settings: GanSettings) -> dict[str, Any]:
        """The fingerprints of both sets, as fields of an Experiment."""
        origin = settings.data_origin(", ".join(settings.train_data_file) or settings.data_dir)
        test_origin = ", ".join(settings.test_data_file) or origin
        return {
            "train_data": DataIdentity.of(origin, len(self.train), self.train),
            "eval_data": DataIdentity.of(test_origin, len(self.test), self.test),
        }


def load(settings: GanSettings) -> RealImages:
    shape, test_files = settings.architecture.image_shape, settings.test_data_file
    name = {"mnist": "MNIST", "cifar": "CIFAR-10", "folder": "images"}[settings.dataset]
    if settings.use_synthetic_data:
        train = test = in_memory.synthetic(shape, 1, 1).train.images
        train = np.resize(train, (max(len(train), settings.batch_size), *shape))
    elif paths := settings.train_data_file or (settings.eval_only and test_files):
        train = test = read_records(paths, shape)
    elif settings.dataset == "folder":
        train = test = _read_folder(
            settings, InputError("--dataset folder needs images in --data_dir")
        )
    else:
        try:
            data = (mnist if settings.dataset == "mnist" else cifar10).load(settings.data_dir)
            train, test = data.train.images, data.test.images
        except NoSuchData as error:
            name, train = "images", _read_folder(settings, error)
            test = train
            _log.warning(
                "%s has none of the files of %s, so its %d pictures are the data, as %s. For "
                "colour at any size, give --dataset folder",
                *(settings.data_dir, settings.dataset, len(train), shape),
            )
    test = read_records(test_files, shape) if test_files else test
    # The images are taken at even spaces, since a set may be sorted by class or by writer.
    chosen = np.linspace(0, len(test) - 1, min(settings.eval_samples, len(test)), dtype=int)
    return RealImages(name, train, test[chosen])


def read_records(patterns: Sequence[str], shape: Shape) -> np.ndarray:
    """Reads tensorflow/tpu's records: grey pixels as `image_raw`, or colour planes as `image`."""
    key, size = "image_raw" if shape[2] == 1 else "image", math.prod(shape)
    pixels = bytearray()
    for path in files.expand(patterns):
        for number, example in enumerate(_examples(path), 1):
            values = example.features.feature[key].bytes_list.value
            if [len(each) for each in values] != [size]:
                raise InputError(
                    f"{path}, record {number}: needs {size} bytes as {key!r}, for images of shape "
                    f"{shape}; does --dataset fit the file?"
                )
            pixels += values[0]
            _require_room(len(pixels), path)
    if not pixels:
        raise InputError(f"{patterns[0]}: holds no records")
    planes = np.frombuffer(pixels, np.uint8).reshape(-1, shape[2], *shape[:2])
    return np.ascontiguousarray(planes.transpose(0, 2, 3, 1))


def _examples(path: str) -> Iterator[tf.train.Example]:
    count = 0
    try:
        for batch in without_autotuner(tf.data.TFRecordDataset(path).batch(1024)):
            for record in batch.numpy():
                yield tf.train.Example.FromString(record)
                count += 1
    except (tf.errors.DataLossError, DecodeError):
        raise InputError(
            f"{path}: truncated, compressed, or no TFRecord file of examples, from record "
            f"{count + 1} on or soon after"
        ) from None


def _read_folder(settings: GanSettings, if_none: InputError) -> np.ndarray:
    split = folders.read_unlabelled(settings.data_dir) if settings.data_dir else None
    if split is None:
        raise if_none
    shape = settings.architecture.image_shape
    _require_room(len(split) * math.prod(shape), split.origin)
    split = split.checked(skip_unreadable=settings.skip_unreadable_images)
    split.warn_of_bit_depth()
    _log.info("%s: %d images, each cropped and resized to %s", split.origin, len(split), shape)
    key = cache.fingerprint(split.fingerprint, shape, split.numbers.tolist())
    return cache.array(f"viewed-squares-{key}", lambda: _squares(split, shape))


def _squares(split: EncodedSplit, shape: Shape) -> np.ndarray:
    """The largest central square of each image, at one size."""

    def square(example: Encoded, seed: None) -> tf.Tensor:
        image = decoding.as_viewed(example.content)
        image = tf.image.rgb_to_grayscale(image) if shape[2] == 1 else image
        side = tf.reduce_min(tf.shape(image)[:2])
        return transforms.resize(tf.image.resize_with_crop_or_pad(image, side, side), shape[:2])

    batches = without_autotuner(split.batches(False, 256, square))
    return np.concatenate([batch for batch, _ in batches])


def _require_room(size: int, source: str) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{source}: the images need over {MAX_BYTES:,} bytes of memory")
