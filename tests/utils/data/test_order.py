import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from official.utils import InputContext
from official.utils.data.images import transforms
from official.utils.data.order import index_batches


def batches(size, batch_size, count=-1, is_training=True, num_epochs=None, **context):
    dataset = index_batches(
        size,
        batch_size,
        is_training=is_training,
        num_epochs=num_epochs,
        context=InputContext(**context),
    )
    return [np.column_stack(batch) for batch in dataset.take(count).as_numpy_iterator()]


@pytest.mark.parametrize("size", [1, 50, 2**16 + 1])
def test_an_epoch_is_a_permutation(size):
    (batch,) = batches(size, size, num_epochs=1)
    assert np.array_equal(np.sort(batch[:, 0]), np.arange(size))


def test_epochs_and_seeds_differ():
    first, second = batches(50, 50, 2)
    (other,) = batches(50, 50, 1, seed=1)
    assert (
        len({each[:, column].tobytes() for each in (first, second, other) for column in (0, 1)})
        == 6
    )


@settings(max_examples=10)
@given(size=st.integers(6, 40), start=st.integers(0, 30), shards=st.sampled_from([1, 2, 3]))
def test_shards_resume_into_the_same_global_batches(size, start, shards):
    whole = batches(size, 6, start + 3)[start:]
    parts = [
        batches(size, 6, 3, start_step=start, shard_index=index, num_shards=shards)
        for index in range(shards)
    ]
    assert np.array_equal(np.concatenate(parts, axis=1), whole)


def test_a_late_step_is_reached_without_going_through_the_earlier_ones():
    step = 10**15
    assert np.array_equal(
        batches(50, 8, 2, start_step=step)[1:], batches(50, 8, 1, start_step=step + 1)
    )


def test_evaluation_shards_cover_the_set_once():
    options = {"is_training": False, "num_epochs": 1, "num_shards": 4}
    shards = [batch for i in range(4) for batch in batches(17, 8, shard_index=i, **options)]
    assert sorted(np.concatenate(shards)[:, 0]) == list(range(17))


def test_augmentation_gives_every_shift_and_both_flips():
    image = np.arange(1, 13, dtype=np.uint8).reshape(3, 4, 1)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    crops = [padded[top : top + 3, left : left + 4] for top in range(3) for left in range(3)]
    seeds = np.random.default_rng(0).integers(2**31 - 1, size=(300, 2), dtype=np.int32)
    found = transforms.shift_and_flip(
        tf.constant(np.stack([image] * 300)), seeds, pad=1, flip=True
    ).numpy()
    expected = {each.tobytes() for crop in crops for each in (crop, crop[:, ::-1])}
    assert {each.tobytes() for each in found} == expected
