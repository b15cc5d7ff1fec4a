"""From an input_fn to each replica's share of a batch.

A batch that does not divide evenly is padded with repeats of its own examples, which a mask
leaves out of every sum. So no replica is ever empty and no example is ever dropped.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import tensorflow as tf

from official import _internals as internals
from official.utils.data.input_fn import (
    Expand,
    InputContext,
    InputFn,
    called_by_estimator,
    compact_form,
    in_both_forms,
    takes_context,
    wanted,
    without_autotuner,
)
from official.utils.errors import InputError
from official.utils.training.contract import ModeKeys
from official.utils.training.devices import rows, runtime
from official.utils.training.devices.cluster import Cluster
from official.utils.training.devices.progress import PROGRESS
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.devices.runtime import python_seeded
from official.utils.training.model_fn import ModelFn
from official.utils.training.model_input import require_same_preprocessing

_BATCHES_ON_EACH_DEVICE = 2
_SYNTHETIC_LENGTH = 8


class WeightedLabels(NamedTuple):
    """The labels of an input that yields sample weights too."""

    labels: Any
    weights: Any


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

    def expanded_by(self, expand: Expand | None) -> "Batch":
        """This batch with the features that the model_fn takes."""
        return self._replace(features=expand(self.features)) if expand else self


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


class TrainingInput:
    """An iterator over the training batches, each of which is already on its replica's device."""

    def __init__(
        self, iterator: Any, *, expand: Expand | None, is_endless: bool, is_full: bool
    ) -> None:
        self.iterator = iterator
        self.element_spec = iterator.element_spec
        self.expand = expand
        """What each replica must still do to its features."""
        self.is_endless = is_endless
        self.is_full = is_full
        """Whether each global batch has one size that is known beforehand, and no padding."""

    def __iter__(self) -> "TrainingInput":
        return self

    def __next__(self) -> Batch:
        if (batch := PROGRESS.reading(lambda: next(self.iterator, None))) is None:
            raise StopIteration
        return batch

    def close(self) -> None:
        """Destroys the iterator now, with its threads and buffers.

        That waits for an op on TensorFlow's threads. Left to the garbage collector, it could
        happen on one of those threads, in a `tf.numpy_function`, and then wait for ever.
        """
        self.iterator = None


class Feed:
    def __init__(self, cluster: Cluster, config: RunConfig, model_fn: ModelFn, params: Any) -> None:
        self._model_fn, self._is_synthetic = model_fn, False
        self._cluster = cluster
        self._config = config
        self._params = params
        self.features_spec: Any = None
        """The features of the last input, for an export that is given no other description."""

    @contextmanager
    def synthetic(self) -> Iterator[None]:
        """Inside, every input keeps its types and shapes, but yields ones and reads nothing."""
        self._is_synthetic = True
        try:
            with internals.op_seeds_kept():
                yield
        finally:
            self._is_synthetic = False

    def training(self, input_fn: InputFn, start_step: int) -> TrainingInput:
        """Calls `input_fn` once for each host that this process feeds: a TPU pod has several."""
        expand, is_endless, is_full = None, False, False

        def batches_of_host(host: tf.distribute.InputContext) -> tf.data.Dataset:
            nonlocal expand, is_endless, is_full
            shard = (host.input_pipeline_id, host.num_input_pipelines)
            context = InputContext(self._config.seed, start_step, *shard)
            dataset, expand = compact_form(self._call(input_fn, ModeKeys.TRAIN, context))
            is_endless = bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)
            batches = self._dealt(dataset, input_fn, ModeKeys.TRAIN, context).unbatch()
            size = _shapes_in(dataset.element_spec)[0][0]
            share = batches.element_spec.mask.shape[0]
            is_full = bool(size and share and size == share * self._cluster.replicas)
            if is_endless:  # otherwise the replicas would ask each other at each step if it ended
                endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
                return batches.apply(endless)
            return batches

        options = tf.distribute.InputOptions(
            experimental_per_replica_buffer_size=_BATCHES_ON_EACH_DEVICE
        )
        batches = self._cluster.strategy.distribute_datasets_from_function(batches_of_host, options)
        with internals.changing_device_datasets(without_autotuner):
            iterator = iter(batches)
        runtime.keep_freed_memory()  # TensorFlow has just lowered glibc's threshold to 128 KB
        return TrainingInput(iterator, expand=expand, is_endless=is_endless, is_full=is_full)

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
        shard = (0, 1) if mode == ModeKeys.PREDICT else (cluster.index, cluster.size)
        context = InputContext(self._config.seed, start_step, *shard)
        return self._dealt(self._call(input_fn, mode, context), input_fn, mode, context)

    def _call(self, input_fn: InputFn, mode: ModeKeys, context: InputContext) -> tf.data.Dataset:
        seed = context.seed + (context.start_step << 31)
        with called_by_estimator(seed, self._params), python_seeded(seed), PROGRESS.doing("other"):
            dataset = input_fn(**wanted(input_fn, context=context, mode=mode, params=self._params))
        spec = require_dataset(dataset).element_spec
        require_same_preprocessing(dataset, self._model_fn, self._params)
        if any(shape.rank == 0 for shape in _shapes_in(spec)):
            raise InputError("an input_fn must return batches; call .batch() on its dataset")
        features = spec[0] if type(spec) is tuple else spec
        self.features_spec = tf.nest.map_structure(rows.of_any_batch_size, features)
        if self._is_synthetic:
            size = self._params.eval_batch if mode == ModeKeys.EVAL else self._params.batch_size
            size = max(1, size // context.num_shards)
            dataset = in_both_forms(dataset, functools.partial(_of_ones, batch_size=size))
        if self._model_fn.takes_sample_weights and type(spec) is tuple and len(spec) == 3:
            return dataset.map(lambda features, *rest: (features, WeightedLabels(*rest)))
        return dataset

    def _dealt(
        self, dataset: tf.data.Dataset, input_fn: InputFn, mode: ModeKeys, context: InputContext
    ) -> tf.data.Dataset:
        """Deals each batch out among the replicas that the context's shard feeds."""
        cluster, index, size = self._cluster, context.shard_index, context.num_shards
        count = cluster.replicas // size if mode == ModeKeys.TRAIN else cluster.local_replicas
        if takes_context(input_fn):  # it has already kept to its shard
            index, size = 0, 1
        split = functools.partial(
            _split,
            parts=size * count,
            mine=slice(index * count, (index + 1) * count),
            multiple=self._config.gradient_accumulation_steps if mode == ModeKeys.TRAIN else 1,
        )
        threads = self._config.datasets_num_private_threads
        return as_fed(dataset.map(lambda *element: split(element)), threads)


def _of_ones(dataset: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
    """Ones are valid as ids, masks, positions and labels alike."""

    def ones(spec: Any) -> tf.Tensor:
        if not isinstance(spec, tf.TensorSpec):
            raise NotImplementedError("there are no synthetic ragged or sparse tensors")
        shape = [spec.shape[0] or batch_size, *(n or _SYNTHETIC_LENGTH for n in spec.shape[1:])]
        return tf.fill(shape, "1") if spec.dtype == tf.string else tf.ones(shape, spec.dtype)

    batches = tf.data.Dataset.from_tensors(tf.nest.map_structure(ones, dataset.element_spec))
    is_endless = dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    return dataset.take(0).concatenate(batches.repeat(None if is_endless else 1))


def _shapes_in(spec: Any) -> list[tf.TensorShape]:
    return [each.shape for each in tf.nest.flatten(spec) if hasattr(each, "shape")]


def _split(element: tuple[Any, ...], *, parts: int, mine: slice, multiple: int) -> Batch:
    """Deals a batch into `parts` equal parts, each a multiple of `multiple` long."""
    if len(element) > 2:
        raise InputError(
            "an input_fn's dataset must hold features, or (features, labels). Put sample weights "
            "among the features, or use model_to_estimator"
        )
    features, labels = (*element, ())[:2]
    size = rows.count(features)  # a static size keeps every shape static
    length = -(-size // (parts * multiple)) * multiple
    places = tf.range(mine.start, mine.stop)[:, None] * length + tf.range(length)

    def dealt(tensor: Any) -> Any:
        if isinstance(tensor, tf.Tensor) and parts * multiple == 1:
            return tensor[None]
        if isinstance(tensor, tf.Tensor) and isinstance(size, int) and size == parts * length:
            inner = [n or tf.shape(tensor)[axis] for axis, n in enumerate(tensor.shape)][1:]
            return tf.reshape(tensor, [parts, length, *inner])[mine]  # no padding, and so no copy
        return rows.take(tensor, places % size)

    features, labels = rows.each_tensor(dealt, (features, () if labels is None else labels))
    return Batch(features, labels, tf.cast(places < size, tf.float32))
