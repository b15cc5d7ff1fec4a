"""Shows the loss, learning rate, speed and time left: as a bar on a terminal, or else as lines."""

import logging
import re
import sys
import time

from tqdm import tqdm

from official.utils.training.hooks import Hook, RunInfo, StepReport

_log = logging.getLogger(__name__)

_RATE = re.compile(r"(.+_)?learning_rate(_\d+)?")


def for_console(every_n_steps: int | None, end_step: int) -> Hook:
    """Returns the hook that suits standard error: a bar on a terminal, and otherwise lines."""
    has_bar = sys.stderr.isatty() and _log.isEnabledFor(logging.INFO)
    return ProgressBar(end_step) if has_bar else ProgressLines(every_n_steps, end_step)


class ProgressLines(Hook):
    def __init__(self, every_n_steps: int | None, end_step: int | None = None) -> None:
        self.every_n_steps = every_n_steps
        self._end_step = end_step
        self._start = (0, 0.0)

    def begin(self, run: RunInfo) -> None:
        self._start = (run.start_step, time.monotonic())

    def after_step(self, report: StepReport) -> None:
        if not self.every_n_steps:
            return
        if self._end_step is None:
            _log.info("step %d: %s", report.step, _status(report))
            return
        step, started = self._start
        left = (time.monotonic() - started) / (report.step - step) * (self._end_step - report.step)
        clock = tqdm.format_interval(left)
        _log.info("step %d/%d: %s, %s left", report.step, self._end_step, _status(report), clock)

    def end(self, report: StepReport | None) -> None:
        """An Estimator's `train` has no evaluation to end with, so its last step is shown."""
        if report and self._end_step is None and report.step % (self.every_n_steps or 1):
            self.after_step(report)


class ProgressBar(Hook):
    every_n_steps = None
    _SECONDS_BETWEEN_UPDATES = 0.5

    def __init__(self, end_step: int) -> None:
        self._end_step = end_step
        self._bar: tqdm | None = None
        self._updated_at = 0.0

    def after_step(self, report: StepReport) -> None:
        if time.monotonic() - self._updated_at < self._SECONDS_BETWEEN_UPDATES:
            return
        self._updated_at = time.monotonic()
        if self._bar is None:
            self._bar = tqdm(
                total=self._end_step,
                initial=report.step,
                leave=False,
                dynamic_ncols=True,
                smoothing=0,
                bar_format="step {n}/{total} |{bar}| {desc}, {remaining} left",
            )
        self._bar.set_description_str(_status(report), refresh=False)
        self._bar.update(report.step - self._bar.n)

    def end(self, report: StepReport | None) -> None:
        if self._bar is not None:
            self._bar.close()


def format_score(value: float) -> str:
    """Writes four decimals, or three significant digits where those would show fewer."""
    return f"{value:#.3g}" if 0 < abs(value) < 0.01 else f"{value:.4f}"


def _status(report: StepReport) -> str:
    """With several optimizers, it has the rate of each."""
    rates = [f"{value:.3g}" for name, value in report.values.items() if _RATE.fullmatch(name)]
    parts, speed = [f"loss {format_score(report.values['loss'])}"], report.pace.examples_per_sec
    parts += [f"learning rate {' and '.join(dict.fromkeys(rates))}"] if rates else []
    return ", ".join(parts + ([f"{speed:,.1f} examples/s"] if speed else []))
