"""Reads labelled images from TFRecord shards, by default in tensorflow/models' format."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from official.utils import files
from official.utils.data.datasets.record_index import RecordIndex
from official.utils.data.images.encoded import Encoded, EncodedSplit
from official.utils.errors import InputError

BOX_KEYS = [f"image/object/bbox/{side}" for side in ("ymin", "xmin", "ymax", "xmax")]
IMAGE_KEY, LABEL_KEY = "image/encoded", "image/class/label"


def find_shards(folder: str, prefix: str) -> list[str]:
    """Returns the paths of `prefix-00000-of-01024` and the rest. A missing shard is an error."""
    pattern = re.compile(rf"({prefix})-(\d+)-of-(\d+)")
    matches = [match for name in files.list_dir(folder) if (match := pattern.fullmatch(name))]
    if not matches:
        return []
    stem, digits, count = matches[0][1], len(matches[0][2]), matches[0][3]
    expected = {f"{stem}-{n:0{digits}d}-of-{count}" for n in range(min(int(count), 10**6))}
    found = {match[0] for match in matches}
    if missing := expected - found:
        raise InputError(f"{files.join(folder, min(missing))}: no such shard")
    if extra := found - expected:
        raise InputError(f"{files.join(folder, min(extra))}: belongs to another set of shards")
    return [files.join(folder, name) for name in sorted(found)]


def parse_example(record: tf.Tensor, image: str = IMAGE_KEY, label: str = LABEL_KEY) -> Encoded:
    """Parses a tf.train.Example, by default with tensorflow/models' keys."""
    features = {key: tf.io.VarLenFeature(tf.float32) for key in BOX_KEYS}
    features |= {image: tf.io.FixedLenFeature([], tf.string)}
    features |= {label: tf.io.FixedLenFeature([], tf.int64)}
    parsed = tf.io.parse_single_example(record, features)
    boxes = tf.stack([parsed[key].values for key in BOX_KEYS], axis=1)
    return Encoded(parsed[image], parsed[label], tf.clip_by_value(boxes, 0, 1))


def read_split(
    shards: Sequence[str],
    class_ids: tuple[str, ...],
    parse: Callable[[tf.Tensor], Encoded] = parse_example,
) -> EncodedSplit:
    index = RecordIndex(shards)
    return EncodedSplit(
        re.sub(r"-\d+-of-\d+$", "-*", shards[0]),
        np.arange(len(index)),
        lambda number: parse(index.read(number)),
        index.describe,
        class_ids,
        index.fingerprint,
        blocks=index.blocks,
    )
