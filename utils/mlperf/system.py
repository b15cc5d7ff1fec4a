"""Describes this machine as an MLPerf submission's system."""

import importlib.metadata
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import tensorflow as tf

from official.utils.errors import InputError
from official.utils.flags import overrides

_FROM_THE_LOG = {
    "submitter": "--mlperf_org",
    "division": "--mlperf_division",
    "status": "--mlperf_status",
}
_STATUSES = {
    "onprem": "Available on-premise",
    "cloud": "Available cloud",
    "preview": "Preview",
    "research": "Research, Development, or Internal (RDI)",
}
_COUNTS = ("number_of_nodes", "host_processors_per_node", "accelerators_per_node")
FIELDS = (
    *(*_FROM_THE_LOG, *_COUNTS, "system_name", "cooling", "hw_notes", "sw_notes"),
    *("framework", "other_software_stack", "operating_system"),
    *(f"host_processor_{each}" for each in ("model_name", "core_count", "vcpu_count")),
    *(f"host_processor_{each}" for each in ("frequency", "caches", "interconnect")),
    *(f"host_{each}" for each in ("memory_capacity", "memory_configuration", "networking")),
    *(f"host_{each}" for each in ("networking_topology", "storage_type", "storage_capacity")),
    *(f"accelerator_{each}" for each in ("model_name", "frequency", "on-chip_memories")),
    *(f"accelerator_{each}" for each in ("memory_configuration", "memory_capacity")),
    *(f"accelerator_{each}" for each in ("host_interconnect", "interconnect")),
    "accelerator_interconnect_topology",
)


def read_fields(path: str) -> dict[str, str]:
    """Returns the fields in a YAML or JSON file, each as the text that was written."""
    given = overrides.as_text(overrides.config_as_written(path))
    for name, value in given.items():
        if name in _FROM_THE_LOG:
            raise InputError(f"{path}: {name} comes from the logs; give {_FROM_THE_LOG[name]}")
        if name not in FIELDS:
            known = ", ".join(each for each in FIELDS if each not in _FROM_THE_LOG)
            raise InputError(f"{path}: {name!r} is not a field; the fields are {known}")
        if not isinstance(value, str | None) or (name in _COUNTS and not str(value).isdecimal()):
            kind = "a whole number" if name in _COUNTS else "a single string"
            raise InputError(f"{path}: {name} must be {kind}; got {value!r:.60}")
    return {name: value or "" for name, value in given.items()}


def describe(logged: Mapping[str, Any], result: Mapping[str, Any]) -> dict[str, str]:
    """Fills the fields from a run's log, its result.json and this machine. The rest stay empty."""
    devices = result["devices"]
    accelerators = [each for each in devices if not each.startswith("CPU")]
    models, sockets = _cpuinfo("model name"), len(_cpuinfo("physical id")) or 1
    clock = psutil.cpu_freq()
    found = {
        "submitter": logged["submission_org"],
        "division": logged["submission_division"],
        "status": _STATUSES[logged["submission_status"]],
        "system_name": logged["submission_platform"],
        "number_of_nodes": result["replicas"] // len(devices),
        "host_processors_per_node": sockets,
        "host_processor_model_name": ", ".join(models) or platform.machine(),
        "host_processor_core_count": (psutil.cpu_count(logical=False) or 0) // sockets or "",
        "host_processor_vcpu_count": psutil.cpu_count() or "",
        "host_processor_frequency": f"{clock.max or clock.current:.0f} MHz" if clock else "",
        "host_processor_caches": ", ".join(_cpuinfo("cache size")),
        "host_memory_capacity": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "accelerators_per_node": len(accelerators),
        "accelerator_model_name": _device_model(accelerators[0]) if accelerators else "N/A",
        "framework": f"TensorFlow {tf.__version__}",
        "other_software_stack": f"Keras {importlib.metadata.version('keras')}, "
        f"Python {platform.python_version()}",
        "operating_system": platform.platform(),
    }
    return {name: str(found.get(name, "")) for name in FIELDS}


def _cpuinfo(key: str) -> list[str]:
    """Returns the different values that Linux lists for its processors under this key."""
    listing = Path("/proc/cpuinfo")
    text = listing.read_text() if listing.exists() else ""
    return sorted(set(re.findall(rf"^{key}\s*: (.+)", text, re.MULTILINE)))


def _device_model(device: str) -> str:
    kind = device.partition(":")[0]
    present = tf.config.list_physical_devices(kind)
    details = tf.config.experimental.get_device_details(present[0]) if present else {}
    return str(details.get("device_name", kind))
