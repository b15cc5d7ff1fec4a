"""Reads MNIST (LeCun, Cortes and Burges) from IDX files, plain or gzipped, or from TFDS."""

import gzip
import io
import math
import os
import struct
import zlib

import numpy as np

from official.utils import files
from official.utils.data.datasets import tfds
from official.utils.data.images.in_memory import ImageSet, Split, numbered_classes, require_labels
from official.utils.errors import InputError

SHAPE = (28, 28, 1)
NUM_CLASSES = 10
NUM_TRAIN_IMAGES = 60_000
MAX_FILE_BYTES = 2**30

_SUBFOLDERS = ("", "mnist", "raw", "MNIST/raw")  # the last two are torchvision's
_FORMS = "--data_dir takes a folder with the four IDX files, plain or gzipped, or a TFDS folder"


def load(data_dir: files.PathLike | None) -> ImageSet:
    """Reads MNIST into memory. Without a `data_dir`, TensorFlow Datasets downloads it."""
    path = None if data_dir is None else os.fspath(data_dir)
    if path is not None:
        if not files.is_dir(path):
            raise InputError(f"data_dir {path} is not a folder. {_FORMS}")
        for folder in (files.join(path, name) for name in _SUBFOLDERS):
            if any("-ubyte" in name for name in files.list_dir(folder)):
                train, test = _read_split(folder, "train"), _read_split(folder, "t10k")
                return ImageSet(train, test, numbered_classes(NUM_CLASSES))
    return tfds.load_images("mnist", path, SHAPE, NUM_CLASSES, _FORMS)


def _read_split(folder: str, prefix: str) -> Split:
    images_path = _find(folder, f"{prefix}-images", 3)
    labels_path = _find(folder, f"{prefix}-labels", 1)
    images, labels = _read_idx(images_path, 3), _read_idx(labels_path, 1)
    if images.shape[1:] != SHAPE[:2]:
        raise InputError(f"{images_path}: its images are {images.shape[1:]}, not {SHAPE[:2]}")
    if len(images) != len(labels):
        raise InputError(
            f"{labels_path}: {len(labels)} labels for the {len(images)} images of {images_path}"
        )
    require_labels(labels, NUM_CLASSES, labels_path)
    return Split(images[..., None], labels)


def _find(folder: str, stem: str, rank: int) -> str:
    """Some unpackers name the file after the gzip header, which has a dot before `idx`."""
    names = [f"{stem}{dash}idx{rank}-ubyte{gz}" for gz in ("", ".gz") for dash in "-."]
    for path in (files.join(folder, name) for name in names):
        if files.exists(path) and not files.is_dir(path):
            return path
    raise InputError(f"{files.join(folder, names[0])}: no such file, plain or .gz")


def _read_idx(path: str, rank: int) -> np.ndarray:
    content = files.read_bytes(path, limit=MAX_FILE_BYTES)
    if content.startswith(b"\x1f\x8b"):  # not by name: browsers unpack a .gz and keep its name
        with files.as_input_error(f"{path}: truncated or damaged", EOFError, OSError, zlib.error):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path}: unpacks to over {MAX_FILE_BYTES:,} bytes")
    header = 4 + 4 * rank
    if len(content) < header or content[:4] != bytes([0, 0, 8, rank]):
        raise InputError(f"{path}: not an IDX file of {'images' if rank == 3 else 'labels'}")
    shape = struct.unpack_from(f">{rank}I", content, 4)
    if len(content) - header != math.prod(shape):
        raise InputError(
            f"{path}: truncated or padded: its header promises {math.prod(shape):,} bytes "
            f"of data, and it has {len(content) - header:,}"
        )
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)
