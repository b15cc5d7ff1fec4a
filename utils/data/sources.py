"""Finds a split of an image classification set: class folders, TFRecord shards, or TFDS."""

import contextlib
import logging
from dataclasses import replace
from functools import partial

import tensorflow as tf
from google.protobuf.message import DecodeError

from official.utils import files
from official.utils.data import folders, labels, records, tfds
from official.utils.data.encoded import EncodedSplit
from official.utils.data.input_fn import without_autotuner
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

TFDS_PREFIX = "tfds:"
SHARD_CLASSES_FILE = "classes.tsv"
CLASS_KEY = "image/class/synset"
_RECORDS_COMPARED = 256
_FORMS = (
    "--data_dir takes train/ and val/ with a folder for each class, or train-*-of-* and "
    "validation-*-of-* shards; or give --dataset tfds:NAME"
)


def open_split(data_dir: str | None, dataset: str | None, is_training: bool) -> EncodedSplit:
    """Only the split that is asked for has to exist."""
    if dataset:
        return _from_tfds(dataset.removeprefix(TFDS_PREFIX), data_dir, is_training)
    if data_dir is None:
        raise InputError(f"there is no data: {_FORMS}, or --use_synthetic_data")
    if not files.is_dir(data_dir):
        raise InputError(f"data_dir {data_dir} is not a folder")
    split = "train" if is_training else "validation"
    folder = folders.find_split(data_dir, is_training)
    for place in filter(None, (data_dir, folder)):
        if shards := records.find_shards(place, split):
            found = records.read_split(shards, _classes_of_shards(data_dir, shards[0]))
            return replace(found, background_is_empty=True)
    if folder is None:
        raise InputError(f"{data_dir} has no {split} data: {_FORMS}")
    return folders.read_split(folder)


def training_classes(data_dir: str) -> tuple[str, ...]:
    """Those of train/, if there is one, which a validation folder may lack some of."""
    folder = folders.find_split(data_dir, is_training=True)
    return tuple(folders.images_by_class(folder)) if folder else ()


def _classes_of_shards(data_dir: str, shard: str) -> tuple[str, ...]:
    """Their labels start at 1. Shards without a list of classes are ImageNet's."""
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
    """The class ids by label in the first records of a shard, if `convert` wrote it."""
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
    """A set with only a training split gives up a tenth of it, always the same, for evaluation."""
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
