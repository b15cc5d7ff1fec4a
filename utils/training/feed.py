"""From an input_fn to each replica's share of a batch.

A batch that does not divide evenly is padded with repeats of its own examples, which a mask
leaves out of every sum. So no replica is ever empty and no example is ever dropped.
"""

import contextvars
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from official.utils.errors import InputError
from official.utils.training.cluster import Cluster
from official.utils.training.contract import ModeKeys
from official.utils.training.run_config import RunConfig

InputFn = Callable[..., tf.data.Dataset]


@dataclass(frozen=True)
class InputContext:
    """Given to an input_fn that has a parameter named `context`.

    Its dataset must then begin with the batch of `start_step`, and hold only this shard's part
    of each global batch. Evaluation shards may differ in length.
    """

    seed: int = 0
    start_step: int = 0
    shard_index: int = 0
    num_shards: int = 1


_hidden_seed = contextvars.ContextVar("hidden_seed", default=0)


@contextmanager
def hiding_seed(seed: int) -> Iterator[None]:
    """Inside, `default_context` has this seed."""
    token = _hidden_seed.set(seed)
    try:
        yield
    finally:
        _hidden_seed.reset(token)


def default_context() -> InputContext:
    """For a pipeline of ours whose `context` a lambda has hidden.

    It starts afresh, but under a new seed in each `train` call, or all would see the same batches.
    """
    return InputContext(seed=_hidden_seed.get())


class Batch(NamedTuple):
    features: Any
    labels: Any
    """() when the dataset has none."""
    mask: tf.Tensor
    """1 for an example and 0 for padding."""

    @property
    def arguments(self) -> tuple[Any, Any]:
        """The first two arguments of a model_fn."""
        return self.features, self.labels if tf.nest.flatten(self.labels) else None


def wanted(input_fn: Callable[..., Any], **offers: Any) -> dict[str, Any]:
    """Those of `offers` that `input_fn` names and that functools.partial has not bound."""
    bound = input_fn.keywords if isinstance(input_fn, functools.partial) else {}
    names = inspect.signature(input_fn).parameters
    return {name: value for name, value in offers.items() if name in names and name not in bound}


def takes_context(input_fn: InputFn) -> bool:
    return bool(wanted(input_fn, context=None))


def without_autotuner(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Unless the dataset asks for it. AUTOTUNE then means the whole thread pool.

    On a busy machine the autotuner's thread can miss its cancellation, and closing the iterator
    then blocks until that thread next wakes.
    """
    options = tf.data.Options()
    options.autotune.enabled = bool(dataset.options().autotune.enabled)
    return dataset.with_options(options)


def as_fed(dataset: tf.data.Dataset, threads: int | None = None) -> tf.data.Dataset:
    """With the options that the driver reads every input under."""
    # A pool of its own keeps the input from queueing behind the step on the inter-op threads.
    options = tf.data.Options()
    options.threading.private_threadpool_size = (
        dataset.options().threading.private_threadpool_size or threads or os.cpu_count()
    )
    return without_autotuner(dataset).with_options(options)


def require_dataset(dataset: object) -> tf.data.Dataset:
    if not isinstance(dataset, tf.data.Dataset):
        raise InputError(f"an input_fn must return a tf.data.Dataset; got {dataset!r:.60}")
    return dataset


class Feed:
    def __init__(self, cluster: Cluster, config: RunConfig, params: Any) -> None:
        self._cluster = cluster
        self._config = config
        self._params = params
        self.features_spec: Any = None
        """The features of the last input, for an export that is given no other description."""

    def training(self, input_fn: InputFn, start_step: int) -> Any:
        """An iterator: of stacked batches on CPUs, or else of batches that are on their devices.

        On CPUs there is nothing to copy, and a distributed iterator does harm: it resets the
        allocator's thresholds, and starts an autotuner of its own.
        """
        stacked = self.stacked(input_fn, ModeKeys.TRAIN, start_step).prefetch(2)
        if self._cluster.on_cpu:
            return iter(stacked)
        strategy = self._cluster.strategy
        return iter(strategy.distribute_datasets_from_function(lambda _: stacked.unbatch()))

    def evaluation(self, input_fn: InputFn, steps: int | None) -> tf.data.Dataset:
        batches = self.stacked(input_fn, ModeKeys.EVAL)
        if steps is None and batches.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise InputError("the evaluation data repeats for ever; give steps or max_eval_steps")
        return batches if steps is None else batches.take(steps)

    def stacked(self, input_fn: InputFn, mode: ModeKeys, start_step: int = 0) -> tf.data.Dataset:
        """Batches whose first axis runs over this worker's replicas.

        Predictions are not sharded, so that each worker yields all of them, in order.
        """
        cluster = self._cluster
        index, size = (0, 1) if mode == ModeKeys.PREDICT else (cluster.index, cluster.size)
        context = InputContext(self._config.seed, start_step, index, size)
        with hiding_seed(self._config.seed + (start_step << 31)):
            dataset = input_fn(**wanted(input_fn, context=context, mode=mode, params=self._params))
        specs = tf.nest.flatten(require_dataset(dataset).element_spec)
        if any(spec.shape.rank == 0 for spec in specs):
            raise InputError("an input_fn must return batches; call .batch() on its dataset")
        if takes_context(input_fn):
            index, size = 0, 1
        split = functools.partial(
            _split,
            parts=size * cluster.local_replicas,
            mine=slice(index * cluster.local_replicas, (index + 1) * cluster.local_replicas),
            multiple=self._config.gradient_accumulation_steps if mode == ModeKeys.TRAIN else 1,
        )
        threads = self._config.datasets_num_private_threads
        stacked = as_fed(dataset.map(lambda *element: split(element)), threads)
        self.features_spec = tf.nest.map_structure(
            lambda spec: tf.TensorSpec([None, *spec.shape[2:]], spec.dtype),
            stacked.element_spec.features,
        )
        return stacked


def _split(element: tuple[Any, ...], *, parts: int, mine: slice, multiple: int) -> Batch:
    """Deals a batch into `parts` equal parts, each a multiple of `multiple` long."""
    if len(element) > 2:
        raise InputError("an input_fn's dataset must hold features, or (features, labels)")
    features, labels = (*element, ())[:2]
    first = tf.nest.flatten(features)[0]
    size = first.shape[0] or tf.shape(first)[0]  # a static size keeps every shape static
    length = -(-size // (parts * multiple)) * multiple
    rows = tf.range(mine.start, mine.stop)[:, None] * length + tf.range(length)
    features, labels = tf.nest.map_structure(
        lambda tensor: tensor[None] if parts * multiple == 1 else tf.gather(tensor, rows % size),
        (features, labels),
    )
    return Batch(features, labels, tf.cast(rows < size, tf.float32))
