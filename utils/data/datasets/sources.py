"""Finds a split of an image classification set: class folders, TFRecord shards, or TFDS."""

import contextlib
import itertools
import logging
import os
from dataclasses import replace
from functools import partial

import tensorflow as tf
from google.protobuf.message import DecodeError

from official.utils import files
from official.utils.data import split_names, tables
from official.utils.data.datasets import folders, image_lists, records, tfds
from official.utils.data.datasets.image_lists import Columns
from official.utils.data.images import labels
from official.utils.data.images.encoded import EncodedSplit
from official.utils.data.input_fn import without_autotuner
from official.utils.errors import InputError, NoSuchData

_log = logging.getLogger(__name__)

TFDS_PREFIX = "tfds:"
SHARD_CLASSES_FILE = "classes.tsv"
CLASS_KEY = "image/class/synset"
_RECORDS_COMPARED = 256
_FORMS = (
    "--data_dir takes a folder for each class, or train/ and val/ with those, or a table of paths "
    "and labels, or train-*-of-* and validation-*-of-* shards; or give --dataset tfds:NAME"
)
_TABLES_OF_ALL = ("labels", "metadata")


def open_split(
    data_dir: str | None,
    dataset: str | None,
    is_training: bool,
    columns: Columns | None = None,
    flat_labels: str | None = None,
) -> EncodedSplit:
    """Opens the training or the validation split. Data without splits is all for training.

    `flat_labels` is the file with the classes of a validation folder that has no class folders.

    Raises:
        NoSuchData: if there is no such split. The other split need not exist.
    """
    if dataset:
        return _from_tfds(dataset.removeprefix(TFDS_PREFIX), data_dir, is_training)
    if data_dir is None:
        raise InputError(f"there is no data: {_FORMS}, or --use_synthetic_data")
    if not (files.is_dir(data_dir) or (_is_table(data_dir) and files.exists(data_dir))):
        raise InputError(f"data_dir {data_dir} is not a folder or a table")
    split, columns = "train" if is_training else "validation", columns or Columns()
    folder = folders.find_split(data_dir, split)
    for place in filter(None, (data_dir, folder)):
        if shards := records.find_shards(place, split):
            found = records.read_split(shards, _classes_of_shards(data_dir, shards[0]))
            return replace(found, background_is_empty=True)
    if table := _find_table(data_dir, split, columns):
        return image_lists.read_table(table, columns)
    if folder and not folders.is_flat(folder):
        return folders.read_split(folder)
    if is_training and _holds_classes(data_dir):
        return folders.read_split(data_dir)
    if is_training and folder:
        return folders.read_split(folder)  # which raises, and names an image that has no class
    if folder and (flat_labels or os.path.basename(folder).lower().startswith("val")):
        return image_lists.read_flat(folder, flat_labels or _flat_labels(data_dir, folder))
    if not is_training and (test := _test_folder(data_dir, columns)):
        return test
    raise NoSuchData(f"{data_dir} has no {split} data: {_FORMS}")


def open_test(data_dir: str | None, dataset: str | None, columns: Columns) -> EncodedSplit | None:
    """Opens the test split, if there is one with labels."""
    if dataset or not data_dir:
        return None
    table = _find_table(data_dir, "test", columns)
    if table and image_lists.has_labels(table, columns):
        return image_lists.read_table(table, columns)
    return _test_folder(data_dir, columns)


def training_classes(data_dir: str) -> tuple[str, ...]:
    """Returns the classes of train/, if there is one. A validation folder may lack some of them."""
    folder = training_folder(data_dir)
    return tuple(folders.images_by_class(folder)) if folder else ()


def training_folder(data_dir: str) -> str | None:
    """Returns train/, if it holds a folder for each class."""
    folder = folders.find_split(data_dir, "train")
    has_classes = folder and not (folders.is_flat(folder) or _find_table(data_dir, "train"))
    return folder if has_classes else None


def has_splits(data_dir: str) -> bool:
    """Whether `data_dir` holds shards or a split's folder, rather than a table of all images."""
    shards = (records.find_shards(data_dir, split) for split in ("train", "validation"))
    found = training_folder(data_dir) or folders.evaluation_folder(data_dir) or any(shards)
    return bool(found) and not _find_table(data_dir, "train")


def _is_table(path: str) -> bool:
    return path.lower().endswith(tables.EXTENSIONS)


def _find_table(data_dir: str, split: str, columns: Columns | None = None) -> str | None:
    """Returns the split's table, which is in `data_dir` or in the split's folder.

    Class folders come before it, unless a setting in `columns` asks for a table.
    """
    if not files.is_dir(data_dir):
        return data_dir if split == "train" else None
    folder, is_asked_for = folders.find_split(data_dir, split), columns not in (None, Columns())
    if folder and len(folders.subfolders(folder)) > 1 and not is_asked_for:
        return None
    # A labels.txt or a labels.json is most often a list of the classes.
    ends = [
        end for end in tables.EXTENSIONS if not end.removesuffix(".gz").endswith(("txt", "json"))
    ]
    names = [name for name in files.list_dir(data_dir) if name not in image_lists.FLAT_LISTS]
    if table := split_names.find(data_dir, names, split, ends):
        return table
    for place in filter(None, (folder, data_dir if split == "train" else None)):
        for stem, name in itertools.product(_TABLES_OF_ALL, files.list_dir(place)):
            if name.lower() in (stem + end for end in ends):
                is_beside_classes = stem == "metadata" and _holds_classes(place)
                return None if is_beside_classes and not is_asked_for else files.join(place, name)
    return None


def _test_folder(data_dir: str, columns: Columns) -> EncodedSplit | None:
    """Opens test/, unless its images have no labels, as in test/ itself or in test/unknown/."""
    if not (folder := folders.find_split(data_dir, "test")):
        return None
    table = _find_table(data_dir, "test", columns)
    if (
        table
        and table.startswith(files.join(folder, ""))
        and image_lists.has_labels(table, columns)
    ):
        return image_lists.read_table(table, columns)
    classes, train = folders.subfolders(folder), folders.find_split(data_dir, "train")
    is_labelled = len(classes) > 1 or (
        classes and (not train or classes[0] in files.list_dir(train))
    )
    return folders.read_split(folder) if is_labelled else None


def _flat_labels(data_dir: str, folder: str) -> str:
    for path in (files.join(data_dir, name) for name in image_lists.FLAT_LISTS):
        if files.exists(path):
            return path
    raise InputError(
        f"{folder}: its images are not in class folders. Give --validation_labels, a file with "
        "each image's name and class"
    )


def _holds_classes(data_dir: str) -> bool:
    """Whether the subfolders are classes rather than splits. A class may be named `train`."""
    names = folders.subfolders(data_dir)
    if any(folders.find_split(data_dir, split) for split in ("validation", "test")):
        return False
    nested = (name for name in names if not folders.is_flat(files.join(data_dir, name)))
    splits = {split: name for name in nested if (split := split_names.split_of(name))}
    if "train" in splits and len(splits) > 1:
        raise InputError(
            f"{data_dir}: {' and '.join(splits.values())} look like splits, not classes. "
            "Rename them to train and val"
        )
    return len(names) > 1


def _classes_of_shards(data_dir: str, shard: str) -> tuple[str, ...]:
    """Returns the class ids in classes.tsv, or else ImageNet's. Label 0 is the background."""
    path = files.join(data_dir, SHARD_CLASSES_FILE)
    if not files.exists(path):
        return labels.UNNAMED_IMAGENET
    stored = _classes_in(shard)
    class_ids = (labels.BACKGROUND, *labels.read_labels_file(path, known=stored.values()))
    for label, class_id in sorted(stored.items()):
        if class_ids[label : label + 1] != (class_id,):
            found = f"is {class_ids[label]!r}" if label < len(class_ids) else "is missing"
            raise InputError(
                f"{path}: its class number {label} {found}, but {shard} has {class_id!r} under "
                f"that label. It needs a line for each label, in order, and no header. "
                f"{labels.FILE_FORMAT}"
            )
    return class_ids


def _classes_in(shard: str) -> dict[int, str]:
    """Returns the class ids by label in the first records of a shard, if `convert` wrote it."""
    found: dict[int, str] = {}
    first = without_autotuner(tf.data.TFRecordDataset(shard).take(_RECORDS_COMPARED))
    # Damage is reported later, with the record that has it.
    with contextlib.suppress(tf.errors.OpError, DecodeError, IndexError, UnicodeError):
        for record in first.as_numpy_iterator():
            feature = tf.train.Example.FromString(record).features.feature
            if set(feature) != {records.IMAGE_KEY, records.LABEL_KEY, CLASS_KEY}:
                break
            if (label := feature[records.LABEL_KEY].int64_list.value[0]) > 0:
                found[label] = feature[CLASS_KEY].bytes_list.value[0].decode()
    return found


def _from_tfds(name: str, data_dir: str | None, is_training: bool) -> EncodedSplit:
    """Opens a TFDS split. If there is only a training split, its first tenth is held out."""
    splits, image, label, class_ids = tfds.record_files(tfds.locate(name, data_dir))
    held_out = next((each for each in ("validation", "val", "test") if each in splits), None)
    chosen = "train" if is_training or not held_out else held_out
    if chosen not in splits:
        raise InputError(f"dataset tfds:{name} has no {chosen} split, only {list(splits)}")
    parse = partial(records.parse_example, image=image, label=label)
    split = records.read_split(splits[chosen], class_ids, parse)
    if held_out:
        return split
    # TFDS has shuffled the records, and its order is fixed.
    count = -(-len(split) // 10)
    if not is_training:
        _log.info("%s has no validation split: holding out its first %d images", name, count)
    numbers = split.numbers[count:] if is_training else split.numbers[:count]
    return replace(split, numbers=numbers, fingerprint=f"{split.fingerprint}-{is_training}")
