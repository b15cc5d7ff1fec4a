"""Shards on object storage, behind a stand-in that counts what Cloud Storage would send."""

import itertools
import os
from unittest import mock

import pytest
import tensorflow as tf

from official.bert.records import Records, serialize
from official.utils import InputContext
from official.utils.data import identity, order
from official.utils.data.datasets import record_index
from official.utils.data.datasets.record_index import RecordIndex

SHARDS, PER_SHARD, BATCH = 40, 24, 16
SIZE = SHARDS * PER_SHARD
SPEC = {"input_ids": tf.io.FixedLenFeature([64], tf.int64)}
BUFFER = 1100
"""The least that the stand-in fetches for a read, as Cloud Storage does 64 MiB."""


def write_shards(folder, repeats=64):
    tf.io.gfile.makedirs(folder)
    paths = [f"{folder}/train-{shard}" for shard in range(SHARDS)]
    for shard, path in enumerate(paths):
        with tf.io.TFRecordWriter(path) as file:
            for number in range(shard * PER_SHARD, (shard + 1) * PER_SHARD):
                file.write(serialize({"input_ids": [1000 + number] * repeats}))
    return paths


@pytest.fixture(scope="module")
def shards():
    return write_shards("ram://counted")


@pytest.fixture
def fetched(monkeypatch):
    counts = []

    class Counting(tf.io.gfile.GFile):
        buffered = range(0)

        def read(self, count):
            start, size = self.tell(), self.size()
            if start not in self.buffered or start + count > self.buffered.stop:
                self.buffered = range(start, min(size, start + max(count, BUFFER)))
                counts.append(len(self.buffered))
            return super().read(count)

    monkeypatch.setattr(tf.io.gfile, "GFile", Counting)
    monkeypatch.setattr(record_index, "BLOCK_BYTES", 1024)
    return counts


def numbers_in(dataset, steps):
    return [(batch["input_ids"][:, 0] - 1000).numpy().tolist() for batch in dataset.take(steps)]


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("is_training", [True, False])
def test_an_epoch_fetches_little_more_than_the_shards(shards, fetched, workers, is_training):
    opened = [Records.open(shards, SPEC) for _ in range(workers)]
    fetched.clear()
    seen = []
    for index, own in enumerate(opened):
        batches = own.batches(is_training, BATCH, InputContext(0, 0, index, workers))
        seen += itertools.chain(*numbers_in(batches, SIZE // BATCH))
    assert sorted(seen) == list(range(SIZE)) and (seen != sorted(seen)) == is_training
    total = sum(tf.io.gfile.stat(path).length for path in shards)
    assert 0.95 * total < sum(fetched) < 1.5 * total


@pytest.mark.parametrize("across_epochs", [False, True])
def test_the_order_of_blocks_resumes_exactly_and_mixes_shards(across_epochs):
    of_block = tf.range(SIZE - 5).numpy() // 6

    def batches(start, count):
        dataset = order.index_batches(
            SIZE - 5,
            BATCH,
            is_training=True,
            num_epochs=None,
            context=InputContext(3, start, 1, 2),
            across_epochs=across_epochs,
            blocks=of_block,
        )
        return [numbers.numpy().tolist() for numbers, _ in dataset.take(count)]

    unbroken = batches(0, 130)
    assert batches(70, 60) == unbroken[70:]
    assert unbroken[0] != unbroken[60] and len(set(of_block[unbroken[0]])) > 3


def test_a_damaged_remote_record_is_named():
    paths = write_shards("ram://damaged")
    index = RecordIndex(paths)
    with tf.io.gfile.GFile(paths[0], "wb") as file:
        file.write(bytes(5000))
    with pytest.raises(ValueError, match="train-0: the record at byte 0 is damaged"):
        index.read(0)


def test_indexing_local_shards_reads_twelve_bytes_a_record(tmp_path, shards):
    paths = write_shards(str(tmp_path))
    with mock.patch.object(os, "pread", wraps=os.pread) as pread:
        index = RecordIndex(paths)
    assert sum(call.args[1] for call in pread.call_args_list) == 12 * SIZE
    assert index.digest == RecordIndex(shards).digest
    assert index.digest != RecordIndex(write_shards(str(tmp_path / "other"), 63)).digest


def test_the_cached_index_of_remote_shards_is_found_from_any_folder(tmp_path, monkeypatch):
    before = identity.files_key(["ram://bucket/train"])
    monkeypatch.chdir(tmp_path)
    assert identity.files_key(["ram://bucket/train"]) == before
