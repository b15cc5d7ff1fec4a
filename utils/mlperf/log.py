"""Writes a run's MLPerf log. Counts are measured, and a missed target is never a success.

Opening the data comes first but counts, so `run_start` is backdated by `opening_data_ms`.
`train_samples` and `eval_samples` are counted from the data. BERT logs examples instead of epochs.
"""

import contextlib
import glob
import itertools
import logging
import os
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from mlperf_logging.mllog.mllog import MLLogger

from official.utils import files, user_output
from official.utils.errors import InputError
from official.utils.flags.run_settings import RunSettings
from official.utils.mlperf import rules
from official.utils.training.hooks import Hook, RunInfo, StepReport

_log = logging.getLogger(__name__)

_MAX_INIT_MINUTES = 30


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """Describes the MLPerf benchmark that a recipe implements."""

    name: str
    target: float | None = None
    eval_examples: int | None = None
    hyperparameters: Callable[[int], Mapping[str, Any]] = lambda replicas: {}
    """Returns the optimizer's entries for the log, given the number of replicas."""
    deviations: Sequence[str] = ("this recipe is not an MLPerf benchmark",)
    """The reasons why this run does not qualify for the closed division."""
    counts_examples: bool = False
    """Whether the log counts examples as its epochs, as for BERT, which converges in one pass."""


def now_ms() -> int:
    return round(time.time() * 1000)


def drop_from_page_cache(settings: RunSettings) -> bool:
    """Evicts the run's local data from the system's page cache. Returns whether it could."""
    given = tf.nest.flatten([settings[name] for name in settings.data_paths])
    patterns = [each for each in given if each]
    if not (patterns and hasattr(os, "posix_fadvise")) or any(map(files.is_remote, patterns)):
        return False
    tops = [
        top for each in patterns for top in ([each] if os.path.exists(each) else glob.glob(each))
    ]
    inner = (glob.iglob(f"{glob.escape(top)}/**", recursive=True) for top in tops)
    for path in filter(os.path.isfile, itertools.chain(tops, *inner)):
        with contextlib.suppress(PermissionError), open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return bool(tops)


class MlperfHook(Hook):
    """Writes the MLPerf log. A run that is known to break the closed division's rules is refused.

    The timed run includes the `data_ms` that were spent on opening the data. The rest of the time
    from `started_ms` to the first step is logged as initialisation, which MLPerf does not score.
    """

    every_n_steps = None

    def __init__(
        self,
        settings: RunSettings,
        benchmark: Benchmark,
        *,
        dataset: str,
        metric: str,
        higher_is_better: bool,
        started_ms: int,
        data_ms: int,
        eval_examples: int | None,
        is_resumed: bool,
        is_cache_cleared: bool,
    ) -> None:
        self._settings = settings
        self._path = settings.mlperf_log or ""
        self._output = user_output.Output(
            self._path, user_output.starts_with(re.escape(rules.MARK))
        )
        self._benchmark = benchmark
        self._dataset = dataset
        self._metric = metric
        self._sign = 1 if higher_is_better else -1
        self._started_ms, self._data_ms = started_ms, data_ms
        self._closed = settings.mlperf_division == "closed"
        self._target = threshold = settings.stop_threshold
        self._deviations = list(benchmark.deviations) if self._closed else []
        if settings.use_synthetic_data:
            self._deviations.append("the data is synthetic")
        if self._closed and eval_examples is not None:
            self._compare_eval_examples(eval_examples)
        if self._closed and benchmark.target is not None:
            self._target = benchmark.target
            if threshold is not None and threshold < benchmark.target:
                self._deviations.append(f"stop_threshold is under the target of {benchmark.target}")
        self._is_cache_cleared = is_cache_cleared or settings.mlperf_cache_cleared
        if self._closed and self._deviations and not is_resumed:
            raise InputError(
                f"this run breaks the closed division's rules: {'; '.join(self._deviations)}. To "
                "run it anyway, give --mlperf_division open"
            )
        self.summary: dict[str, Any] | None = None
        """The entry for result.json. It is None until the log has ended."""
        self._run_start_ms, self._last_epoch = started_ms, 0.0
        self._logger: MLLogger | None = None
        self._block_start = self._pending_block_ms = 0
        self._has_logged_eval_samples = False

    def begin(self, run: RunInfo) -> None:
        if run.start_step:
            _log.warning("a resumed run has no valid MLPerf time, so %s is not written", self._path)
            return
        settings = self._settings
        self._run_start_ms = now_ms() - self._data_ms
        if self._closed and self._run_start_ms - self._started_ms >= _MAX_INIT_MINUTES * 60_000:
            self._deviations.append(f"initialisation took over {_MAX_INIT_MINUTES} minutes")
        self._output.write("")
        sink = logging.Logger("mlperf")
        sink.addHandler(_Appender(self._path))
        self._logger = logger = MLLogger(sink, root_dir=os.path.dirname(__file__))
        facts = {
            "submission_benchmark": self._benchmark.name,
            "submission_division": settings.mlperf_division,
            "submission_org": settings.mlperf_org,
            "submission_platform": settings.mlperf_platform
            or f"{run.replicas}x{platform.machine()}",
            "submission_status": settings.mlperf_status,
            "dataset": self._dataset,
            "quality_target": self._target,
            "seed": settings.seed,
            "global_batch_size": settings.batch_size,
            "gradient_accumulation_steps": settings.gradient_accumulation_steps,
            "train_samples": settings.num_train_examples,
        }
        at_start = {"time_ms": self._started_ms}
        for key, value in (facts | dict(self._benchmark.hyperparameters(run.replicas))).items():
            logger.event(key, value, **at_start)
        logger.event("cache_clear", self._is_cache_cleared, **at_start)
        logger.start("init_start", **at_start)
        logger.end("init_stop", time_ms=self._run_start_ms)
        opening = {"opening_data_ms": self._data_ms}
        logger.start("run_start", metadata=opening, time_ms=self._run_start_ms)
        self._start_block(0)

    def before_evaluation(self, step: int) -> None:
        if self._logger:
            first = self._epochs(self._block_start) + 1
            self._logger.end("block_stop", metadata={"first_epoch_num": first})
            self._logger.start("eval_start", metadata={"epoch_num": self._epochs(step)})

    def after_evaluation(self, results: Mapping[str, float]) -> None:
        if not self._logger:
            return
        step, score = int(results["global_step"]), results[self._metric]
        if not self._has_logged_eval_samples:
            self._has_logged_eval_samples = True
            self._logger.event("eval_samples", results["eval_examples"])
        if self._closed:
            self._compare_eval_examples(int(results["eval_examples"]))
            if not self._settings.evaluates_at(step):
                self._deviations.append(f"the evaluation at step {step} is off the cadence")
        self._last_epoch = self._epochs(step)
        epoch = {"epoch_num": self._last_epoch}
        self._logger.end("eval_stop", metadata=epoch)
        self._logger.event("eval_accuracy", score, metadata=epoch)
        if self._target is not None and self._sign * score >= self._sign * self._target:
            self._stop("aborted" if self._deviations else "success")
        else:
            self._start_block(step)

    def after_step(self, report: StepReport) -> None:
        """Logs a block's start at its first step, since only then is the block sure to happen."""
        if self._logger and self._pending_block_ms:
            start, settings = self._block_start, self._settings
            count = self._epochs(min(settings.next_evaluation(start), settings.last_step) - start)
            metadata = {"first_epoch_num": self._epochs(start) + 1, "epoch_count": count}
            self._logger.start("block_start", metadata=metadata, time_ms=self._pending_block_ms)
            self._pending_block_ms = 0

    def end(self, report: StepReport | None) -> None:
        self._stop("aborted")

    def _compare_eval_examples(self, count: int) -> None:
        fault = f"the evaluation has {count} examples, not {self._benchmark.eval_examples}"
        if self._benchmark.eval_examples not in (None, count) and fault not in self._deviations:
            self._deviations.append(fault)

    def _start_block(self, step: int) -> None:
        self._block_start, self._pending_block_ms = step, now_ms()

    def _stop(self, status: str) -> None:
        if self._logger:
            reasons = {"deviations": self._deviations} if self._deviations else {}
            stop_ms, name = now_ms(), self._benchmark.name
            self._logger.end("run_stop", metadata={"status": status} | reasons, time_ms=stop_ms)
            self._logger = None
            # Only a closed run has the reference's model, data and target to compare with.
            points = rules.reference_points(name) if self._closed else {}
            point = points.get(self._settings.batch_size)
            self.summary = {
                "benchmark": name,
                "division": self._settings.mlperf_division,
                "status": status,
                "target": self._target,
                "minutes": (stop_ms - self._run_start_ms) / 60_000,
                "unit": "examples" if self._benchmark.counts_examples else "epochs",
                "epochs": self._last_epoch,
                "reference_epochs": point.epochs if point else None,
            }

    def _epochs(self, steps: int) -> float:
        if self._benchmark.counts_examples:
            return steps * self._settings.batch_size
        whole, rest = divmod(steps, self._settings.steps_per_epoch)
        return steps / self._settings.steps_per_epoch if rest else whole


class _Appender(logging.Handler):
    """Appends to a file. Unlike logging's handlers, it takes a URL and raises if a write fails."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        files.append(self._path, files.without_credentials(record.getMessage()) + "\n")
