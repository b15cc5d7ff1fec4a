"""Holds every use of a name that TensorFlow or Keras keeps private.

A release of either may rename these without notice, so tests/test_internals.py has a test
for each, and setup.py admits only the minor versions on which those tests have run.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple
from unittest import mock
from weakref import WeakSet

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses import loss as keras_loss
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from tensorflow.python.data.ops import multi_device_iterator_ops
from tensorflow.python.distribute import collective_all_reduce_strategy
from tensorflow.python.distribute.cross_device_utils import CollectiveReplicaLauncher
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels, op_callbacks
from tensorflow.python.ops import gen_nn_ops
from tensorflow.python.util import _pywrap_util_port
from tensorflow.tsl.profiler.protobuf import xplane_pb2

_key_bases = itertools.count(1000, 1000)
_strategies_with_own_keys: WeakSet[tf.distribute.Strategy] = WeakSet()


def give_own_collective_keys(strategy: tf.distribute.Strategy) -> None:
    """Lets a MirroredStrategy run in a process that has had another.

    TensorFlow numbers every strategy's collective ops from the same start, and aborts when two
    ops with one number differ in shape or in devices.
    """
    if not isinstance(strategy, tf.distribute.MirroredStrategy):
        return
    if strategy not in _strategies_with_own_keys:
        _strategies_with_own_keys.add(strategy)
        inner = strategy.extended
        reduces_by_default = inner._cross_device_ops is inner._collective_ops
        inner._collective_key_base = next(_key_bases)
        inner._collective_ops = inner._make_collective_ops_with_fallbacks()
        if reduces_by_default:
            inner._cross_device_ops = inner._collective_ops


def set_cluster_timeouts(cluster: tf.train.ClusterSpec, seconds: float) -> None:
    """Sets how long the next MultiWorkerMirroredStrategy waits for a worker or its heartbeat.

    By default it waits an hour for the first, and 10 seconds for the second.
    """
    protos = collective_all_reduce_strategy.coordination_config_pb2  # which moves between releases
    jobs = [(job, cluster.num_tasks(job)) for job in ("chief", "worker") if job in cluster.jobs]
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader=f"/job:{jobs[0][0]}/task:0",
        cluster_register_timeout_in_ms=round(1000 * seconds),
        heartbeat_timeout_in_ms=round(1000 * seconds),
        coordinated_jobs=[protos.CoordinatedJob(name=job, num_tasks=count) for job, count in jobs],
    )


def clear_kernel_cache() -> None:
    """Frees the kernels of eager ops. TensorFlow keeps those of every dataset that was built."""
    context.context().clear_kernel_cache()


def reduction_of(strategy: tf.distribute.Strategy) -> tf.distribute.CrossDeviceOps | None:
    """Returns the `cross_device_ops` with which a MirroredStrategy sums its replicas' tensors."""
    is_mirrored = isinstance(strategy, tf.distribute.MirroredStrategy)
    return strategy.extended._cross_device_ops if is_mirrored else None


@contextmanager
def constant_collective_keys() -> Iterator[None]:
    """Makes each collective op that is traced in the block keep one key for all of its runs.

    By default Python draws a new key for each op and replica at each call. That costs time and
    memory at every step, and the key never arrives in a function that a loop or a branch calls.
    In return, the op's shape must be fixed, and all workers must trace in the same order.
    """
    with mock.patch.object(CollectiveReplicaLauncher, "_prefer_unique_instance_key", False):
        yield


def inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Unwraps a LossScaleOptimizer or a MultiOptimizer. Any other is returned in a list."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


@contextmanager
def gradients_already_summed(optimizers: Iterable[keras.Optimizer]) -> Iterator[None]:
    """Stops these optimizers' `apply` from summing gradients over the replicas, in the block.

    Keras sums last, so it would clip each replica's share alone, and miss an overflow on any
    replica but the first. The train step therefore sums them itself, beforehand.
    """
    with ExitStack() as stack:
        for inner in itertools.chain(*map(inner_optimizers, optimizers)):
            vars(inner)["_all_reduce_sum_gradients"] = list
            stack.callback(vars(inner).pop, "_all_reduce_sum_gradients", None)
        yield


@contextmanager
def changing_device_datasets(change: Callable[[Any], tf.data.Dataset]) -> Iterator[None]:
    """Applies `change` to the dataset with which a distributed iterator feeds each device.

    That dataset takes none of the options of the one that it reads.
    """
    create = multi_device_iterator_ops._create_device_dataset
    with mock.patch.object(
        multi_device_iterator_ops, "_create_device_dataset", lambda *args: change(create(*args))
    ):
        yield


@contextmanager
def replacing_filter_gradients(replacement: Callable[..., tf.Tensor]) -> Iterator[None]:
    """Makes `replacement` compute the filter gradient of each convolution in the block.

    Its arguments are the op that it replaces, followed by that op's arguments.
    """
    names = ("conv2d_backprop_filter", "conv3d_backprop_filter_v2")
    ops: Any = {name: partial(replacement, getattr(gen_nn_ops, name)) for name in names}
    with mock.patch.multiple(gen_nn_ops, **ops):
        yield


def reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes every op that reads `old` read `new`, in a graph that is still being traced."""
    for consumer in old.consumers():
        for place, each in enumerate(consumer.inputs):
            if each is old:
                consumer._update_input(place, new)


@contextmanager
def replacing_first_inputs(choose: Callable[[tf.Operation], tf.Tensor | None]) -> Iterator[None]:
    """Shows `choose` each op that this thread traces. A tensor that it returns becomes input 0."""

    def on_op(kind: Any, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        is_traced = outputs and tf.is_symbolic_tensor(outputs[0])
        if is_traced and (chosen := choose(outputs[0].op)) is not None:
            outputs[0].op._update_input(0, chosen)

    op_callbacks.add_op_callback(on_op)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(on_op)


def is_onednn_on() -> bool:
    """Whether TensorFlow uses oneDNN, by the environment or by its default for this processor."""
    return bool(_pywrap_util_port.IsMklEnabled())


def inner_layers(layer: keras.Layer, *, recursive: bool) -> list[keras.Layer]:
    """Returns the layers inside `layer`. Keras has no public way to list a custom layer's."""
    return list(layer._flatten_layers(include_self=False, recursive=recursive))


def parameters_of(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's own weights that were created trainable, even if it is frozen now."""
    return list(layer._trainable_variables)


@contextmanager
def default_seed_generator(generator: keras.random.SeedGenerator) -> Iterator[None]:
    """Makes this thread's calls of keras.random without a seed draw from `generator`."""
    before = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, generator)
    try:
        yield
    finally:
        global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, before)


class LazySummaryWriter(tf.summary.SummaryWriter):
    """Creates the real writer when a summary is first traced. That one must flush by itself."""

    def __init__(self, create: Callable[[], tf.summary.SummaryWriter]) -> None:
        self._create = create

    @cached_property
    def _resource(self) -> tf.Tensor:
        with tf.init_scope():
            self._writer = self._create()
        return self._writer._resource

    def flush(self) -> None:
        """Adds no op to the step."""


def own_losses(layer: keras.Layer) -> list[Any]:
    """Returns the losses that this layer itself added in its last call, without its sublayers'."""
    return list(layer._get_own_losses())


class _ThreadLocalLosses(threading.local):
    """A list for each thread, with just the methods that a layer uses on its losses."""

    def __init__(self) -> None:
        self.extend = (losses := list[Any]()).extend
        self._losses = losses

    def __getitem__(self, index: Any) -> Any:
        return self._losses[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._losses[index] = value


def make_losses_thread_local(layer: keras.Layer) -> None:
    """Gives each replica, which is a thread, its own `layer.losses`.

    Replicas take turns at each synchronized batch norm, and would clear and count each other's.
    """
    vars(layer)["_losses"] = _ThreadLocalLosses()


def keras_mask_of(tensor: Any) -> tf.Tensor | None:
    """Returns the mask that a layer has attached to its output, if any."""
    return get_keras_mask(tensor)


def attach_keras_mask(tensor: Any, mask: tf.Tensor | None) -> None:
    if mask is not None:
        set_keras_mask(tensor, mask)


def names_of_loss_trackers(model: keras.Model) -> list[str]:
    """Returns the names of the metrics with which a compiled model averages its losses."""
    of_outputs = model._compile_loss.metrics if model._compile_loss else []
    return [each.name for each in (model._loss_tracker, *of_outputs)]


class KerasReduction(NamedTuple):
    """The values from which a Keras loss made its scalar."""

    weighted: tf.Tensor
    """Each value, times its sample weight and its mask."""
    counts: tf.Tensor | None
    """What each value adds to the divisor of the mean, if that is not 1."""
    is_sum: bool


_reduce, _scale = keras_loss.reduce_weighted_values, keras_loss.scale_loss_for_distribution
_recorders: list[object] = []


@contextmanager
def keras_reductions_recorded() -> Iterator[None]:
    """Records Keras losses for `keras_reduction_behind`, and does not divide them by replicas.

    The replicas' threads may enter and leave the block in any order.
    """
    _recorders.append(None)
    keras_loss.reduce_weighted_values = _reduce_and_record
    keras_loss.scale_loss_for_distribution = lambda value: value
    try:
        yield
    finally:
        _recorders.pop()
        if not _recorders:
            keras_loss.reduce_weighted_values = _reduce
            keras_loss.scale_loss_for_distribution = _scale


def keras_reduction_behind(scalar: tf.Tensor) -> KerasReduction | None:
    found: Callable[[], KerasReduction] | None = getattr(scalar, "keras_reduction", None)
    return found() if found else None


def _reduce_and_record(
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    scalar = _reduce(values, sample_weight, mask, reduction, dtype)
    if reduction in (None, "none") or not tf.is_symbolic_tensor(scalar):
        return scalar

    def parts() -> KerasReduction:
        weighted = _reduce(values, sample_weight, mask, "none", dtype)
        counted = sample_weight if reduction == "mean_with_sample_weight" else None
        if counted is None and mask is None:
            return KerasReduction(weighted, None, reduction == "sum")
        counts = _reduce(tf.ones_like(values), counted, mask, "none", dtype)
        given = tf.reduce_max([tf.size(each) for each in (counted, mask) if each is not None])
        if reduction == "mean_with_sample_weight":  # whose divisor is not broadcast to the values
            counts *= tf.cast(given / tf.size(counts), counts.dtype)
        return KerasReduction(weighted, tf.reshape(counts, tf.shape(weighted)), reduction == "sum")

    scalar = tf.identity(scalar)
    scalar.keras_reduction = parts
    return scalar


class Optimizer(keras.Optimizer):
    """A Keras optimizer whose private extension points have names of our own."""

    rate_factors: Callable[[list[Any]], list[float]] | None = None
    """If set, it gives each of the variables a factor for its learning rate."""

    def index_of(self, variable: Any) -> int:
        """Returns the index of `variable` among those that the optimizer was built for."""
        return int(self._get_variable_index(variable))

    def clip_by_global_norm(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        """Applies `global_clipnorm`. A subclass may override it."""
        return list(super()._clip_gradients(gradients))

    def rate_of_step(self, learning_rate: Any) -> Any:
        """Returns the rate for `update_step`, once in each step. A subclass may override it."""
        return learning_rate

    def _clip_gradients(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        if self.global_clipnorm:
            return self.clip_by_global_norm(gradients)
        return list(super()._clip_gradients(gradients))

    def _backend_update_step(self, gradients: Any, variables: Any, learning_rate: Any) -> None:
        rate = self.rate_of_step(learning_rate)
        if self.rate_factors is None:
            return super()._backend_update_step(gradients, variables, rate)
        factors = self.rate_factors(self._trainable_variables)
        for gradient, variable in zip(gradients, variables, strict=True):
            own = rate * factors[self.index_of(variable)]
            super()._backend_update_step([gradient], [variable], own)


def is_tracing_for_xla() -> bool:
    """Whether the ops that are being traced will be compiled by XLA, as on a TPU."""
    return tf.__internal__.get_enclosing_xla_context() is not None


@contextmanager
def op_seeds_kept() -> Iterator[None]:
    """Undoes the block's draws from the generator that seeds each new `shuffle` and random op."""
    generator = getattr(context.context(), "_rng", None)
    state = generator and generator.getstate()
    try:
        yield
    finally:
        if generator:
            generator.setstate(state)


def registered_kernels(op_type: str) -> list[Any]:
    """Returns an op's KernelDefs, for every kind of device that this TensorFlow was built for."""
    return list(kernels.get_registered_kernels_for_op(op_type).kernel)


def graph_of_function(caller: tf.Graph, name: str) -> tf.Graph:
    """Returns the graph of a function that an op in `caller` names."""
    return caller._get_function(name).graph


def parse_profile(content: bytes) -> Any:
    """Returns the XSpace message in a profiler's .xplane.pb file."""
    return xplane_pb2.XSpace.FromString(content)
