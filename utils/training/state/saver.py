"""Saves the training state, in the background if asked to."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from official.utils.errors import Diverged
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.state.clock import Clock
from official.utils.training.state.train_state import TrainState
from official.utils.training.weights.checkpoints import Checkpoints


@dataclass
class Saver:
    """Every worker checks the state, so that all stop together, but only one writes it."""

    state: TrainState
    checkpoints: Checkpoints
    config: RunConfig
    writes: bool
    clock: Clock

    def __post_init__(self) -> None:
        self._pending: Future[None] | None = None
        self.saved_step, self._saved_at = self.state.step, time.monotonic()

    @property
    def seconds(self) -> float:
        """How long training has waited for checkpoints."""
        return self.clock.seconds["checkpoints"]

    def is_overdue(self) -> bool:
        period = self.config.seconds_between_checkpoints
        return self.writes and period is not None and time.monotonic() - self._saved_at >= period

    def save(self) -> None:
        """Saves the current step unless it is saved already. Raises Diverged on a NaN or inf."""
        self.raise_if_diverged()
        step = self.state.step
        if step == self.saved_step:
            return
        self.wait()
        with self.clock.on("checkpoints"):
            self._write(step)
        self.saved_step, self._saved_at = step, time.monotonic()

    def _write(self, step: int) -> None:
        values = self.state.tensors()
        for name, tensor in values.items():
            value = np.asarray(tensor)
            must_be_finite = value.dtype.kind == "f" and name not in self.state.may_be_infinite
            if must_be_finite and not np.isfinite(value).all():
                raise Diverged(step, name)
        if self.writes and self.config.use_async_checkpointing:
            pool = ThreadPoolExecutor(max_workers=1)
            self._pending = pool.submit(self.checkpoints.save, step, values)
            pool.shutdown(wait=False)
        elif self.writes:
            self.checkpoints.save(step, values)

    def wait(self) -> None:
        """Returns once the last save is on disk, or raises its error."""
        pending, self._pending = self._pending, None
        if pending:
            with self.clock.on("checkpoints"):
                pending.result()

    def raise_if_diverged(self) -> None:
        if step := int(self.state.diverged_at.numpy()):
            raise Diverged(step)
