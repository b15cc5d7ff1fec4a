"""Finds a split of an image classification set: class folders, TFRecord shards, or TFDS."""

import logging
from dataclasses import replace
from functools import partial

from official.utils import files
from official.utils.data import folders, labels, records, tfds
from official.utils.data.encoded import EncodedSplit
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

TFDS_PREFIX = "tfds:"
SHARD_CLASSES_FILE = "classes.tsv"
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
            found = records.read_split(shards, _classes_of_shards(data_dir))
            return replace(found, background_is_empty=True)
    if folder is None:
        raise InputError(f"{data_dir} has no {split} data: {_FORMS}")
    return folders.read_split(folder)


def training_classes(data_dir: str) -> tuple[str, ...]:
    """Those of train/, if there is one, which a validation folder may lack some of."""
    folder = folders.find_split(data_dir, is_training=True)
    return tuple(folders.images_by_class(folder)) if folder else ()


def _classes_of_shards(data_dir: str) -> tuple[str, ...]:
    """Their labels start at 1. Shards without a list of classes are ImageNet's."""
    path = files.join(data_dir, SHARD_CLASSES_FILE)
    if not files.exists(path):
        return labels.UNNAMED_IMAGENET
    return (labels.BACKGROUND, *labels.read_labels_file(path))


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
