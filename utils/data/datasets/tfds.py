"""Reads TensorFlow Datasets. TFDS is imported on first use; only `download` needs a network."""

import contextlib
import fnmatch
import functools
import importlib
import io
import logging
import os
import re
import sys
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from official.utils import files
from official.utils.data.images.in_memory import ImageSet, Split, require_labels
from official.utils.errors import InputError, NoSuchData

_log = logging.getLogger(__name__)

_INFO_FILE = "dataset_info.json"
_STAND_INS = {"mnist": ("fashion_mnist", "kmnist", "emnist", "mnist_corrupted")}
"""Drop-in replacements for a dataset. One is read in its place if data_dir holds it."""
_CONNECT_SECONDS, _READ_SECONDS = 4, 60
_NOT_IMAGES = "not a TFDS set of labelled images"
_TFDS_ERRORS = Exception  # JSON, protobuf, requests and TFDS each have errors of their own


def find(data_dir: str, name: str) -> str | None:
    """Returns the folder of the newest prepared version of `dataset[/config][:version]`, or None.

    `data_dir` may be TFDS's folder, the dataset's or a version's. Another dataset's is an error.
    """
    parts, others = re.split("[/:]", name), []
    wanted = "/".join(parts)
    subfolders = [files.join(data_dir, "/".join(parts[n:])) for n in range(len(parts))]
    for folder in (*subfolders, data_dir):
        versions = [each for each in files.list_dir(folder) if each.replace(".", "").isdecimal()]
        versions.sort(key=lambda version: [int(part or 0) for part in version.split(".")])
        for path in (*(files.join(folder, each) for each in reversed(versions)), folder):
            if not files.exists(files.join(path, _INFO_FILE)):
                continue
            dataset, config, version = _name_config_and_version(path)
            full = "/".join(filter(None, (dataset, config, version)))
            forms = (dataset, config, f"{dataset}/{config}", f"{dataset}/{version}", full)
            if fnmatch.filter(forms, wanted):
                return path
            if dataset in _STAND_INS.get(name, ()):
                _log.warning("%s holds %s, which is read in place of %s", path, dataset, name)
                return path
            others.append(f"{path}: holds {full or 'an unnamed dataset'}, not {wanted}")
    if others:
        raise InputError(others[0])
    return None


def _name_config_and_version(path: str) -> list[str]:
    info = files.read_json(files.join(path, _INFO_FILE))
    if not isinstance(info, dict):
        raise InputError(f"{path}: its {_INFO_FILE} does not describe a TFDS dataset")
    return [str(info.get(key, "")) for key in ("name", "configName", "version")]


def locate(name: str, data_dir: str | None) -> str:
    """Returns the folder of `name[/config][:version]`. It downloads only without a `data_dir`."""
    if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d.*]+)?", name):  # namespaces fetch and run code
        raise InputError(f"dataset tfds:{name} is not a plain TFDS name")
    if data_dir is None:
        return download(name, "Prepare it with TFDS, and give its folder as --data_dir")
    if found := find(data_dir, name):
        return found
    builder = _builder(name, data_dir)  # it knows the default config
    if not builder.is_prepared():
        raise InputError(f"{name} is not prepared in {data_dir}; omit --data_dir to download it")
    return os.fspath(builder.data_dir)


def record_files(path: str) -> tuple[dict[str, list[str]], str, str, tuple[str, ...]]:
    """Returns each split's shards, the feature keys of image and label, and the class names."""
    tfds = _tfds()
    with files.as_input_error(f"{path}: {_NOT_IMAGES}", _TFDS_ERRORS):
        info = tfds.builder_from_directory(path).info
        image, label = info.supervised_keys or ("image", "label")
        is_image = isinstance(info.features[image], tfds.features.Image)
        classes = tuple(info.features[label].names)
    if not is_image or info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise InputError(f"{path}: {_NOT_IMAGES} in the TFRecord format")
    shards = {
        name: [files.join(path, each) for each in split.filenames]
        for name, split in info.splits.items()
    }
    if missing := [each for own in shards.values() for each in own if not files.exists(each)]:
        raise InputError(f"{missing[0]}: no such shard")
    if len(set(classes)) < len(classes):
        classes = tuple(f"{name} ({number})" for number, name in enumerate(classes))
    return shards, image, label, classes


def download(name: str, alternatives: str) -> str:
    """Prepares a dataset in TFDS's own folder, unless it is there, and returns its path."""
    tfds = _tfds()
    builder = _builder(name, None)
    if builder.is_prepared():
        return os.fspath(builder.data_dir)
    _log.info("Downloading %s through TensorFlow Datasets to %s", name, builder.data_dir)
    # TFDS has no option for either: it would retry for minutes, and wait for ever on each try.
    downloader = importlib.import_module("tensorflow_datasets.core.download.downloader")
    timed = functools.partial(downloader._open_url, timeout=(_CONNECT_SECONDS, _READ_SECONDS))
    failure = f"{name} could not be downloaded. {alternatives}. The cause"
    with (
        files.as_input_error(failure, _TFDS_ERRORS),
        mock.patch.multiple(downloader, MAX_RETRIES=1, _open_url=timed),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        if not sys.stderr.isatty():
            tfds.disable_progress_bar()
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    return os.fspath(builder.data_dir)


def load_images(
    name: str, data_dir: str | None, shape: tuple[int, int, int], num_classes: int, hint: str
) -> ImageSet:
    """Reads a dataset's train and test splits into memory. Without `data_dir`, it downloads them.

    `hint` is for errors, and says in which other forms the user can give this dataset.
    """
    if data_dir is None:
        path = download(name, f"{hint}; --use_synthetic_data needs none")
    elif not (path := find(data_dir, name) or ""):
        raise NoSuchData(f"there is no {name} data in {data_dir}. {hint}")
    with files.as_input_error(f"{path}: {_NOT_IMAGES}", _TFDS_ERRORS):
        builder = _tfds().builder_from_directory(path)
        found = tuple(builder.info.features["image"].shape)
        classes = tuple(builder.info.features["label"].names)
    if found != shape or len(classes) != num_classes:
        raise InputError(
            f"{path}: holds {builder.name}, with {len(classes)} classes of {found} images; "
            f"expected {num_classes} classes of {shape}"
        )

    def read(split: str) -> Split:
        batches = _read_split(path, split, batch_size=1000)
        images, labels = (np.concatenate([b[key] for b in batches]) for key in ("image", "label"))
        require_labels(labels, num_classes, f"{path}, split {split}")
        return Split(images, labels)

    return ImageSet(read("train"), read("test"), classes)


def read_rows(path: str, name: str, split: str) -> list[dict[str, Any]]:
    """Returns a split's examples as Python values. A label is a class's name, or None if absent."""

    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list):
            return [plain(each) for each in value]
        return value.decode() if isinstance(value, bytes) else value

    with files.as_input_error(f"{path}: not a TFDS set with labels", _TFDS_ERRORS):
        info = _tfds().builder_from_directory(path).info
        labels = info.features["label"].names
    if not info.full_name.startswith(f"{name}/"):
        raise InputError(f"{path}: holds {info.full_name}, not {name}")
    rows = (tf.nest.map_structure(plain, each) for each in _read_split(path, split))
    return [row | {"label": labels[row["label"]] if row["label"] >= 0 else None} for row in rows]


def _read_split(path: str, split: str, batch_size: int | None = None) -> list[dict[str, Any]]:
    tfds = _tfds()
    with files.as_input_error(f"{path}: split {split} is unreadable", _TFDS_ERRORS):
        dataset = tfds.builder_from_directory(path).as_dataset(
            split, read_config=tfds.ReadConfig(try_autocache=False), batch_size=batch_size
        )
        return list(dataset.as_numpy_iterator())


def _builder(name: str, data_dir: str | None) -> Any:
    with files.as_input_error(f"TFDS cannot load {name}", ValueError, AssertionError):
        return _tfds().builder(name, data_dir=data_dir, try_gcs=False)


def _tfds() -> Any:
    import tensorflow_datasets as tfds

    # Looking a name up among the community datasets would call Cloud Storage and GitHub.
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    return tfds
