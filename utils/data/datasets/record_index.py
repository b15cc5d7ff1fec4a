"""Reads the records of TFRecord files in any order, through an index of where each one starts.

Shards at a URL are fetched in blocks of 60 MiB, of which 32 at most stay in memory. Each epoch
shuffles the blocks, and then the records within 16 blocks at a time, so it fetches each block about
once. Each worker has blocks of its own. The first run also reads the shards once to index them, and
images once more to check them.
"""

import array
import functools
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import google_crc32c
import numpy as np
import tensorflow as tf

from official.utils import files
from official.utils.data import cache, identity
from official.utils.data.order import BLOCKS_MIXED
from official.utils.errors import InputError

BLOCK_BYTES = 60 * 2**20
"""Just under the 64 MiB that TensorFlow fetches from Cloud Storage for any read, however small."""
_BLOCKS_KEPT = 2 * BLOCKS_MIXED  # parallel reads straddle two sets of blocks
_HEADER_BYTES = 12  # a record's length, and the length's checksum
_FRAME_BYTES = _HEADER_BYTES + 4  # the record's own checksum follows it


class RecordIndex:
    """Reads the records of some TFRecord files by number.

    A local record is read alone. Object storage sends far more than is asked for, so there whole
    blocks are fetched and kept for a while: pass `blocks` on to `index_batches`.
    """

    def __init__(self, shards: Sequence[str]) -> None:
        if absent := [path for path in shards if not files.exists(path) or files.is_dir(path)]:
            raise InputError(f"{absent[0]}: no such file")
        self.shards = shards
        self.fingerprint = identity.files_key(shards)
        self._index = cache.array(f"records-{self.fingerprint}", lambda: _build_index(shards))
        if not len(self._index):
            raise InputError(f"{shards[0]}: the shards hold no records")
        self._paths, self._places = tf.constant(shards), tf.constant(self._index[:, :2])
        is_remote = any(map(files.is_remote, shards))
        self._remote = _BlockReader(shards, self._index) if is_remote else None
        self.blocks = self._remote.blocks if self._remote else None

    @property
    def digest(self) -> str:
        """A hash of the records' lengths and checksums, however they are ordered and sharded."""
        return identity.digest(np.sort(self._index[:, 2] << 32 | self._index[:, 3]))

    @property
    def checksums(self) -> np.ndarray:
        return self._index[:, 3]

    def __len__(self) -> int:
        return len(self._index)

    def ends(self) -> list[int]:
        """Returns the numbers of each file's first and last record."""
        firsts = np.flatnonzero(self._index[:, 1] == 0)
        return sorted({*firsts.tolist(), *((firsts - 1) % len(self)).tolist()})

    def read(self, number: tf.Tensor | int) -> tf.Tensor:
        if self._remote:
            return tf.ensure_shape(tf.numpy_function(self._remote.read, [number], tf.string), [])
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
        first = np.searchsorted(self._index[:, 0], shard)
        return f"{self.shards[shard]}, record {number - first + 1}"


class _BlockReader:
    """Fetches remote shards in blocks of whole records, and caches a few. It is thread-safe."""

    def __init__(self, shards: Sequence[str], index: np.ndarray) -> None:
        self._shards, self._index = shards, index
        parts = index[:, 1] // BLOCK_BYTES
        is_first = np.r_[True, (np.diff(index[:, 0]) != 0) | (np.diff(parts) != 0)]
        self._firsts = np.r_[np.flatnonzero(is_first), len(index)]
        self.blocks = np.cumsum(is_first, dtype=np.int32) - 1
        """The number of each record's block."""
        self._read_range = functools.lru_cache(_BLOCKS_KEPT)(files.read_range)
        self._locks = [threading.Lock() for _ in self._firsts]

    def read(self, number: int) -> bytes:
        block = self.blocks[number]
        shard, offset, length, checksum = self._index[number].tolist()
        first, last = self._index[[self._firsts[block], self._firsts[block + 1] - 1]].tolist()
        start, end = first[1], last[1] + last[2] + _FRAME_BYTES
        with self._locks[block]:  # so that threads that need the same block fetch it only once
            content = self._read_range(self._shards[shard], start, end - start)
        at = offset - start + _HEADER_BYTES
        record = content[at : at + length]
        crc = google_crc32c.value(record)
        if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != checksum:  # TFRecord's masking
            raise InputError(f"{self._shards[shard]}: the record at byte {offset} is damaged")
        return record


def _build_index(shards: Sequence[str]) -> np.ndarray:
    """Returns a row for each record: its shard, its offset, its length and its checksum."""
    rows = array.array("q")
    for shard, path in enumerate(shards):
        size, offset = files.size_of(path), 0
        with files.as_input_error(f"{path}: cannot be read", OSError), _open(path) as read_at:
            while offset + _FRAME_BYTES <= size:
                (length,) = struct.unpack("<Q", read_at(8, offset))
                end = offset + _FRAME_BYTES + length
                if end > size:
                    break
                rows.extend((shard, offset, length, *struct.unpack("<I", read_at(4, end - 4))))
                offset = end
        if offset != size:
            raise InputError(f"{path}: truncated, compressed, or not a TFRecord file")
    return np.frombuffer(rows, np.int64).reshape(-1, 4)


@contextmanager
def _open(path: str) -> Iterator[Callable[[int, int], bytes]]:
    """Yields `read_at(count, offset)`: unbuffered on a disk, and in one pass over a remote file."""
    if files.is_remote(path):
        with tf.io.gfile.GFile(path, "rb") as remote:
            yield lambda count, offset: remote.read(offset - remote.tell() + count)[-count:]
    else:
        with open(path.removeprefix("file://"), "rb", buffering=0) as local:
            yield functools.partial(os.pread, local.fileno())
