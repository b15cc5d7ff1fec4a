"""Saves the training state, in the background if asked to."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from official.utils.errors import Diverged
from official.utils.training.checkpoints import Checkpoints
from official.utils.training.clock import Clock
from official.utils.training.run_config import RunConfig
from official.utils.training.state import TrainState


class Saver:
    def __init__(
        self,
        state: TrainState,
        checkpoints: Checkpoints,
        config: RunConfig,
        *,
        writes: bool,
        clock: Clock,
    ) -> None:
        """Every worker checks what is to be saved, so that all stop together; one `writes`."""
        self._clock = clock
        self._state = state
        self._checkpoints = checkpoints
        self._config = config
        self._writes = writes
        self._pending: Future[None] | None = None
        self._saved_step = state.step
        self._saved_at = time.monotonic()
        self.seconds = 0.0
        """How long training has waited for checkpoints."""

    def is_overdue(self) -> bool:
        period = self._config.seconds_between_checkpoints
        return self._writes and period is not None and time.monotonic() - self._saved_at >= period

    def save(self) -> None:
        """Saves the present step, once. A state that is not finite never reaches the disk."""
        self.raise_if_diverged()
        step = self._state.step
        if step == self._saved_step:
            return
        self.wait()
        with self._timed():
            self._write(step)
        self._saved_step, self._saved_at = step, time.monotonic()

    def _write(self, step: int) -> None:
        values = self._state.snapshot()
        for name, value in values.items():
            is_bounded = value.dtype.kind == "f" and name not in self._state.unbounded
            if is_bounded and not np.isfinite(value).all():
                raise Diverged(step, name)
        if self._writes and self._config.use_async_checkpointing:
            pool = ThreadPoolExecutor(max_workers=1)
            self._pending = pool.submit(self._checkpoints.save, step, values)
            pool.shutdown(wait=False)
        elif self._writes:
            self._checkpoints.save(step, values)

    def wait(self) -> None:
        """Returns once the last save is on disk, or raises its error."""
        pending, self._pending = self._pending, None
        if pending:
            with self._timed():
                pending.result()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.monotonic()
        with self._clock.on("checkpoints"):
            yield
        self.seconds += time.monotonic() - start

    def raise_if_diverged(self) -> None:
        if step := int(self._state.diverged_at.numpy()):
            raise Diverged(step)
