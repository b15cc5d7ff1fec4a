"""Verifies a recipe at small size. Flags after MODULE are the recipe's own."""

import inspect
import logging
import os
import tempfile
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from official import _arguments
from official.utils.check.checks import CHECKS, Failure, Inapplicable
from official.utils.check.subject import Subject
from official.utils.debug import attach
from official.utils.errors import ZooError, first_line
from official.utils.flags import command_line
from official.utils.run.recipe import Recipe, load_recipe
from official.utils.training.devices import strategy


@dataclass(frozen=True)
class Finding:
    check: str
    status: str
    """pass, FAIL or skip."""
    detail: str


def check(recipe: Recipe[Any], overrides: Mapping[str, Any] | None = None) -> Iterator[Finding]:
    """Runs every check, in scratch folders. One that fails does not stop the others."""
    overrides = dict(overrides or {})
    small = dict(recipe.small)
    if overrides.keys() & recipe.settings.data_paths:
        small.pop("use_synthetic_data", None)
    strategy.use_logical_cpus(2)
    with tempfile.TemporaryDirectory() as scratch:
        experiment = recipe.plan(recipe.resolve({**overrides, "model_dir": scratch}, small))
        subject = Subject(experiment, scratch, inspect.getmodule(recipe.plan))
        for name, function in CHECKS.items():
            try:
                yield Finding(name, "pass", function(subject))
            except Inapplicable as reason:
                yield Finding(name, "skip", str(reason))
            except (Failure, ZooError) as failure:
                yield Finding(name, "FAIL", str(failure))
            except Exception as error:  # whatever the recipe's own code raises
                yield Finding(name, "FAIL", f"{type(error).__name__}: {first_line(error)}")


def main(arguments: Sequence[str]) -> None:
    options = _arguments.parse("check", arguments)
    recipe = load_recipe(options.module)
    overrides = command_line.overrides_from_arguments(recipe.settings, options.flags)
    overrides = {name: value for name, value in overrides.items() if not name.startswith("debug_")}
    os.environ.pop(attach.CONFIG_VARIABLE, None)  # a trace belongs to one run, and these are many
    logging.getLogger("official").setLevel(logging.ERROR)
    width, failures = max(map(len, CHECKS)), []
    for finding in check(recipe, overrides):
        failed = finding.status == "FAIL"
        failures += [finding] * failed
        detail = "see below" if failed else finding.detail
        print(f"{finding.status}  {finding.check:{width}}  {detail}", flush=True)
    for finding in failures:
        explanation = textwrap.indent(textwrap.fill(finding.detail, 96), "  ")
        print(f"\n{finding.check}:\n{explanation}")
    if failures:
        raise SystemExit(1)
