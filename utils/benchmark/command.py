"""Runs a benchmark task, built in or from a task file, and writes its metrics as JSON.

Flags after `--` are passed on to the `official` main that the task runs.

--num-gpus, --epochs and --dtype are added to the command if one of our mains lacks them, and
--num-gpus 0 removes --gpus.

No process in a task's group outlives the task.
"""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from official import _arguments
from official.utils import files, user_output
from official.utils.benchmark import shell, summary, task_file
from official.utils.benchmark.runner import run_task
from official.utils.errors import InputError, ZooError

_IS_RESULT = user_output.starts_with(r'\{(\s*"[^".]*\.[^"]*": [\w.+-]+,?)+\s*\}')


def main(arguments: Sequence[str]) -> None:
    options = _arguments.parse("benchmark", arguments)
    _check_options(options)
    inputs = [options.baseline, options.task_file]
    output = user_output.Output(options.output, _IS_RESULT, options.overwrite, inputs)
    task = _chosen_task(options)
    keys = summary.ResultKeys(task.name, options.framework, options.metrics_suffix)
    baseline = options.baseline and summary.read_baseline(options.baseline, keys)
    stem = os.path.join(os.path.dirname(output.path), re.sub(r"[^\w.+-]", "_", task.name))
    runs = []
    for number in range(1, options.repeat + 1):
        print(
            f"Run {number} of {options.repeat}: {files.without_credentials(task.command)}",
            flush=True,
        )
        log = f"{stem}.log" if number == 1 else f"{stem}.{number}.log"
        runs.append(run_task(task, log, options.time_limit).metrics)
    numbers = summary.summarise(runs)
    content = {keys.key_for(name): value for name, value in numbers.items()}
    output.write(files.to_json(content, indent=2) + "\n")
    print(*(f"{key}: {value:.6g}" for key, value in content.items()), sep="\n")
    print(f"Wrote {output.path}")
    if baseline:
        verdicts = summary.compare(numbers, baseline, task.higher_is_better, options.tolerance)
        failed = []
        for outcome, metric, detail in verdicts:
            print(f"{outcome}  {metric} {detail}")
            failed += [metric] if outcome == "FAIL" else []
        if names := ", ".join(failed):
            raise ZooError(f"task {task.name}: worse than {options.baseline} in {names}")


def _check_options(options: argparse.Namespace) -> None:
    for name, least in (("repeat", 1), ("num_gpus", 0), ("tolerance", 0), ("time_limit", 0.001)):
        if (value := getattr(options, name)) is not None and not value >= least:
            raise InputError(f"--{name.replace('_', '-')} must be {least} or more; got {value}")
    if options.tolerance is not None and not options.baseline:
        raise InputError("--tolerance needs --baseline")


def _chosen_task(options: argparse.Namespace) -> task_file.Task:
    spec = {key: getattr(options, key) for key in ("num_gpus", "epochs", "dtype", "kvstore")}
    task = task_file.read_task(options.task_file, options.task_name, **spec)
    data = ["--data_dir", options.data_dir, "--nouse_synthetic_data"] if options.data_dir else []
    with files.as_input_error(f"task {task.name}", InputError):
        if (data or options.flags) and not shell.runs_official_main(task.command):
            raise InputError("--data-dir and flags after -- need a task with an `official` main")
        return replace(task, command=shell.with_arguments(task.command, data + options.flags))
