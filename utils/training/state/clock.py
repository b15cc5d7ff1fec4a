"""Measures how much of a run's time goes to input, compute, evaluation and so on."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from official.utils.training.devices.progress import PROGRESS

_log = logging.getLogger(__name__)

PHASES = {
    "startup": "start-up and tracing",
    "input": "waiting for input",
    "compute": "compute",
    "evaluation": "evaluation",
    "checkpoints": "checkpoints",
    "watching": "capture and profiling",
    "other": "export and the rest",
}
INPUT_BOUND_SHARE = 0.25
_MIN_INPUT_BOUND_SECONDS = 0.5


class Clock:
    """Adds elapsed time to the innermost open phase, or else to "startup" and later to "other"."""

    def __init__(self, started: float | None = None) -> None:
        """`started` is an earlier `time.monotonic()`, if the run began before this call."""
        self._counted_until = time.monotonic() if started is None else started
        self._open = ["startup"]
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.training_seconds = 0.0

    @contextmanager
    def on(self, phase: str) -> Iterator[None]:
        self._add_elapsed()
        self._open.append(phase)
        try:
            with PROGRESS.doing(phase):
                yield
        finally:
            self._add_elapsed()
            self._open.pop()
            self._open[0] = "other"

    def move(self, seconds: float, source: str, target: str) -> None:
        """Moves time that was measured during the phase `source` to the phase `target`."""
        self.seconds[source] -= seconds
        self.seconds[target] += seconds

    def report(self) -> dict[str, Any]:
        """Logs the seconds of each phase so far, and returns them in the form of result.json."""
        self._add_elapsed()
        seconds = self.seconds
        total, stepping = sum(seconds.values()), seconds["input"] + seconds["compute"]
        shown = (f"{PHASES[name]} {each:.1f} s" for name, each in seconds.items() if each)
        _log.info("Time: %s", ", ".join(shown))
        _log.info("Train End-to-End: %.2f seconds", self.training_seconds)
        _log.info("Total End-to-End: %.2f seconds", total)
        input_bound = seconds["input"] > max(INPUT_BOUND_SHARE * stepping, _MIN_INPUT_BOUND_SECONDS)
        if input_bound:
            _log.info(
                "This run is input-bound: its steps spent %.0f%% of their time waiting for "
                "batches. official.utils.tuning.optimize_input_fn may help.",
                100 * seconds["input"] / stepping,
            )
        return seconds | {
            "train_end_to_end": self.training_seconds,
            "total_end_to_end": total,
            "input_bound": input_bound,
        }

    def _add_elapsed(self) -> None:
        now = time.monotonic()
        self.seconds[self._open[-1]] += now - self._counted_until
        self._counted_until = now
