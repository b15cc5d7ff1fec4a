"""Defines training hooks under the names that tf.estimator and tensorflow/models gave them."""

import logging
import time
from collections.abc import Iterable, Mapping

from official.utils.errors import InputError
from official.utils.logs.logger import BaseBenchmarkLogger
from official.utils.training.hooks import Hook, Pace, RunInfo, StepReport
from official.utils.tuning.profiler import StepProfiler

_log = logging.getLogger(__name__)

Tensors = Iterable[str] | Mapping[str, str] | None


class LoggingTensorHook(Hook):
    """Prints values of the training step, every so many steps or seconds.

    `tensors` lists names, or maps tags to names: `loss`, `learning_rate` or a metric, with or
    without `train_` before it. None means all of them.
    """

    def __init__(
        self,
        tensors: Tensors = None,
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
    ) -> None:
        cadences = [each for each in (every_n_iter, every_n_secs) if each is not None]
        if len(cadences) > 1 or (cadences[0] <= 0 if cadences else not at_end):
            raise ValueError("set exactly one of every_n_iter and every_n_secs, to a value above 0")
        if tensors is not None and not isinstance(tensors, Mapping):
            tensors = {name: name for name in tensors}
        self.every_n_steps = every_n_iter
        self._tensors = tensors
        self._every_n_secs = every_n_secs
        self._at_end = at_end
        self._logged_at: float | None = None
        self._logged_step: int | None = None

    def begin(self, run: RunInfo) -> None:
        self._logged_at = self._logged_step = None

    def after_step(self, report: StepReport) -> None:
        since = time.monotonic() - self._logged_at if self._logged_at else float("inf")
        if self.every_n_steps or (self._every_n_secs and since >= self._every_n_secs):
            self._report(report)

    def end(self, report: StepReport | None) -> None:
        if self._at_end and report and report.step != self._logged_step:
            self._report(report)

    def _report(self, report: StepReport) -> None:
        self._logged_at, self._logged_step = time.monotonic(), report.step
        values = report.values
        if self._tensors is None:
            tagged = {("train_" + k if "accuracy" in k else k): v for k, v in values.items()}
        else:
            known = {f"train_{name}": value for name, value in values.items()} | values
            if unknown := [name for name in self._tensors.values() if name not in known]:
                raise InputError(f"a hook asks for {unknown[0]!r}; a step has {sorted(values)}")
            tagged = {tag: known[name] for tag, name in self._tensors.items()}
        self._write(report.step, tagged)

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        _log.info("step %d: %s", step, ", ".join(f"{k} = {v:.4g}" for k, v in values.items()))


class ExamplesPerSecondHook(Hook):
    """Logs the throughput since the last report, and since `warm_steps` steps were done."""

    every_n_steps = None

    def __init__(
        self, metric_logger: BaseBenchmarkLogger, every_n_steps: int = 100, warm_steps: int = 5
    ) -> None:
        self._logger = metric_logger
        self._period = every_n_steps
        self._warm_steps = warm_steps
        self._warm_at = self._due_at = 0
        self._paces: tuple[Pace, Pace] | None = None

    def begin(self, run: RunInfo) -> None:
        self._warm_at, self._paces = run.start_step + self._warm_steps, None

    def after_step(self, report: StepReport) -> None:
        if report.step < (self._due_at if self._paces else self._warm_at):
            return
        pace = report.pace
        first, last = self._paces or (pace, pace)
        self._paces = (first, pace)
        self._due_at = (report.step // self._period + 1) * self._period
        for name, since in (("average", first), ("current", last)):
            if rate := (pace - since).examples_per_sec:
                self._logger.log_metric(f"{name}_examples_per_sec", rate, global_step=report.step)


class ProfilerHook(StepProfiler):
    """Traces the second step of training, and every `save_steps`-th, into `output_dir`."""

    def __init__(self, output_dir: str, save_steps: int = 1000) -> None:
        super().__init__(output_dir, period=save_steps)

    def begin(self, run: RunInfo) -> None:
        super().begin(run)
        self._span = range(run.start_step + 2, run.start_step + 3)  # the first step only compiles
