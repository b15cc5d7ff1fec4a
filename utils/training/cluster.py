"""This process's place among the workers, and the few things that they must agree on."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy
import tensorflow as tf

from official.utils.errors import FolderInUse, InputError, StorageError

Arrays = dict[str, np.ndarray]
_MESSAGE_BYTES = 2**24
"""A gather takes this much on each device, for each replica."""


class Cluster:
    """A single process is a cluster of one. Every worker must make the same calls, in order."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.replicas: int = strategy.num_replicas_in_sync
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

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].startswith("CPU")

    def unstack(self, stacked: Any) -> Any:
        """Gives each of this worker's replicas its row of every tensor."""
        return self.per_replica(lambda row: tf.nest.map_structure(lambda each: each[row], stacked))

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
        lengths, joined = self._concatenate(np.array([len(message)])), self._concatenate(words)
        starts = np.cumsum([0, *(lengths + -lengths % 4)])
        content = joined.tobytes()
        return [content[start : start + n] for start, n in zip(starts, lengths, strict=False)]

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some worker has raised it."""
        return [any(column) for column in zip(*self.gather(bytes(flags)), strict=True)]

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

    def _concatenate(self, values: np.ndarray) -> np.ndarray:
        local = self.per_replica(lambda index: tf.constant(values[:0] if index else values))
        return np.asarray(self.strategy.gather(local, axis=0))
