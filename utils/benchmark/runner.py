"""Runs a task once, with a new log and an empty run folder."""

import math
import os
import shlex
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from official.utils import child_process, files, run_record
from official.utils.benchmark import metrics, shell
from official.utils.benchmark.memory import MemoryMonitor
from official.utils.benchmark.task_file import Task
from official.utils.errors import ZooError
from official.utils.run.records import run_folder

FOLDER_VARIABLE = "BENCHMARK_DIR"
_SECONDS_BEFORE_KILL = 5


@dataclass(frozen=True)
class Measurement:
    metrics: dict[str, float]
    result: dict[str, Any]
    """The whole result.json if the task has no patterns, and otherwise empty."""


def run_task(task: Task, log_path: files.PathLike, time_limit: float | None = None) -> Measurement:
    """Runs a task once, with its output in `log_path`, and returns its metrics.

    `time_limit` is in seconds. Raises a ZooError that names the task if its command fails or a
    metric is missing.
    """
    log = Path(log_path)
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        try:
            usage = _execute(task, folder, log, time_limit or math.inf)
            if task.metrics:
                text = log.read_text(errors="replace")
                found = {each.name: each.value_in(text) for each in task.metrics}
                return Measurement(usage | found, {})
            result = run_folder.RunFolder(folder).read(run_record.RESULT)
            if not isinstance(result, dict):
                raise ZooError(f"it has no patterns, and left no result.json in ${FOLDER_VARIABLE}")
            return Measurement(usage | metrics.from_result(result, folder), result)
        except ZooError as error:
            raise ZooError(f"task {task.name}: {error}; see {log}") from None


def _execute(task: Task, folder: str, log: Path, time_limit: float) -> dict[str, float]:
    """Runs the task's command, and returns the time and the memory that it took."""
    fresh = ["--model_dir", folder]  # so that it does not resume an earlier run
    command = shell.with_arguments(task.command, fresh, unless=["model_dir", "output_dir", "md"])
    with files.writing(str(log)):
        log.parent.mkdir(parents=True, exist_ok=True)
        output = log.open("wb")
    memory, deadline = MemoryMonitor(task.num_gpus), time.monotonic() + time_limit

    def watch(process_id: int) -> None:
        memory.sample(process_id)
        if time.monotonic() > deadline:
            raise ZooError(f"it was ended at the time limit of {time_limit:g} s")

    with output, tempfile.TemporaryDirectory() as programs:
        path = {"PATH": _path_with_our_python(programs)}
        ending = child_process.run(
            ["/bin/sh", "-c", command],
            output=output,
            environment=path | dict(task.environment) | {FOLDER_VARIABLE: folder},
            watch=watch,
            grace_seconds=_SECONDS_BEFORE_KILL,
        )
    if ending.status:
        raise ZooError(f"its command exited with {ending.status}: {child_process.last_line(log)}")
    uptime = time.time() - psutil.boot_time()
    return memory.metrics() | {"wall_seconds": ending.seconds, "uptime_in_seconds": uptime}


def _path_with_our_python(programs: str) -> str:
    """Returns a PATH on which `python` is this interpreter, through a script in `programs`."""
    python = Path(programs, "python")
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o700)
    return os.pathsep.join([programs, *os.get_exec_path()])
