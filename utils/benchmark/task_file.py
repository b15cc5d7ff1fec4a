"""Task files: INI, with a section for each task. docs/benchmarks.md has the format."""

import ast
import configparser
import io
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from official import _arguments
from official.utils import files
from official.utils.benchmark import shell
from official.utils.benchmark.metrics import METHODS, Metric
from official.utils.errors import InputError
from official.utils.flags.settings import suggestion

BUILT_IN = _arguments.BUILT_IN_TASKS
MAX_BYTES = 2**20
COMMAND = "command_to_execute"
_LISTS = ("patterns", "metrics", "compute_method")
_FLAG_NAMES = {  # the first name of each is the one that `official` mains use
    "num_gpus": ("num_gpus", "ng", "gpus"),
    "epochs": ("train_epochs", "num_train_epochs", "te", "epochs"),
    "dtype": ("dtype", "dt", "precision"),
    "kvstore": ("kvstore",),
}

Section = dict[str, str]


@dataclass(frozen=True)
class Task:
    name: str
    command: str
    """The shell command to run."""
    metrics: Sequence[Metric] = ()
    """The metrics to find in the log. If there are none, they are read from result.json."""
    num_gpus: int = 0
    environment: Mapping[str, str] = field(default_factory=dict)
    higher_is_better: Mapping[str, bool] = field(default_factory=dict)
    """Whether higher is better, for metrics whose names do not make that clear."""


def read_task(path: files.PathLike, task_name: str, **infra_spec: Any) -> Task:
    """Reads a task from a task file, and rewrites its flags as `generate_cfg` does."""
    section = _read_section(os.fspath(path), task_name, infra_spec)
    with files.as_input_error(f"{path}, task {task_name}", InputError):
        if not (gpus := section.get("num_gpus", "0")).isdecimal():
            raise InputError(f"num_gpus must be a whole number; got {gpus!r}")
        directions = dict.fromkeys(_strings(section, "lower_is_better"), False)
        directions |= dict.fromkeys(_strings(section, "higher_is_better"), True)
        return Task(task_name, section[COMMAND], _metrics(section), int(gpus), {}, directions)


def generate_cfg(cfg_template: files.PathLike, cfg_path: files.PathLike, **infra_spec: Any) -> None:
    """Copies the section `task_name` of a template to `cfg_path`, rewriting its command's flags.

    `num_gpus`, `epochs`, `dtype` and `kvstore` set those flags unless None. Other keys are ignored.
    """
    if not (name := infra_spec.get("task_name")):
        raise InputError("generate_cfg needs a task_name")
    section = _read_section(os.fspath(cfg_template), name, infra_spec)
    parser, text = configparser.ConfigParser(), io.StringIO()
    parser[name] = {key: value.replace("%", "%%") for key, value in section.items()}
    parser.write(text)
    files.write_with_folders(os.fspath(cfg_path), text.getvalue())


def _parsed(path: str) -> configparser.ConfigParser:
    parser = configparser.ConfigParser(strict=False)  # as in Python 2, the last of two keys wins
    try:
        parser.read_string(files.read_text(path, limit=MAX_BYTES), path)
    except configparser.Error as error:
        raise InputError(f"{path}: not a task file: {' '.join(str(error).split()):.300}") from None
    return parser


def _read_section(path: str, name: str, infra_spec: Mapping[str, Any]) -> Section:
    parser = _parsed(path)
    if name not in (known := parser.sections()):
        hint = suggestion(name, known) or f"; it has {', '.join(known) or 'none'}"
        raise InputError(f"{path} has no task {name!r}{hint}")
    section = {}
    with files.as_input_error(f"{path}, task {name}", InputError, configparser.Error):
        for key in parser.options(name):
            try:
                section[key] = parser.get(name, key)
            except configparser.InterpolationSyntaxError:  # Python 2 took a lone % as it is
                section[key] = parser.get(name, key, raw=True)
        if not section.get(COMMAND):
            raise InputError(f"{COMMAND} is missing")
        return _with_new_flags(section, infra_spec)


def _with_new_flags(section: Section, infra_spec: Mapping[str, Any]) -> Section:
    command, changes = section[COMMAND], {}
    for key, names in _FLAG_NAMES.items():
        if (value := infra_spec.get(key)) is None or (key == "epochs" and float(value) <= 0):
            continue
        if key == "num_gpus":
            changes[key] = str(value)
            command = command if int(value) else shell.with_flag(command, ["gpus"], None)
        if shell.has_flag(command, names):
            command = shell.with_flag(command, names, value)
        elif shell.runs_official_main(command) and key != "kvstore":
            command = shell.with_arguments(command, [f"--{names[0]}", str(value)])
        if key == "epochs" and shell.runs_official_main(command):
            command = shell.with_arguments(command, ["--train_steps", "None"])
    return section | changes | {COMMAND: command}


def _metrics(section: Section) -> list[Metric]:
    lists = [_strings(section, key) for key in _LISTS]
    if len(set(map(len, lists))) > 1:
        counts = ", ".join(f"{len(each)} {key}" for key, each in zip(_LISTS, lists, strict=True))
        raise InputError(f"its lists must be of equal length, but it has {counts}")
    found: dict[str, Metric] = {}
    for pattern, name, method in zip(*lists, strict=True):
        if method not in METHODS:
            raise InputError(f"compute_method {method!r} is not one of {', '.join(METHODS)}")
        METHODS[method]([0.0])  # raises now, before the task runs, if the worker count is not set
        try:
            compiled = re.compile(pattern)
        except re.error as error:
            raise InputError(f"{pattern!r} is not a regular expression: {error}") from None
        if compiled.groups > 1:
            raise InputError(f"{pattern!r} has several groups; write the others as (?:...)")
        if name in found:
            raise InputError(f"metrics has {name!r} twice")
        found[name] = Metric(name, compiled, method)
    return list(found.values())


def _strings(section: Section, key: str) -> list[str]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about '\d', which these files all have
            value = ast.literal_eval(section.get(key, "[]").strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        value = None
    if not (isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)):
        raise InputError(f"{key} must be a list of quoted strings, as in ['a', 'b']")
    return list(value)
