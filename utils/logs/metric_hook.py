"""Defines the hooks that write to a benchmark logger."""

from collections.abc import Mapping

from official.utils import files
from official.utils.logs.hooks import LoggingTensorHook, Tensors
from official.utils.logs.logger import BaseBenchmarkLogger, BenchmarkLogger
from official.utils.training.hooks import Hook


class LoggingMetricHook(LoggingTensorHook):
    """A LoggingTensorHook that writes to `metric_logger`, or to metric.log in `log_dir`."""

    def __init__(
        self,
        tensors: Tensors,
        log_dir: files.PathLike | None = None,
        metric_logger: BaseBenchmarkLogger | None = None,
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
    ) -> None:
        super().__init__(tensors, every_n_iter, every_n_secs, at_end)
        if metric_logger is not None and log_dir is None:
            self._logger = metric_logger
        elif metric_logger is None and log_dir is not None:
            self._logger = BenchmarkLogger(log_dir)
        else:
            raise ValueError("give exactly one of log_dir and metric_logger")

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        for tag, value in values.items():
            self._logger.log_metric(tag, value, global_step=step)


class EvaluationLogHook(Hook):
    """Logs the results of each evaluation as metrics, with `extras` attached to each."""

    def __init__(
        self, metric_logger: BaseBenchmarkLogger, extras: Mapping[str, str] | None = None
    ) -> None:
        self._logger = metric_logger
        self._extras = extras

    def after_evaluation(self, results: Mapping[str, float]) -> None:
        self._logger.log_evaluation_result(results, self._extras)
