"""Writes class folders as TFRecord shards in tensorflow/models' ImageNet format."""

import csv
import io
import logging
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from official import _arguments
from official.utils import files, user_output
from official.utils.data.datasets import folders, records, sources
from official.utils.data.images import labels
from official.utils.data.images.encoded import EncodedSplit
from official.utils.data.input_fn import without_autotuner
from official.utils.errors import InputError

_log = logging.getLogger(__name__)


def convert(
    source: str,
    target: str,
    *,
    images_per_shard: int = 1250,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Copies each image's bytes into a shard. Training images are shuffled across the shards."""
    if images_per_shard < 1:
        raise InputError(f"images_per_shard must be positive; got {images_per_shard}")
    holds_shards = user_output.holds(sources.SHARD_CLASSES_FILE, r"(train|validation)-\d+-of-\d+")
    output = user_output.Output(target, holds_shards, overwrite, [source], is_folder=True)
    places = {"train": folders.find_split(source, "train")}
    places["validation"] = folders.evaluation_folder(source)
    splits = {
        name: folders.read_split(folder).checked(skip_unreadable=skip_unreadable)
        for name, folder in places.items()
        if folder
    }
    if not splits:
        raise InputError(f"{source} has no train, val or validation folder")
    first = next(iter(splits.values()))
    splits = {k: labels.with_classes(v, first.class_ids, first.origin) for k, v in splits.items()}
    with output.replacing() as draft:
        files.write_with_folders(
            files.join(draft, sources.SHARD_CLASSES_FILE), _classes_file(first)
        )
        for name, split in splits.items():
            numbers = split.numbers
            if name == "train":
                numbers = np.random.default_rng(0).permutation(numbers)
            count = math.ceil(len(split) / images_per_shard)
            for index, part in enumerate(np.array_split(numbers, count)):
                _write_shard(files.join(draft, f"{name}-{index:05d}-of-{count:05d}"), split, part)
            _log.info("Wrote %d %s images to %d shards in %s", len(split), name, count, target)


def _classes_file(split: EncodedSplit) -> str:
    """Returns the text of the file that lists the shards' classes."""
    for class_id in split.class_ids:
        if class_id != class_id.strip(labels.BLANKS) or {*class_id} & {*"\t\r\n"}:
            raise InputError(
                f"{split.origin}: the folder {class_id!r} has a space at one end, a tab or a line "
                f"break, which {sources.SHARD_CLASSES_FILE} cannot hold; rename it"
            )
    text = io.StringIO()
    rows = zip(split.class_ids, split.class_ids, strict=True)
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
    return text.getvalue()


def _write_shard(path: str, split: EncodedSplit, numbers: np.ndarray) -> None:
    images = tf.data.Dataset.from_tensor_slices(numbers).map(split.read, num_parallel_calls=8)
    with files.replacing(path) as temporary, tf.io.TFRecordWriter(temporary) as writer:
        for content, label, _ in without_autotuner(images).as_numpy_iterator():
            example = tf.train.Example()
            feature = example.features.feature
            feature[records.IMAGE_KEY].bytes_list.value.append(content)
            feature[records.LABEL_KEY].int64_list.value.append(label + 1)
            feature[sources.CLASS_KEY].bytes_list.value.append(split.class_ids[label].encode())
            writer.write(example.SerializeToString())


def main(arguments: Sequence[str]) -> None:
    convert(**vars(_arguments.parse("convert", arguments)))
