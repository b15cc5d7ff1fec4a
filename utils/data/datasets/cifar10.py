"""Reads CIFAR-10 (Krizhevsky, Nair and Hinton) from its batch files, an archive or TFDS."""

import gzip
import logging
import os
import tarfile
import zlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from official.utils import files
from official.utils.data.datasets import array_pickle, tfds
from official.utils.data.images.in_memory import ImageSet, Split, require_labels
from official.utils.errors import InputError, first_line

_log = logging.getLogger(__name__)

SHAPE = (32, 32, 3)
RECORD_BYTES = 1 + 32 * 32 * 3
NUM_IMAGES = {"train": 50_000, "validation": 10_000}
LABEL_NAMES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
TRAIN_FILES = tuple(f"data_batch_{number}" for number in range(1, 6))
TEST_FILE = "test_batch"
MAX_ARCHIVE_BYTES = 2**30

_SUBFOLDERS = (
    "",
    "cifar-10-batches-bin",
    "cifar-10-batches-py",
    "cifar-10-batches-py-target/cifar-10-batches-py",  # Keras 3's cache
    "cifar-10-binary/cifar-10-batches-bin",  # unpacked by a file manager
    "cifar-10-python/cifar-10-batches-py",
)
_ARCHIVES = ("cifar-10-binary.tar.gz", "cifar-10-python.tar.gz")
_FORMS = (
    "--data_dir takes cifar-10-batches-bin or cifar-10-batches-py, their parent, "
    "the downloaded .tar.gz, or a TFDS folder"
)


def load(data_dir: files.PathLike | None) -> ImageSet:
    """Reads CIFAR-10 into memory. Without a `data_dir`, TensorFlow Datasets downloads it."""
    path = None if data_dir is None else os.fspath(data_dir)
    if path is not None:
        if not files.exists(path):
            raise InputError(f"data_dir {path} does not exist")
        if not files.is_dir(path):
            return _read_archive(path)
        if found := find_batches(path):
            return _read_batches(*found, files.read_bytes)
        for archive in (files.join(path, name) for name in _ARCHIVES):
            if files.exists(archive):
                return _read_archive(archive)
    return tfds.load_images("cifar10", path, SHAPE, len(LABEL_NAMES), _FORMS)


def find_batches(data_dir: str) -> tuple[str, str] | None:
    """Returns the batch files' folder and their suffix: ".bin", or "" for the Python version."""
    for subfolder in _SUBFOLDERS:
        folder = files.join(data_dir, subfolder) if subfolder else data_dir
        names = set(files.list_dir(folder))
        for suffix in (".bin", ""):
            if names & {name + suffix for name in (*TRAIN_FILES, TEST_FILE)}:
                return folder, suffix
    return None


def to_records(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Encodes a batch as the records of CIFAR-10's binary version."""
    planes = tf.reshape(tf.transpose(images, [0, 3, 1, 2]), [-1, RECORD_BYTES - 1])
    codes = tf.concat([labels[:, None], tf.cast(planes, tf.int32)], axis=1)
    return tf.strings.reduce_join(tf.gather([bytes([n]) for n in range(256)], codes), axis=1)


def _read_archive(path: str) -> ImageSet:
    """Reads the batch files from a .tar.gz, without extracting anything to disk."""
    members: dict[str, bytes] = {}
    total = 0
    try:
        with tf.io.gfile.GFile(path, "rb") as file, tarfile.open(fileobj=file) as archive:
            for member in archive:
                total += member.size + tarfile.BLOCKSIZE
                if total > MAX_ARCHIVE_BYTES:
                    raise InputError(f"{path}: unpacks to over {MAX_ARCHIVE_BYTES:,} bytes")
                if member.isfile() and (content := archive.extractfile(member)):
                    members[os.path.basename(member.name)] = content.read()
            archive.fileobj.read(2**20)  # gzip compares its checksum only at the very end
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error, tf.errors.OpError) as error:
        raise InputError(f"{path}: not a whole .tar.gz ({first_line(error)}). {_FORMS}") from None

    def read(source: str) -> bytes:
        if (name := os.path.basename(source)) not in members:
            raise InputError(f"{path}: the archive has no {name}")
        return members[name]

    return _read_batches(path, "" if TEST_FILE in members else ".bin", read)


def _read_batches(origin: str, suffix: str, read: Callable[[str], bytes]) -> ImageSet:
    parse = _parse_binary if suffix else _parse_pickle

    def split(names: tuple[str, ...]) -> Split:
        parts = []
        for name in names:
            source = files.join(origin, name + suffix)
            planes, labels = parse(read(source), source)
            require_labels(labels, len(LABEL_NAMES), source)
            by_colour = planes.reshape(-1, 3, 32, 32).swapaxes(0, 1)
            parts.append((np.stack(list(by_colour), axis=-1), labels))  # faster than a transpose
        counts = [len(labels) for _, labels in parts]
        if min(counts) < max(counts) == NUM_IMAGES["train"] // len(TRAIN_FILES):
            short = files.join(origin, names[int(np.argmin(counts))] + suffix)
            raise InputError(f"{short}: truncated: {min(counts)} images, not {max(counts)}")
        images, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
        return Split(images, labels)

    data = ImageSet(split(TRAIN_FILES), split((TEST_FILE,)), LABEL_NAMES)
    if (len(data.train), len(data.test)) != tuple(NUM_IMAGES.values()):
        _log.log(
            logging.WARNING if len(data.train) == NUM_IMAGES["train"] else logging.INFO,
            "%s is not the whole of CIFAR-10: %d training and %d test images, not 50000 and 10000",
            *(origin, len(data.train), len(data.test)),
        )
    return data


def _parse_binary(content: bytes, source: str) -> tuple[np.ndarray, np.ndarray]:
    """A record is a label, and then the red, green and blue planes."""
    if len(content) % RECORD_BYTES:
        raise InputError(
            f"{source}: truncated, or not CIFAR-10's binary format: {len(content):,} bytes "
            f"is not a whole number of {RECORD_BYTES}-byte records"
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, RECORD_BYTES)
    return records[:, 1:], records[:, 0]


def _parse_pickle(content: bytes, source: str) -> tuple[np.ndarray, np.ndarray]:
    batch = array_pickle.load_dict(content, source)
    try:
        planes, labels = batch["data"], np.array(batch["labels"], np.int64)
        if planes.dtype == np.uint8 and planes.shape == (*labels.shape, RECORD_BYTES - 1):
            return planes, labels
    except (KeyError, AttributeError, TypeError, ValueError, OverflowError):
        pass
    raise InputError(
        f"{source}: not a CIFAR-10 batch, which has `labels` and matching uint8 `data`"
    )
