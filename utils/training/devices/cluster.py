"""Describes the workers and replicas of a run, and lets the workers exchange messages."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy
import tensorflow as tf

from official import _internals as internals
from official.utils.errors import FolderInUse, InputError, StorageError
from official.utils.kernels import rewriting
from official.utils.training.devices import rows
from official.utils.training.devices.progress import PROGRESS, REACHED_SUM

Arrays = dict[str, np.ndarray]
_MESSAGE_BYTES = 2**24
"""The size of one message. A gather needs this much memory per replica on each device."""
_MAX_FLAGS = 8
_RING = tf.distribute.experimental.CommunicationOptions(
    implementation=tf.distribute.experimental.CommunicationImplementation.RING
)
"""The workers' messages start and end on the host, so NCCL would not speed them up."""


def compiled(function: Callable[..., Any], *, jit_compile: bool | None = None) -> Any:
    """Wraps `function` in a named tf.function without AutoGraph. A TPU refuses `<lambda>`.

    Its ops on a CPU get the compiled kernels, so it can be neither differentiated nor exported.
    """

    def compiled_function(*arguments: Any) -> Any:
        with PROGRESS.doing("tracing"):
            results = function(*arguments)
            return results if jit_compile else rewriting.rewritten(results)

    return tf.function(compiled_function, jit_compile=jit_compile, autograph=False)


def sum_over_replicas(values: Any) -> Any:
    """Sums a structure of tensors over all replicas, packed into one all-reduce for each dtype.

    Sparse gradients stay as they are, for `slices.gather_from_replicas`.
    """
    replica = tf.distribute.get_replica_context()
    if replica.num_replicas_in_sync == 1:
        return values
    flat = tf.nest.flatten(values)
    dense = [place for place, each in enumerate(flat) if not isinstance(each, tf.IndexedSlices)]
    PROGRESS.mark(REACHED_SUM, after=flat)
    for dtype in dict.fromkeys(flat[place].dtype for place in dense):
        places = [place for place in dense if flat[place].dtype == dtype]
        # tf.identity puts each tensor on this replica's device. Outputs of loops have no device.
        totals = replica.all_reduce("SUM", [tf.identity(flat[place]) for place in places])
        for place, total in zip(places, totals, strict=True):
            flat[place] = total
    return tf.nest.pack_sequence_as(values, flat)


def require_two_equal_groups(replicas: int) -> None:
    """Refuses hierarchical_copy where TensorFlow would silently drop a replica's gradients."""
    if replicas % 2 and replicas > 1:
        raise InputError(
            "all_reduce_alg hierarchical_copy adds up two equal groups of devices, so it needs an "
            f"even number of them, and this run has {replicas}. Use the default reduction"
        )


class Cluster:
    """The workers of a run, which may be just one. All must make the same calls in one order."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        internals.give_own_collective_keys(strategy)
        self.strategy = strategy
        self.replicas: int = strategy.num_replicas_in_sync
        if isinstance(internals.reduction_of(strategy), tf.distribute.HierarchicalCopyAllReduce):
            require_two_equal_groups(self.replicas)
        self.local_replicas = len(strategy.extended.worker_devices)
        self.size = self.replicas // self.local_replicas
        ids = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.first_replica = int(strategy.experimental_local_results(ids)[0])
        self.index = self.first_replica // self.local_replicas
        self.is_chief = self.index == 0

    @property
    def devices(self) -> list[str]:
        """The names of this worker's devices, such as "CPU:0" or "GPU:1"."""
        specs = map(tf.DeviceSpec.from_string, self.strategy.extended.worker_devices)
        return [f"{spec.device_type}:{spec.device_index or 0}" for spec in specs]

    def unstack(self, stacked: Any) -> Any:
        """Gives each of this worker's replicas its row of every tensor."""
        return self.per_replica(
            lambda row: rows.each_tensor(lambda each: rows.select(each, row), stacked)
        )

    def per_replica(self, value_fn: Callable[[int], Any]) -> Any:
        """Builds an argument for strategy.run that gives `value_fn(i)` to local replica i."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: value_fn(context.replica_id_in_sync_group - self.first_replica)
        )

    def gather(self, message: bytes) -> list[bytes]:
        """Sends `message` to all workers, and returns every worker's message in order."""
        if self.size == 1:
            return [message]
        # Collectives take neither strings nor bytes: send the length, then 32-bit words.
        words = np.frombuffer(message + bytes(-len(message) % 4), np.int32)
        lengths = self._concatenate(tf.constant([len(message)])).numpy().astype(np.int64)
        joined = self._concatenate(tf.constant(words)).numpy()
        starts = np.cumsum([0, *(lengths + -lengths % 4)])
        content = joined.tobytes()
        return [content[start : start + n] for start, n in zip(starts, lengths, strict=False)]

    def any(self, *flags: bool) -> list[bool]:
        """Returns, for each flag, whether it is true on any worker."""
        if self.size == 1:
            return list(flags)
        raised = np.pad(np.array(flags, np.float32), (0, _MAX_FLAGS - len(flags)))
        return [bool(count) for count in self._count(tf.constant(raised)).numpy()[: len(flags)]]

    def on_chief(self, function: Callable[[], Any]) -> Any:
        """Runs `function` on the chief only. Every worker gets its JSON result, or its error."""
        if self.size == 1:
            return function()
        errors = {error.__name__: error for error in (FolderInUse, InputError, StorageError)}
        try:
            with PROGRESS.doing("other"):
                outcome = {"result": function() if self.is_chief else None}
        except (InputError, StorageError) as error:
            kind = next(name for name, each in errors.items() if isinstance(error, each))
            outcome = {"error": kind, "message": str(error)}
        outcome = json.loads(self.gather(json.dumps(outcome).encode())[0])
        if "error" in outcome:
            raise errors[outcome["error"]](outcome["message"])
        return outcome["result"]

    def arrays_from_chief(self, read: Callable[[], Arrays]) -> Arrays:
        """Runs `read` on the chief and sends its arrays to all, so no shared folder is needed."""
        if self.size == 1:
            return read()
        held: list[bytes] = []
        self.on_chief(lambda: held.append(safetensors.numpy.save(read())))
        content = b"".join(held)
        starts = range(0, self.on_chief(lambda: len(content)), _MESSAGE_BYTES)
        parts = (self.gather(content[start : start + _MESSAGE_BYTES])[0] for start in starts)
        return safetensors.numpy.load(b"".join(parts))

    @functools.cached_property
    def _count(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """Sums flags over the replicas. It is traced once, since training calls it often."""
        with internals.constant_collective_keys():
            return self._collective(
                lambda replica, flags: replica.all_reduce("SUM", flags, _RING),
                tf.TensorSpec([_MAX_FLAGS]),
            )

    @functools.cached_property
    def _concatenate(self) -> Callable[[Any], tf.Tensor]:
        """Concatenates the workers' int32 vectors, which may differ in length."""

        def concatenate(replica: Any, words: tf.Tensor) -> tf.Tensor:
            is_sender = tf.equal(replica.replica_id_in_sync_group, self.first_replica)
            own = words[: tf.size(words) * tf.cast(is_sender, tf.int32)]
            return replica.all_gather(own, 0, _RING)

        return self._collective(concatenate, tf.TensorSpec([None], tf.int32))

    def _collective(self, function: Callable[[Any, tf.Tensor], tf.Tensor], spec: Any) -> Any:
        """Traces `function(replica context, tensor)`, whose result is the same on each replica."""

        def on_replica(tensor: tf.Tensor) -> tf.Tensor:
            return function(tf.distribute.get_replica_context(), tf.identity(tensor))

        def on_all(tensor: tf.Tensor) -> tf.Tensor:
            results = self.strategy.run(on_replica, (tensor,))
            return self.strategy.experimental_local_results(results)[0]

        return PROGRESS.doing("exchange")(compiled(on_all).get_concrete_function(spec))
