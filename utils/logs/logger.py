"""Writes benchmark logs in the formats of tensorflow/models: metric.log and benchmark_run.log."""

import logging
import numbers
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import psutil
import tensorflow as tf

from official.utils import files
from official.utils.errors import StorageError

_log = logging.getLogger(__name__)

METRIC_LOG_FILE_NAME = "metric.log"
BENCHMARK_RUN_LOG_FILE_NAME = "benchmark_run.log"
RECORDED_VARIABLES = (
    *("TF_CPP_MIN_LOG_LEVEL", "TF_ENABLE_ONEDNN_OPTS", "TF_XLA_FLAGS", "TF_USE_LEGACY_KERAS"),
    *("TF_NUM_INTEROP_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_DETERMINISTIC_OPS"),
    *("TF_GPU_THREAD_MODE", "TF_GPU_THREAD_COUNT", "TF_GPU_ALLOCATOR", "TF_FORCE_GPU_ALLOW_GROWTH"),
    *("TF_CUDNN_USE_AUTOTUNE", "TF_CUDNN_DETERMINISTIC", "TF_ENABLE_WINOGRAD_NONFUSED"),
)
"""No others are recorded, since other programs keep secrets under names that start with TF_."""


class BaseBenchmarkLogger:
    """Logs metrics to the console. A value that cannot be logged gives a warning, not an error."""

    def log_metric(
        self,
        name: str,
        value: Any,
        unit: str | None = None,
        global_step: int | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(value, numbers.Real):
            _log.warning("metric %s is not logged: %r is not a number", name, value)
            return
        metric = {
            "name": name,
            "value": float(value),
            "unit": unit,
            "global_step": None if global_step is None else int(global_step),
            "timestamp": _timestamp(),
            "extras": _name_value_pairs(extras or {}),
        }
        self._write("metric", metric)

    def log_evaluation_result(
        self, eval_results: Mapping[str, Any], extras: Mapping[str, Any] | None = None
    ) -> None:
        """Logs each entry of `eval_results`, except `global_step`, as a metric."""
        if not isinstance(eval_results, Mapping):
            _log.warning("the evaluation is not logged: %r is not a dict", eval_results)
            return
        for name in sorted(eval_results.keys() - {"global_step"}):
            self.log_metric(
                name, eval_results[name], global_step=eval_results.get("global_step"), extras=extras
            )

    log_estimator_evaluation_result = log_evaluation_result

    def log_run_info(
        self,
        model_name: str,
        dataset_name: str | None = None,
        run_params: Mapping[str, Any] | None = None,
        test_id: str | None = None,
    ) -> None:
        version = {"version": tf.version.VERSION, "git_hash": tf.version.GIT_VERSION}
        variables = {name: os.environ[name] for name in RECORDED_VARIABLES if name in os.environ}
        run = {
            "model_name": model_name,
            "dataset": {"name": dataset_name},
            "test_id": test_id,
            "run_date": _timestamp(),
            "tensorflow_version": version,
            "tensorflow_environment_variables": _name_value_pairs(variables),
            "run_parameters": [_parameter(*each) for each in sorted((run_params or {}).items())],
            "machine_config": _machine(),
        }
        self._write("run", run)

    def _write(self, kind: str, record: dict[str, Any]) -> None:
        _log.info("Benchmark %s: %s", kind, files.to_json(record, is_record=True))


class BenchmarkLogger(BaseBenchmarkLogger):
    """Appends to metric.log and overwrites benchmark_run.log, in a folder that it creates."""

    def __init__(self, logging_dir: files.PathLike) -> None:
        self._folder = os.fspath(logging_dir)
        with files.writing(self._folder):
            tf.io.gfile.makedirs(self._folder)

    def _write(self, kind: str, record: dict[str, Any]) -> None:
        if kind == "run":
            files.write_json(files.join(self._folder, BENCHMARK_RUN_LOG_FILE_NAME), record)
        else:
            line = files.to_json(record, is_record=True) + "\n"
            files.append(files.join(self._folder, METRIC_LOG_FILE_NAME), line)


BenchmarkFileLogger = BenchmarkLogger


@contextmanager
def surviving_failure(log: str, failed: set[str]) -> Iterator[None]:
    """Lets the run go on if `log` cannot be written, and warns unless `failed` has it already.

    Callers keep trying to write, since space may be freed.
    """
    try:
        yield
    except StorageError as error:
        if log not in failed:
            failed.add(log)
            _log.warning("%s. The run goes on, and this log will have gaps", error)


class _RunLogger(BaseBenchmarkLogger):
    """Writes to several places, and creates no folder before it has something to write."""

    def __init__(self, settings: Any) -> None:
        folders = {settings.model_dir, settings.benchmark_log_dir} - {None}
        self._folders = sorted(set(map(_normalized, folders)))
        self._to_console = settings.benchmark_logger_type == "BaseBenchmarkLogger"
        self._failed: set[str] = set()

    def _write(self, kind: str, record: dict[str, Any]) -> None:
        for folder in self._folders:
            with surviving_failure(folder, self._failed):
                BenchmarkLogger(folder)._write(kind, record)
        if self._to_console:
            super()._write(kind, record)


def logger_for_run(settings: Any) -> BaseBenchmarkLogger:
    """Returns the benchmark logger that a run's settings, or its absl flags, ask for."""
    return _RunLogger(settings)


def _normalized(folder: str) -> str:
    return folder.rstrip("/") if "://" in folder else os.path.abspath(folder)


_in_context: list[BaseBenchmarkLogger] = []


def get_benchmark_logger() -> BaseBenchmarkLogger:
    """Returns the logger of the innermost `benchmark_context`, or else one for the console."""
    return _in_context[-1] if _in_context else BaseBenchmarkLogger()


@contextmanager
def benchmark_context(flag_obj: Any) -> Iterator[None]:
    """Makes `get_benchmark_logger` return the logger that these flags ask for, in the block."""
    _in_context.append(logger_for_run(flag_obj))
    try:
        yield
    finally:
        _in_context.pop()


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _name_value_pairs(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"name": name, "value": value} for name, value in sorted(values.items())]


def _parameter(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, bool):
        return {"name": name, "bool_value": str(value)}
    if isinstance(value, int | float):
        return {"name": name, "long_value" if isinstance(value, int) else "float_value": value}
    return {"name": name, "string_value": str(value)}


def _machine() -> dict[str, Any]:
    """Describes this machine. Unlike tensorflow/models, it asks no cloud metadata server."""
    gpus = tf.config.list_physical_devices("GPU")
    details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
    frequency, memory = psutil.cpu_freq(), psutil.virtual_memory()
    return {
        "cpu_info": {
            "num_cores": os.cpu_count(),
            "cpu_info": platform.processor() or platform.machine(),
            "mhz_per_cpu": frequency.current if frequency else None,
        },
        "gpu_info": {"count": len(gpus), "model": details.get("device_name")},
        "memory_total": memory.total,
        "memory_available": memory.available,
    }
