"""SageMaker's script mode: what its SM_ variables mean for a main's settings."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from official.utils.errors import InputError
from official.utils.flags.run_settings import RunSettings

_log = logging.getLogger(__name__)

FIRST_PORT = 2222
_CHANNEL = "SM_CHANNEL_"


def completed(cls: type[RunSettings], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, and what the job's variables say of the rest. Outside of a job, that is nothing."""
    found: dict[str, Any] = _from_channels(cls, given)
    if folder := os.environ.get("SM_MODEL_DIR"):
        is_elsewhere = os.path.abspath(given.get("model_dir", folder)) != os.path.abspath(folder)
        found["export_dir" if is_elsewhere else "model_dir"] = folder
    if (gpus := os.environ.get("SM_NUM_GPUS")) and not (given.get("multi_gpu") or given.get("tpu")):
        found["num_gpus"] = gpus
    return found | dict(given)


def join_hosts() -> None:
    """Turns SM_HOSTS into TF_CONFIG, unless that is set. The first host by name is the chief."""
    if os.environ.get("TF_CONFIG") or not (text := os.environ.get("SM_HOSTS")):
        return
    try:
        hosts = sorted(json.loads(text))
        if len(hosts) > 1:
            workers = [f"{host}:{FIRST_PORT + index}" for index, host in enumerate(hosts)]
            task = {"type": "worker", "index": hosts.index(os.environ.get("SM_CURRENT_HOST"))}
            os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    except (ValueError, TypeError):
        raise InputError(f"SM_HOSTS must be a JSON list with SM_CURRENT_HOST; got {text}") from None


def report_failure(message: str) -> None:
    """SageMaker shows the start of this file as the job's FailureReason."""
    data = os.environ.get("SM_OUTPUT_DATA_DIR")
    if folder := os.environ.get("SM_OUTPUT_DIR") or (data and Path(data).parent):
        with suppress(OSError):  # the message is on standard error too
            Path(folder, "failure").write_text(message, errors="replace")


def _from_channels(cls: type[RunSettings], given: Mapping[str, Any]) -> dict[str, str]:
    """A channel gives the setting of its name. The others, together, are the data."""
    channels = {
        key.removeprefix(_CHANNEL).lower(): folder
        for key, folder in os.environ.items()
        if key.startswith(_CHANNEL)
    }
    names = cls.names()
    found = {names[key]: channels.pop(key) for key in list(channels) if key in names}
    spoken_for = " ".join(map(str, given.values()))
    if others := [each for each in channels.values() if each not in spoken_for]:
        data = cls.data_paths[0]
        if data in {*cls.refused, *found, *given} or given.get("use_synthetic_data") is True:
            _log.warning("no setting reads %s", ", ".join(others))
        elif len(others) > 1 and data.endswith("_file"):
            raise InputError(f"name each channel after its setting: {', '.join(cls.data_paths)}")
        else:
            found[data] = os.path.commonpath(others)
    return {k: _files_in(v) if k.endswith("_file") else v for k, v in found.items()}


def _files_in(folder: str) -> str:
    """A channel is always a folder."""
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return ",".join(map(str, sorted(paths))) or folder
