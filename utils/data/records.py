"""TFRecord shards and their images, read in any order through an index of the records' starts."""

import array
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import tensorflow as tf

from official.utils import files
from official.utils.data import cache, encoded, identity
from official.utils.data.blocks import FRAME_BYTES, BlockReader
from official.utils.data.encoded import Encoded, EncodedSplit
from official.utils.errors import InputError

BOX_KEYS = [f"image/object/bbox/{side}" for side in ("ymin", "xmin", "ymax", "xmax")]
IMAGE_KEY, LABEL_KEY = "image/encoded", "image/class/label"


def find_shards(folder: str, prefix: str) -> list[str]:
    """`prefix-00000-of-01024` and the rest. A set with a gap is an error."""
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
    """A tf.train.Example, by default with tensorflow/models' keys."""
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


class RecordIndex:
    """Reads the records of some TFRecord files by number.

    A local record is read alone. Object storage sends far more than is asked for, so there whole
    blocks are fetched and kept for a while: pass `blocks` on to `index_batches`.
    """

    def __init__(self, shards: Sequence[str]) -> None:
        if absent := [path for path in shards if not files.exists(path) or files.is_dir(path)]:
            raise InputError(f"{absent[0]}: no such file")
        self.shards = shards
        self.fingerprint = encoded.fingerprint(shards)
        self._index = cache.array(f"records-{self.fingerprint}", lambda: _index(shards))
        if not len(self._index):
            raise InputError(f"{shards[0]}: the shards hold no records")
        self._paths, self._places = tf.constant(shards), tf.constant(self._index[:, :2])
        is_remote = any(map(files.is_remote, shards))
        self._remote = BlockReader(shards, self._index) if is_remote else None
        self.blocks = self._remote.blocks if self._remote else None

    @property
    def digest(self) -> str:
        """A hash of the records' lengths and checksums, however they are ordered and sharded."""
        return identity.digest(np.sort(self._index[:, 2] << 32 | self._index[:, 3]))

    def __len__(self) -> int:
        return len(self._index)

    def ends(self) -> list[int]:
        """The numbers of each file's first and last record."""
        firsts = np.flatnonzero(self._index[:, 1] == 0)
        return sorted({*firsts.tolist(), *((firsts - 1) % len(self)).tolist()})

    def read(self, number: tf.Tensor | int) -> tf.Tensor:
        if self._remote:
            record = tf.numpy_function(self._remote.read, [number], tf.string)
            return tf.ensure_shape(record, [])
        shard, offset = tf.unstack(tf.gather(self._places, number))
        # Only the raw op can start at an offset. It verifies the record's checksum too.
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=tf.gather(self._paths, shard),
            compression_type="",
            buffer_size=0,
            byte_offsets=offset,
        )
        records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        return records.take(1).get_single_element()

    def describe(self, number: int) -> str:
        shard = self._index[number, 0]
        return (
            f"{self.shards[shard]}, record {number - np.searchsorted(self._index[:, 0], shard) + 1}"
        )


def _index(shards: Sequence[str]) -> np.ndarray:
    """A row for each record: its shard, its offset, its length and its checksum."""
    rows = array.array("q")
    for shard, path in enumerate(shards):
        size, offset = files.size_of(path), 0
        with _opened_for_headers(path) as read_at:
            while offset + FRAME_BYTES <= size:
                (length,) = struct.unpack("<Q", read_at(8, offset))
                end = offset + FRAME_BYTES + length
                if end > size:
                    break
                rows.extend((shard, offset, length, *struct.unpack("<I", read_at(4, end - 4))))
                offset = end
        if offset != size:
            raise InputError(f"{path}: truncated, compressed, or not a TFRecord file")
    return np.frombuffer(rows, np.int64).reshape(-1, 4)


@contextmanager
def _opened_for_headers(path: str) -> Iterator[Callable[[int, int], bytes]]:
    """Gives `read_at(count, offset)`: unbuffered on a disk, and in one pass over a remote file."""
    if files.is_remote(path):
        with tf.io.gfile.GFile(path, "rb") as remote:

            def read_at(count: int, offset: int) -> bytes:
                remote.read(offset - remote.tell())
                return bytes(remote.read(count))

            yield read_at
    else:
        try:
            with open(path.removeprefix("file://"), "rb", buffering=0) as local:
                yield partial(os.pread, local.fileno())
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from None
