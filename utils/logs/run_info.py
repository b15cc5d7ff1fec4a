"""Collects the content of benchmark_run.log, from this machine only: no server is asked."""

import os
import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import psutil
import tensorflow as tf


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def name_value_pairs(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"name": name, "value": value} for name, value in sorted(values.items())]


def collect(
    model_name: str, dataset_name: str | None, run_params: Mapping[str, Any], test_id: str | None
) -> dict[str, Any]:
    variables = {name: value for name, value in os.environ.items() if name.startswith("TF_")}
    return {
        "model_name": model_name,
        "dataset": {"name": dataset_name},
        "test_id": test_id,
        "run_date": timestamp(),
        "tensorflow_version": {"version": tf.version.VERSION, "git_hash": tf.version.GIT_VERSION},
        "tensorflow_environment_variables": name_value_pairs(variables),
        "run_parameters": [_parameter(name, value) for name, value in sorted(run_params.items())],
        "machine_config": _machine(),
    }


def _parameter(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, bool):
        return {"name": name, "bool_value": str(value)}
    if isinstance(value, int | float):
        return {"name": name, "long_value" if isinstance(value, int) else "float_value": value}
    return {"name": name, "string_value": str(value)}


def _machine() -> dict[str, Any]:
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
