"""TensorFlow Datasets. It is imported on use, and reaches the network only in `download`."""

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
from official.utils.data.images import ImageSet, Split, require_labels
from official.utils.errors import InputError, first_line

_log = logging.getLogger(__name__)

_INFO_FILE = "dataset_info.json"
_STAND_INS = {"mnist": ("fashion_mnist", "kmnist", "emnist", "mnist_corrupted")}
"""Datasets that were made to take another's place, and may if their own folder is given."""
_CONNECT_SECONDS, _READ_SECONDS = 4, 60


def find(data_dir: str, name: str) -> str | None:
    """The newest prepared version of `name`, given TFDS's folder, the dataset's or a version's.

    `name` is `dataset[/config][:version]`. It is an error if the folder holds only something else.
    """
    parts, others = re.split("[/:]", name), []
    wanted = "/".join(parts)
    for folder in (
        *(files.join(data_dir, "/".join(parts[n:])) for n in range(len(parts))),
        data_dir,
    ):
        versions = [each for each in files.list_dir(folder) if each.replace(".", "").isdecimal()]
        versions.sort(key=lambda version: [int(part or 0) for part in version.split(".")])
        for path in (*(files.join(folder, each) for each in reversed(versions)), folder):
            if not files.exists(files.join(path, _INFO_FILE)):
                continue
            dataset, config, version = _identity(path)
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


def _identity(path: str) -> list[str]:
    """The name, the config and the version that a prepared dataset records. Any may be empty."""
    info = files.read_json(files.join(path, _INFO_FILE))
    if not isinstance(info, dict):
        raise InputError(f"{path}: its {_INFO_FILE} does not describe a TFDS dataset")
    return [str(info.get(key, "")) for key in ("name", "configName", "version")]


def locate(name: str, data_dir: str | None) -> str:
    """The prepared dataset `name[/config][:version]`. Only with no `data_dir` is it downloaded."""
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
    """Each split's shards, the keys of the image and the label, and the classes."""
    tfds = _tfds()
    try:
        info = tfds.builder_from_directory(path).info
        image, label = info.supervised_keys or ("image", "label")
        is_image = isinstance(info.features[image], tfds.features.Image)
        classes = tuple(info.features[label].names)
    except Exception as error:  # JSON, protobuf and TFDS each have errors of their own
        raise InputError(
            f"{path}: not a TFDS set of labelled images: {first_line(error)}"
        ) from None
    if not is_image or info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise InputError(f"{path}: not a TFDS set of labelled images in the TFRecord format")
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
    try:
        with (
            mock.patch.multiple(downloader, MAX_RETRIES=1, _open_url=timed),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            if not sys.stderr.isatty():
                tfds.disable_progress_bar()
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
    except Exception as error:  # requests, checksums and archives each have errors of their own
        raise InputError(
            f"{name} could not be downloaded. {alternatives}. The cause: {first_line(error)}"
        ) from None
    return os.fspath(builder.data_dir)


def read_images(path: str, shape: tuple[int, int, int], num_classes: int) -> ImageSet:
    """The train and test splits of the dataset that is prepared in `path`, whole."""
    tfds = _tfds()
    try:
        builder = tfds.builder_from_directory(path)
        found = (tuple(builder.info.features["image"].shape), builder.info.features["label"].names)
    except Exception as error:  # JSON, protobuf and TFDS each have errors of their own
        raise InputError(
            f"{path}: not a TFDS set of labelled images: {first_line(error)}"
        ) from None
    if found[0] != shape or len(found[1]) != num_classes:
        raise InputError(
            f"{path}: holds {builder.name}, with {len(found[1])} classes of {found[0]} images; "
            f"expected {num_classes} classes of {shape}"
        )

    def read(split: str) -> Split:
        try:
            dataset = builder.as_dataset(
                split, read_config=tfds.ReadConfig(try_autocache=False), batch_size=1000
            )
            batches = [(each["image"].numpy(), each["label"].numpy()) for each in dataset]
        except (tf.errors.OpError, ValueError) as error:
            raise InputError(f"{path}: split {split} is unreadable: {first_line(error)}") from None
        images, labels = (np.concatenate(column) for column in zip(*batches, strict=True))
        require_labels(labels, num_classes, f"{path}, split {split}")
        return Split(images, labels)

    return ImageSet(read("train"), read("test"), tuple(found[1]))


def read_rows(path: str, name: str, split: str) -> list[dict[str, Any]]:
    """A split of the dataset `name`, with text as text and labels by name. No label is None."""
    tfds = _tfds()

    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list):
            return [plain(each) for each in value]
        return value.decode() if isinstance(value, bytes) else value

    try:
        builder = tfds.builder_from_directory(path)
        dataset = builder.as_dataset(split, read_config=tfds.ReadConfig(try_autocache=False))
        rows = [tf.nest.map_structure(plain, each) for each in dataset.as_numpy_iterator()]
        labels = builder.info.features["label"].names
    except Exception as error:  # JSON, protobuf and TFDS each have errors of their own
        raise InputError(f"{path}: split {split} is unreadable: {first_line(error)}") from None
    if not builder.info.full_name.startswith(f"{name}/"):
        raise InputError(f"{path}: holds {builder.info.full_name}, not {name}")
    return [row | {"label": labels[row["label"]] if row["label"] >= 0 else None} for row in rows]


def _builder(name: str, data_dir: str | None) -> Any:
    try:
        return _tfds().builder(name, data_dir=data_dir, try_gcs=False)
    except (ValueError, AssertionError) as error:
        raise InputError(f"TFDS cannot give {name}: {first_line(error)}") from None


def _tfds() -> Any:
    import tensorflow_datasets as tfds

    # Looking a name up among the community datasets would call Cloud Storage and GitHub.
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    return tfds
