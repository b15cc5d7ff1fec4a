"""Reads records from object storage in long runs, and keeps the last few runs in memory."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future

import google_crc32c
import numpy as np

from official.utils import files
from official.utils.data.order import BLOCKS_MIXED
from official.utils.errors import InputError

FRAME_BYTES = 16
"""What surrounds a record: its length, the length's checksum, and then the record's checksum."""
BLOCK_BYTES = 60 * 2**20
"""Just under the 64 MiB that TensorFlow fetches from Cloud Storage for any read, however small."""
_HEADER_BYTES = 12
_BLOCKS_KEPT = 2 * BLOCKS_MIXED  # parallel reads straddle two sets of blocks


class BlockReader:
    """Cuts each shard into blocks of whole records. It may be used from several threads."""

    def __init__(self, shards: Sequence[str], index: np.ndarray) -> None:
        """`index` has a row for each record: its shard, offset, length and checksum."""
        self._shards, self._index = shards, index
        parts = index[:, 1] // BLOCK_BYTES
        is_first = np.r_[True, (np.diff(index[:, 0]) != 0) | (np.diff(parts) != 0)]
        self._firsts = np.r_[np.flatnonzero(is_first), len(index)]
        self.blocks = np.cumsum(is_first, dtype=np.int32) - 1
        """The number of each record's block."""
        self._kept: dict[int, Future[bytes]] = {}
        self._lock = threading.Lock()

    def read(self, number: int) -> bytes:
        block = int(self.blocks[number])
        shard, offset, length, checksum = self._index[number].tolist()
        start = offset - self._index[self._firsts[block], 1] + _HEADER_BYTES
        record = self._content(block)[start : start + length]
        if _masked_checksum(record) != checksum:
            raise InputError(f"{self._shards[shard]}: the record at byte {offset} is damaged")
        return record

    def _content(self, block: int) -> bytes:
        with self._lock:
            is_new = block not in self._kept
            content = self._kept[block] = Future() if is_new else self._kept.pop(block)
            if len(self._kept) > _BLOCKS_KEPT:
                del self._kept[next(iter(self._kept))]  # the one that was used longest ago
        if is_new:
            first, last = self._index[[self._firsts[block], self._firsts[block + 1] - 1]].tolist()
            count = last[1] + last[2] + FRAME_BYTES - first[1]
            try:
                content.set_result(files.read_range(self._shards[first[0]], first[1], count))
            except Exception as error:  # every waiting thread gets it, and a later read tries again
                content.set_exception(error)
                with self._lock:
                    self._kept.pop(block, None)
        return content.result()


def _masked_checksum(record: bytes) -> int:
    """The CRC-32C of a record, rotated and shifted as the TFRecord format stores it."""
    crc: int = google_crc32c.value(record)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
