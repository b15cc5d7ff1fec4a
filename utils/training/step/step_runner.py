"""Compiles a training step for an input, and runs it once or many times in each call."""

import abc
import logging
import os
import platform
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import tensorflow as tf

from official import _internals as internals
from official.utils.training.contract import ModeKeys
from official.utils.training.devices.cluster import Cluster, compiled
from official.utils.training.devices.feed import Batch, TrainingInput
from official.utils.training.devices.progress import PROGRESS
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.inspection.probe import ProbeRequest, ProbeResult, StepView
from official.utils.training.state.train_state import TrainState
from official.utils.training.step import onednn_workarounds

_log = logging.getLogger(__name__)

StepValues = dict[str, tf.Tensor]
"""The loss, the metrics and scalars, the learning rates and the gradient's norm of one step."""
_SECONDS_A_LOOP, _LONGEST_LOOP = 1.0, 100
"""The limits of a loop whose length is not set. Signals and timers wait for a loop's end."""


def is_eager(config: RunConfig) -> bool:
    return bool(config.run_eagerly or tf.config.functions_run_eagerly())


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` such that it runs op by op, as do the compiled functions that it calls."""

    def run(*arguments: Any) -> Any:
        before = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            with onednn_workarounds.avoiding_onednn_bugs():
                return function(*arguments)
        finally:
            tf.config.run_functions_eagerly(before)

    return run


@cache
def _suggest_onednn() -> None:
    is_undecided = "TF_ENABLE_ONEDNN_OPTS" not in os.environ and not internals.is_onednn_on()
    if is_undecided and platform.machine().lower() in ("x86_64", "amd64"):
        _log.warning("this CPU trains faster if Python is started with TF_ENABLE_ONEDNN_OPTS=1")


class StepRunner(abc.ABC):
    """Traces the step once for each kind of input, however often that input is opened again."""

    def __init__(self, cluster: Cluster, state: TrainState, config: RunConfig) -> None:
        self._cluster = cluster
        self._state = state
        self._config = config
        self.loop_length = config.iterations_per_loop or 1
        """The most steps that the next call of `run` should take."""
        is_on_cpu = cluster.devices[0].startswith("CPU")
        self._fits_loops_to_time = not config.iterations_per_loop and not is_on_cpu
        self._loops = self.loop_length > 1 or self._fits_loops_to_time
        self._input_kind: tuple[Any, ...] = ()
        self._traced: Any = None
        self._traced_loop: Any = None
        self._traced_probes: dict[ProbeRequest, Any] = {}
        self._traced_statistics: Any = None
        self.waited = 0.0
        """The seconds that the last call spent waiting for its input."""

    @abc.abstractmethod
    def step(self, batch: Batch) -> StepValues:
        """Trains on one batch, which is spread over the replicas."""

    @abc.abstractmethod
    def probe(self, request: ProbeRequest, batch: Batch) -> ProbeResult:
        """Computes the requested tensors of a step on `batch`, and changes no variable."""

    def run(self, iterator: TrainingInput, count: int) -> tuple[int, StepValues]:
        """Takes `count` steps, or fewer if the input ends. Returns how many, and the last values.

        It does not wait for the device to finish them.
        """
        if not self._loops or is_eager(self._config):
            done, values = 0, {}
            while done < count and (batch := self.next_batch(iterator)) is not None:
                done, values = done + 1, self.run_on(batch)
            return done, values
        self._trace_for(iterator)
        # Pass bare handles, since tf.function would trace again for each distributed iterator.
        handles = tf.nest.flatten(iterator.iterator, expand_composites=True)
        self._traced_loop = self._traced_loop or self._trace_loop(iterator, handles)
        start = time.monotonic()
        done, values, waited = self._traced_loop(tf.constant(count), *handles)
        self.waited = float(waited)
        if self._fits_loops_to_time:  # They grow by degrees, since the device may lag behind.
            fitting = int(int(done) * _SECONDS_A_LOOP / (time.monotonic() - start))
            if self._cluster.size > 1:  # Workers must cut their calls alike, whatever their clocks.
                fitting = _LONGEST_LOOP
            self.loop_length = max(1, min(fitting, 2 * self.loop_length, _LONGEST_LOOP))
        return int(done), values

    def next_batch(self, iterator: TrainingInput) -> Batch | None:
        """Returns the next batch for `run_on` and `view`, or None if the input has ended."""
        self._trace_for(iterator)
        start = time.monotonic()
        batch = next(iterator, None)
        self.waited = time.monotonic() - start
        return batch

    def run_on(self, batch: Batch) -> StepValues:
        """Takes one step."""
        return self._traced(batch)

    def view(self, batch: Batch, step: int) -> StepView:
        """Returns the hooks' view of the step that is about to run on `batch`."""
        _, expand, *_ = kind = self._input_kind

        def probe(request: ProbeRequest) -> ProbeResult:
            if request not in self._traced_probes:
                self._traced_probes[request] = self._trace(partial(self.probe, request), kind)
            return self._traced_probes[request](batch)

        def batches() -> tuple[Batch, ...]:
            own = self._cluster.strategy.experimental_local_results(batch)
            return tuple(each.expanded_by(expand) for each in own)

        return StepView(ModeKeys.TRAIN, step, self._state, self._cluster, batches, probe)

    def _trace_for(self, iterator: TrainingInput) -> None:
        of_input = (iterator.element_spec, iterator.expand, iterator.is_endless, iterator.is_full)
        if (kind := (*of_input, is_eager(self._config))) != self._input_kind:
            if self._cluster.devices[0].startswith("CPU"):
                _suggest_onednn()
            self._traced = self._trace(self.step, kind)
            self._input_kind, self._traced_loop, self._traced_probes = kind, None, {}
            self._traced_statistics = None

    def _trace(self, function: Callable[[Batch], Any], input_kind: tuple[Any, ...]) -> Any:
        spec, expand, _, is_full, runs_eagerly = input_kind

        def received(own: Batch) -> Batch:
            # A constant mask spares the step the masking, and an all-reduce to count its examples.
            mask = tf.constant(1.0, shape=own.mask.shape) if is_full else own.mask
            return own.expanded_by(expand)._replace(mask=mask)

        def on_sent_batch(batch: Batch) -> Any:
            return function(self._cluster.strategy.run(received, (batch,)))

        if runs_eagerly:
            return eagerly(on_sent_batch)
        with internals.constant_collective_keys(), onednn_workarounds.avoiding_onednn_bugs():
            return compiled(on_sent_batch).get_concrete_function(spec)

    def _trace_loop(self, source: TrainingInput, handles: list[tf.Tensor]) -> Any:
        structure, is_endless = tf.type_spec_from_value(source.iterator), source.is_endless
        zeros = dict.fromkeys(self._traced.structured_outputs, 0.0)

        def loop(count: tf.Tensor, *handles: tf.Tensor) -> tuple[tf.Tensor, StepValues, tf.Tensor]:
            iterator = tf.nest.pack_sequence_as(structure, list(handles), expand_composites=True)

            def body(done: tf.Tensor, _: tf.Tensor, values: StepValues, waited: tf.Tensor) -> Any:
                with tf.control_dependencies([done]):
                    start = tf.timestamp()
                with tf.control_dependencies([start]):
                    get_next = iterator.get_next if is_endless else iterator.get_next_as_optional
                    batch = PROGRESS.reading(get_next)
                with tf.control_dependencies(tf.nest.flatten(batch, expand_composites=True)):
                    waited += tf.timestamp() - start
                with tf.control_dependencies([waited]):
                    if is_endless:
                        return done + 1, True, self._traced(batch), waited
                    return tf.cond(
                        batch.has_value(),
                        lambda: (done + 1, True, self._traced(batch.get_value()), waited),
                        lambda: (done, False, values, waited),
                    )

            done, _, values, waited = tf.while_loop(
                lambda done, more, *_: more & (done < count),
                body,
                (0, True, zeros, tf.zeros([], tf.float64)),
                parallel_iterations=1,
            )
            return done, values, waited

        with internals.constant_collective_keys():
            return compiled(loop).get_concrete_function(tf.TensorSpec([], tf.int32), *handles)
