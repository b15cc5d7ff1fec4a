"""The order of examples, as a function of the seed and the step alone.

So there is no iterator to save, resuming costs the same at any step, and a global batch is the
same on any number of workers.
"""

import logging
import math
from typing import Any

import numpy as np
import tensorflow as tf

from official.utils.data.input_fn import InputContext, default_context, running_params
from official.utils.errors import InputError
from official.utils.flags.run_settings import RunSettings
from official.utils.misc.distribution_utils import divide_batch

_log = logging.getLogger(__name__)

BLOCKS_MIXED = 16
"""How many blocks of remote data have their examples shuffled together."""


def index_batches(
    size: int,
    batch_size: int,
    *,
    is_training: bool,
    num_epochs: int | None = 1,
    context: InputContext | None = None,
    across_epochs: bool = False,
    groups: np.ndarray | None = None,
    blocks: np.ndarray | None = None,
) -> tf.data.Dataset:
    """Batches of (example numbers, a stateless seed for each example), for a set of `size`.

    Training reshuffles each epoch and leaves out its last, partial batch. It yields `num_epochs`
    epochs' worth of batches from the context's start step; None is for ever. Evaluation goes
    through all examples in order.

    With `across_epochs`, the next epoch fills that last batch up, so that none is left out.
    `groups` has a number for each example, such as its length's bucket. A training batch then
    comes from one group, or from neighbouring ones where a group does not divide evenly.
    `blocks` has the number of the block that each example is fetched with. Training then shuffles
    the blocks, and the examples within each few of them, and gives each worker blocks of its own.
    The order so depends on the number of workers.
    """
    if across_epochs and groups is not None:
        raise ValueError("batches that run across epochs cannot be grouped")
    context = context or default_context()
    if not is_training:
        numbers = tf.data.Dataset.range(context.shard_index, size, context.num_shards)
        if blocks is not None:
            first, end = ((context.shard_index + n) * size // context.num_shards for n in (0, 1))
            numbers = tf.data.Dataset.range(first, end)
        batches = numbers.batch(max(1, batch_size // context.num_shards)).repeat(num_epochs)
        return batches.map(lambda batch: (batch, tf.zeros([tf.size(batch), 2], tf.int32)))

    _warn_unless_params_agree(size, batch_size)
    length = divide_batch(batch_size, context.num_shards, f"{context.num_shards} workers")
    steps = size // batch_size
    if steps == 0 and not across_epochs:
        raise InputError(f"batch_size {batch_size} is more than the {size} training examples")
    mine = slice(context.shard_index * length, (context.shard_index + 1) * length)

    shape = [size] if across_epochs else [steps, batch_size]

    def epoch(number: tf.Tensor) -> tf.data.Dataset:
        key = tf.stack([tf.constant(context.seed, tf.int64), number])
        order_key, seeds_key = tf.unstack(tf.random.split(key, 2))
        order = _permutation(size, order_key)
        if blocks is not None:
            order = _block_by_block(order, blocks, context.num_shards, order_key)
            start = 0 if not across_epochs else -number * size % batch_size
            order = _dealt_to_workers(order, context.num_shards, length, start)
        order = tf.reshape(tf.cast(order[: math.prod(shape)], tf.int64), shape)
        if groups is not None:
            order = _grouped(order, groups, tf.random.fold_in(order_key, 0))
        seeds = tf.random.stateless_uniform([*shape, 2], seeds_key, 0, 2**31 - 1, tf.int32)
        return tf.data.Dataset.from_tensor_slices((order, seeds))

    per_step = batch_size if across_epochs else 1
    first_epoch, offset = divmod(context.start_step * per_step, shape[0])
    batches = tf.data.Dataset.counter(first_epoch).flat_map(epoch).skip(offset)
    if across_epochs:
        batches = batches.batch(batch_size, drop_remainder=True)
    batches = batches.map(lambda numbers, seeds: (numbers[mine], seeds[mine]))
    count = (
        tf.data.INFINITE_CARDINALITY if num_epochs is None else num_epochs * shape[0] // per_step
    )
    return batches.take(count).apply(tf.data.experimental.assert_cardinality(count))


def _warn_unless_params_agree(size: int, batch_size: int) -> None:
    """Learning rates follow the sizes in the params, which a main takes from this very input."""
    params = running_params()
    if not isinstance(params, RunSettings):
        return
    assumed = params.num_train_examples
    epoch = size if params.train_steps or assumed is None else assumed
    if params.batch_size != batch_size or epoch // batch_size != size // batch_size:
        _log.warning(
            "the training input has %d examples in batches of %d, but the learning rate follows "
            "params, which have num_train_examples %s and batch_size %d",
            *(size, batch_size, assumed, params.batch_size),
        )


def _permutation(size: int, key: tf.Tensor) -> tf.Tensor:
    """Not index_shuffle: that is no permutation when the last index is 2**16, 2**17 and so on."""
    return tf.argsort(tf.random.stateless_uniform([size], key, dtype=tf.float64))


def _block_by_block(
    order: tf.Tensor, blocks: np.ndarray, workers: int, key: tf.Tensor
) -> tf.Tensor:
    """Sorts shuffled examples so that only a few blocks, chosen at random, are in use at a time."""
    count = int(blocks.max()) + 1
    # Neighbouring workers both fetch the blocks at their border, so those must be a small part.
    together = BLOCKS_MIXED if workers == 1 else min(BLOCKS_MIXED, max(1, count // (4 * workers)))
    turns = _permutation(count, tf.random.fold_in(key, 1)) // together
    return tf.gather(order, tf.argsort(tf.gather(turns, tf.gather(blocks, order)), stable=True))


def _dealt_to_workers(order: tf.Tensor, workers: int, length: int, start: Any) -> tf.Tensor:
    """Rearranges the whole batches from `start` on, so that each worker gets one run of `order`."""
    start = tf.minimum(tf.cast(start, tf.int32), tf.size(order))
    end = tf.size(order) - (tf.size(order) - start) % (workers * length)
    dealt = tf.transpose(tf.reshape(order[start:end], [workers, -1, length]), [1, 0, 2])
    return tf.concat([order[:start], tf.reshape(dealt, [-1]), order[end:]], axis=0)


def _grouped(batches: tf.Tensor, groups: np.ndarray, key: tf.Tensor) -> tf.Tensor:
    """Deals the examples out again, group by group, and shuffles the new batches."""
    examples = tf.reshape(batches, [-1])
    examples = tf.gather(examples, tf.argsort(tf.gather(groups, examples), stable=True))
    return tf.gather(tf.reshape(examples, batches.shape), _permutation(batches.shape[0], key))
