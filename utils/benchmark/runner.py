"""Runs a task once: in a process group of its own, with a new log and an empty run folder."""

import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import official
from official.utils import files, run_record
from official.utils.benchmark import metrics, shell
from official.utils.benchmark.memory import MemoryMonitor
from official.utils.benchmark.task_file import Task
from official.utils.errors import ZooError
from official.utils.run.records import run_folder
from official.utils.training.state import signals

FOLDER_VARIABLE = "BENCHMARK_DIR"
_SECONDS_BETWEEN_SAMPLES = 0.1
_SECONDS_BEFORE_KILL = 5.0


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
    start = time.monotonic()
    with output, signals.stop_request() as stop, tempfile.TemporaryDirectory() as programs:
        process = subprocess.Popen(
            command,
            shell=True,
            env=_environment(programs) | dict(task.environment) | {FOLDER_VARIABLE: folder},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            memory = MemoryMonitor(process.pid, task.num_gpus)
            while process.returncode is None:
                memory.sample()
                if stop.is_set():
                    raise KeyboardInterrupt
                if time.monotonic() - start > time_limit:
                    raise ZooError(f"it was ended at the time limit of {time_limit:g} s")
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_BETWEEN_SAMPLES)
            seconds = time.monotonic() - start
        finally:
            _end_process_group(process)
    if process.returncode:
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise ZooError(f"its command exited with {process.returncode}: {last:.300}")
    uptime = time.time() - psutil.boot_time()
    return memory.metrics() | {"wall_seconds": seconds, "uptime_in_seconds": uptime}


def _environment(programs: str) -> dict[str, str]:
    """Returns the user's environment without our defaults, where `python` is this interpreter."""
    variables = {k: v for k, v in os.environ.items() if k not in official._DEFAULTED_VARIABLES}
    python = Path(programs, "python")
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o700)
    return variables | {"PATH": os.pathsep.join([programs, *os.get_exec_path()])}


def _end_process_group(process: subprocess.Popen[bytes]) -> None:
    """Ends all that the task started, even after a success, since it would slow the next task."""
    deadline = time.monotonic() + _SECONDS_BEFORE_KILL
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            process.poll()
            os.killpg(process.pid, 0)  # raises once the group is empty
            time.sleep(_SECONDS_BETWEEN_SAMPLES)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
