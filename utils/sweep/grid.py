"""Turns a sweep's command line into its runs, and refuses a bad setting before any starts."""

import csv
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from official.utils import child_process, files
from official.utils.data import identity
from official.utils.errors import InputError
from official.utils.flags import command_line
from official.utils.flags.settings import Settings
from official.utils.report import seeds
from official.utils.run.recipe import load_recipe
from official.utils.sweep.jobs import Job


def jobs_of(
    main: str, flags: Sequence[str], grid: Sequence[str], count: int, root: str
) -> list[Job]:
    """Returns the first seed of every combination, then the second, and so on up to `count`."""
    recipe = load_recipe(main)
    cls, jobs = recipe.settings, dict[Path, Job]()
    for combination in itertools.product(*_axes(cls, grid)):
        own = [*flags, *(f"--{name}={text}" for name, text in combination)]
        given = command_line.overrides_from_arguments(cls, own)
        for name in ("seed", *seeds.OF_ONE_RUN, *cls.output_paths):
            if name in given and name != "export_dir":
                raise InputError(
                    f"{name} cannot be given, since a sweep gives each run a seed and a folder of "
                    "its own; see --seeds and --output_dir"
                )
        recipe.resolve(given | {"model_dir": root})
        own += [] if given.keys() & {"export", "export_dir"} else ["--noexport"]
        labels = {name: files.without_credentials(text) for name, text in combination}
        what = {"main": recipe.module} | {k: _by_value(cls, k, v) for k, v in given.items()}
        what = json.loads(files.to_json(what, is_record=True))
        for seed in range(count):
            folder = Path(root, _folder_name(cls, labels), f"seed_{seed}")
            if folder in jobs:
                raise InputError(f"--grid gives {folder.parent.name} twice")
            command = child_process.command_of(
                main, [*own, f"--seed={seed}", f"--model_dir={folder}"]
            )
            jobs[folder] = Job(labels, seed, folder, command, what)
    return sorted(jobs.values(), key=lambda job: job.seed)


def _axes(cls: type[Settings], grid: Sequence[str]) -> list[list[tuple[str, str]]]:
    """Returns, for each `NAME=A,B`, the pairs (NAME, A) and (NAME, B)."""
    axes = {}
    for each in grid:
        name, _, text = each.partition("=")
        with files.as_input_error(f"--grid {name}", csv.Error):
            values = next(csv.reader([text], skipinitialspace=True, strict=True))
        if not (name and values and all(values)):
            raise InputError(f"--grid takes NAME=VALUE,VALUE,...; got {each!r}")
        if (setting := cls.names().get(name, name)) in axes:
            raise InputError(f"--grid gives {setting} twice")
        axes[setting] = [(name, value) for value in values]
    return list(axes.values())


def _by_value(cls: type[Settings], name: str, written: Any) -> Any:
    """Makes 0.1 and 1e-1 the same. All but numbers stay as written, as a path on any machine."""
    value = cls.converted({name: written})[name] if name in cls.describe() else None
    return value if isinstance(value, int | float) else written


def _folder_name(cls: type[Settings], labels: Mapping[str, str]) -> str:
    """Names a combination, whatever the order of its settings and the spelling of its numbers."""
    parts = []
    for alias, text in labels.items():
        name = cls.names().get(alias, alias)
        value = text if text == "None" else str(_by_value(cls, name, text))
        if not re.fullmatch(r"[\w.+-]{1,40}", value, re.ASCII):
            value = re.sub(r"[^A-Za-z0-9.]+", "_", value)[-24:] + "-" + identity.digest(value)[:8]
        parts.append(f"{name}={value}")
    return "+".join(sorted(parts)) or "runs"
