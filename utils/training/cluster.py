"""This process's place among the workers, and the few things that they must agree on."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy
import tensorflow as tf

from official import _internals as internals
from official.utils.errors import FolderInUse, InputError, StorageError
from official.utils.training import rows

Arrays = dict[str, np.ndarray]
_MESSAGE_BYTES = 2**24
"""A gather takes this much on each device, for each replica."""
_MOST_FLAGS = 8
_OVER_THE_RING = tf.distribute.experimental.CommunicationOptions(
    implementation=tf.distribute.experimental.CommunicationImplementation.RING
)
"""For the workers' messages, which start and end on the host and gain nothing from NCCL."""


def compiled(function: Callable[..., Any], *, jit_compile: bool | None = None) -> Any:
    """A tf.function without AutoGraph. It has a plain name, since a TPU refuses `<lambda>`."""

    def compiled_function(*arguments: Any) -> Any:
        return function(*arguments)

    return tf.function(compiled_function, jit_compile=jit_compile, autograph=False)


def sum_over_replicas(values: Any) -> Any:
    """Sums a structure of tensors over all replicas, packed into one all-reduce for each dtype.

    Sparse gradients stay as they are, for `slices.from_all_replicas`.
    """
    replica = tf.distribute.get_replica_context()
    if replica.num_replicas_in_sync == 1:
        return values
    flat = tf.nest.flatten(values)
    dense = [place for place, each in enumerate(flat) if not isinstance(each, tf.IndexedSlices)]
    for dtype in dict.fromkeys(flat[place].dtype for place in dense):
        places = [place for place in dense if flat[place].dtype == dtype]
        # The identity gives each this replica's device: what leaves a loop or a call has none.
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
    """A single process is a cluster of one. Every worker must make the same calls, in order."""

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
        """This worker's, as "CPU:0" or "GPU:1"."""
        specs = map(tf.DeviceSpec.from_string, self.strategy.extended.worker_devices)
        return [f"{spec.device_type}:{spec.device_index or 0}" for spec in specs]

    def unstack(self, stacked: Any) -> Any:
        """Gives each of this worker's replicas its row of every tensor."""
        return self.per_replica(
            lambda row: rows.each_tensor(lambda each: rows.at(each, row), stacked)
        )

    def per_replica(self, value_fn: Callable[[int], Any]) -> Any:
        """`value_fn(i)` for the i-th replica of this worker, as an argument for strategy.run."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: value_fn(context.replica_id_in_sync_group - self.first_replica)
        )

    def gather(self, message: bytes) -> list[bytes]:
        """Every worker's message, in the workers' order."""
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
        """For each flag, whether some worker has raised it."""
        if self.size == 1:
            return list(flags)
        raised = np.pad(np.array(flags, np.float32), (0, _MOST_FLAGS - len(flags)))
        return [bool(count) for count in self._count(tf.constant(raised)).numpy()[: len(flags)]]

    def on_chief(self, function: Callable[[], Any]) -> Any:
        """Runs `function` on the chief alone. All get its result, which is JSON, or its error."""
        if self.size == 1:
            return function()
        errors = {error.__name__: error for error in (FolderInUse, InputError, StorageError)}
        try:
            outcome = {"result": function() if self.is_chief else None}
        except (InputError, StorageError) as error:
            kind = next(name for name, each in errors.items() if isinstance(error, each))
            outcome = {"error": kind, "message": str(error)}
        outcome = json.loads(self.gather(json.dumps(outcome).encode())[0])
        if "error" in outcome:
            raise errors[outcome["error"]](outcome["message"])
        return outcome["result"]

    def arrays_from_chief(self, read: Callable[[], Arrays]) -> Arrays:
        """Runs `read` on the chief alone, so that workers need no shared folder."""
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
        """One all-reduce, traced once, since training polls with it every few steps."""
        with internals.constant_collective_keys():
            return self._collective(
                lambda replica, flags: replica.all_reduce("SUM", flags, _OVER_THE_RING),
                tf.TensorSpec([_MOST_FLAGS]),
            )

    @functools.cached_property
    def _concatenate(self) -> Callable[[Any], tf.Tensor]:
        """Joins the workers' vectors of words, which may differ in length."""

        def concatenate(replica: Any, words: tf.Tensor) -> tf.Tensor:
            speaks = tf.equal(replica.replica_id_in_sync_group, self.first_replica)
            own = words[: tf.size(words) * tf.cast(speaks, tf.int32)]
            return replica.all_gather(own, 0, _OVER_THE_RING)

        return self._collective(concatenate, tf.TensorSpec([None], tf.int32))

    def _collective(self, function: Callable[[Any, tf.Tensor], tf.Tensor], spec: Any) -> Any:
        """Traces `function(replica context, tensor)`, whose result is the same on each replica."""

        def on_replica(tensor: tf.Tensor) -> tf.Tensor:
            return function(tf.distribute.get_replica_context(), tf.identity(tensor))

        def on_all(tensor: tf.Tensor) -> tf.Tensor:
            results = self.strategy.run(on_replica, (tensor,))
            return self.strategy.experimental_local_results(results)[0]

        return compiled(on_all).get_concrete_function(spec)
