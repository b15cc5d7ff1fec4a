"""Runs a benchmark task, built in or from a task file, and writes its metrics as JSON.

Flags after `--` are passed on to the `official` main that the task runs.
"""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from official.utils import files, user_output
from official.utils.benchmark import shell, summary, task_file
from official.utils.benchmark.runner import run_task
from official.utils.errors import InputError, ZooError

_IS_RESULT = user_output.starts_with(r'\{(\s*"[^".]*\.[^"]*": [\w.+-]+,?)+\s*\}')


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m official benchmark", description=__doc__)
    add, built_in = parser.add_argument, ", ".join(task_file.task_names(task_file.BUILT_IN))
    add("--task-file", default=task_file.BUILT_IN, help="An INI file of tasks. Default: built in.")
    add("--task-name", required=True, help=f"The task to run. Built in: {built_in}.")
    add("--num-gpus", type=int, help="Set the task's --gpus or --num_gpus to this.")
    add("--epochs", type=_number, help="Set the task's --epochs or --train_epochs to this.")
    add("--dtype", help="Set the task's --dtype to this.")
    add("--kvstore", help="Set the task's --kvstore to this.")
    add("--data-dir", help="Make an `official` main read this data, not synthetic data.")
    add("--framework", help="Put this name before each key of the result.")
    add("--metrics-suffix", help="Put this name after each key of the result.")
    add("--repeat", type=int, default=1, help="Run this many times; report the median and spread.")
    add("--time-limit", type=float, help="Fail a run that takes more than this many seconds.")
    add("--baseline", help="Compare with this earlier result file; exit with 1 on a regression.")
    add("--tolerance", type=float, help="Let any metric be worse by this fraction of its baseline.")
    add("--output", default="dlbenchmark_result.json", help="The result file. Logs go beside it.")
    add("--overwrite", action="store_true", help=user_output.OVERWRITE_HELP)
    add("flags", nargs="*", help=argparse.SUPPRESS)
    return parser


def _number(text: str) -> float:
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def main(arguments: Sequence[str]) -> None:
    options = _parser().parse_args(arguments)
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
