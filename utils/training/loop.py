"""The Python loop around the compiled step. It calls hooks, saves, and decides when to stop."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from official.utils.errors import Diverged, Preempted
from official.utils.training.devices.cluster import Cluster
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.hooks import Hooks, Pace, StepReport
from official.utils.training.state.clock import Clock
from official.utils.training.state.saver import Saver
from official.utils.training.state.train_state import TrainState
from official.utils.training.step.train_step import StepValues, TrainStep

SECONDS_BETWEEN_POLLS = 1.0
STEPS_BETWEEN_CLUSTER_POLLS = 10


@dataclass(kw_only=True)
class TrainLoop:
    """Runs training steps. `Estimator.training` creates it."""

    state: TrainState
    train_step: TrainStep
    open_input: Callable[[int], Any]
    recompute_batch_norm: Callable[[], None] | None
    saver: Saver
    hooks: Hooks
    cluster: Cluster
    config: RunConfig
    stop_request: threading.Event
    clock: Clock

    def __post_init__(self) -> None:
        self.step = self.state.step
        self.last_report: StepReport | None = None
        self.stopped_by: str | None = None
        """The hook that has stopped the run. Every worker learns of it at the same step."""
        self.on_stop: Callable[[], object] = lambda: None
        """Called at that moment, which is before the step is saved."""
        self._iterator: Any = None
        self._polled_at = time.monotonic()
        self._pace = Pace()
        self._timed_from: Pace | None = None
        self._cluster_period = max(
            STEPS_BETWEEN_CLUSTER_POLLS, self.config.iterations_per_loop or 1
        )
        # Workers that cut their calls at different steps would wait for each other for ever.
        self._hook_periods = self.cluster.on_chief(lambda: self.hooks.periods)

    def run_until(self, target: int | None) -> bool:
        """Trains to step `target`, or until a hook stops the run, and saves.

        Returns False if the input ended first. In that case the next call opens the input again.
        """
        started = time.monotonic()
        with self.clock.on(self._phase("input")):
            self._iterator = self._iterator or self.open_input(self.step)
        self._timed_from = self._now() if self.last_report else None
        try:
            while self._iterator and not self.stopped_by and (target is None or self.step < target):
                with self.clock.on(self._phase("compute")):
                    self._advance(target)
            self.heed_hooks()
            self._save()
        except Exception as error:
            if self._can_save_after(error):
                self.step = self.state.step
                self._save(is_urgent=self.step != target)
            raise
        finally:
            self.clock.training_seconds += time.monotonic() - started
            self._pace, self._timed_from = self.pace(), None
        return self._iterator is not None or bool(self.stopped_by)

    def heed_hooks(self) -> None:
        """Stops the run if a hook has asked for that. All workers call it at the same step."""
        if not self.stopped_by and self.cluster.any(bool(self.hooks.stopped_by))[0]:
            self.stopped_by = self.cluster.on_chief(lambda: self.hooks.stopped_by or "a hook")
            self.on_stop()

    def close_input(self) -> None:
        """Frees the training input. A later call of `run_until` would open it again."""
        if self._iterator:
            self._iterator.close()
        self._iterator = None

    def _save(self, *, is_urgent: bool = False) -> None:
        """Only an urgent checkpoint, which no evaluation is due for, keeps moving statistics."""
        if self.recompute_batch_norm and not is_urgent and self.step != self.saver.saved_step:
            self.saver.raise_if_diverged()
            started = time.monotonic()
            with self.clock.on("evaluation"):
                self.recompute_batch_norm()
            if self._timed_from:  # the pace is that of training alone
                self._timed_from += Pace(0, time.monotonic() - started)
        self.saver.save()

    def _can_save_after(self, error: Exception) -> bool:
        """Whether the variables still hold a finished step, and so can be saved.

        They do after an error in a hook or in the input. An error inside the step may have come
        after some variables were updated and before others were.
        """
        if isinstance(error, tf.errors.OpError):
            return "IteratorGetNext" in error.message
        return not isinstance(error, Diverged)

    def pace(self) -> Pace:
        """Returns the examples trained so far and the seconds that they took."""
        return self._pace + (self._now() - self._timed_from if self._timed_from else Pace())

    def _now(self) -> Pace:
        return Pace(int(self.state.examples.numpy()), time.monotonic())

    def _phase(self, usual: str) -> str:
        return usual if self.last_report else "startup"

    def _advance(self, target: int | None) -> None:
        watched = self.hooks.next_watched(self.step)
        try:
            if watched == self.step:
                count, (done, values) = 1, self._watched_step()
            else:
                count = self._steps_to_next_event(target, watched)
                done, values = self.train_step.run(self._iterator, count)
        except tf.errors.FailedPreconditionError as error:
            # tf.data assumes that a repeated dataset is infinite, but it ends after an empty pass.
            if "infinite number of elements" not in error.message:
                raise
            self.step, self._iterator = self.state.step, None
            return
        if self.last_report:
            self.clock.move(self.train_step.waited, "compute", "input")
        if done < count:
            self._iterator = None
        if not done:
            return
        self._timed_from = self._timed_from or self._now()  # which leaves out the first, slow call
        self.step += done
        self.last_report = StepReport(self.step, values, self.pace)
        self.hooks.after_step(self.last_report)
        stop, overdue, is_asked_to_end = self._poll()
        if is_asked_to_end:
            self.heed_hooks()
        period = self.config.save_checkpoints_steps
        if stop or overdue or (period and self.step % period == 0):
            self._save(is_urgent=stop and self.step != target and not self.stopped_by)
        if stop:
            raise Preempted(self.step)

    def _watched_step(self) -> tuple[int, StepValues]:
        batch = self.train_step.next_batch(self._iterator)
        if batch is None:
            return 0, {}
        view = self.train_step.view(batch, self.step)
        with self.clock.on("watching"), self.hooks.watch(view):
            with self.clock.on(self._phase("compute")):
                values = self.train_step.run_on(batch)
            view.values = lambda: values
        return 1, values

    def _steps_to_next_event(self, *stops: int | None) -> int:
        periods = [*self._hook_periods, self.config.save_checkpoints_steps]
        periods += [self._cluster_period] if self.cluster.size > 1 else []
        distances = [period - self.step % period for period in periods if period]
        distances += [stop - self.step for stop in stops if stop is not None]
        limit = self.train_step.loop_length
        return min(limit if self.last_report else 1, *distances, 2**30)

    def _poll(self) -> list[bool]:
        """Returns whether a signal has come, whether to save, and whether a hook asks to stop.

        It also checks for divergence now and then. Workers must decide alike, so they poll at
        fixed steps rather than on a timer.
        """
        if self.cluster.size > 1:
            if self.step % self._cluster_period:
                return [False, False, False]
            self.saver.raise_if_diverged()
        elif time.monotonic() - self._polled_at >= SECONDS_BETWEEN_POLLS:
            self._polled_at = time.monotonic()
            self.saver.raise_if_diverged()
        flags = self.stop_request.is_set(), self.saver.is_overdue(), bool(self.hooks.stopped_by)
        return self.cluster.any(*flags)
