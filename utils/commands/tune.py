"""Searches for a recipe's fastest settings on this machine, and writes them for --config_file.

Flags after MODULE are the recipe's own, and a setting that they give is not searched. Each trial
runs in a fresh process, since TensorFlow's threads can be set only once.

It keeps a change if its worst of three measurements beats the best of three without it by 3%.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from official import _arguments
from official.utils import files, user_output
from official.utils.errors import InputError, ZooError
from official.utils.flags import command_line
from official.utils.flags.run_settings import RunSettings
from official.utils.run.recipe import load_recipe
from official.utils.tuning import contest

Changes = Mapping[str, Any]
_HEADER = "# Written by `python -m official tune`"
_TRIAL = "official.utils.commands.tune_trial"


def main(arguments: Sequence[str]) -> None:
    options = _arguments.parse("tune", arguments)
    if min(options.budget, options.trial_seconds) <= 0:
        raise InputError("budget and trial_seconds must be positive")
    output = user_output.Output(options.output, user_output.starts_with(_HEADER), options.overwrite)
    recipe = load_recipe(options.module)
    given = command_line.overrides_from_arguments(recipe.settings, options.flags)
    settings = recipe.resolve(given)
    trials = Trials(options.module, options.flags, options.trial_seconds)
    best = search(trials, settings, given, time.monotonic() + options.budget)
    # The search favours lucky measurements, so a gain is measured afresh.
    before, after = (trials.run({}), trials.run(best)) if best else [trials.median({})] * 2
    if best and after <= before:
        print(f"The gain of {_shown(best)} did not hold")
        best, after = {}, before
    print(f"Before: {before:,.1f} examples/s")
    print(f"After:  {after:,.1f} examples/s, {after / before:.2f}x, with {_shown(best)}")
    # A main takes one --config_file, so this one must hold what the command's own did.
    kept = command_line.overrides_from_arguments(recipe.settings, _config_flags(options.flags))
    content = yaml.safe_dump({**kept, **best})
    output.write(f"{_HEADER}, for {options.module}.\n{content}")
    print(f"Wrote {output.path}. Add --config_file {output.path} to the same command.")


def search(trials: "Trials", settings: RunSettings, given: Changes, deadline: float) -> Changes:
    """Returns the fastest settings found, trying one change at a time on top of the best so far."""
    best: Changes = {}
    trials.run(best)
    for change in _changes_to_try(settings, given):
        if time.monotonic() + 2 * contest.ROUNDS * trials.baseline_seconds > deadline:
            print(f"The budget ended before {_shown(change)} was tried")
            break
        candidate = {**best, **change}
        if trials.run(candidate) > trials.median(best) * contest.LEAST_GAIN and contest.beats(
            lambda: trials.run(candidate),  # noqa: B023
            lambda: trials.run(best),  # noqa: B023
        ):
            best = candidate
    return best


def _changes_to_try(settings: RunSettings, given: Changes) -> Iterator[Changes]:
    cores, values = os.cpu_count() or 1, settings.as_dict()
    for name, value in (
        ("xla", not settings.xla),
        ("iterations_per_loop", 10),
        ("inter_op_parallelism_threads", 1),
        ("intra_op_parallelism_threads", max(1, cores // 2)),
        ("datasets_num_private_threads", max(1, cores // 2)),
        ("num_parallel_calls", cores),
    ):
        if name in values and name not in (*given, *settings.refused) and values[name] != value:
            try:
                settings.replace(**{name: value})
            except InputError:
                continue  # such as xla with sync_batch_norm
            yield {name: value}


class Trials:
    """Times a main with changed settings, each time in a new process, and keeps the rates."""

    def __init__(self, module: str, flags: Sequence[str], seconds: float) -> None:
        self._module, self._flags, self._seconds = module, flags, seconds
        self._rates: dict[str, list[float]] = defaultdict(list)
        self.baseline_seconds = 0.0
        """The seconds that a trial with unchanged settings takes."""

    def median(self, changes: Changes) -> float:
        return statistics.median(self._rates[_shown(changes)])

    def run(self, changes: Changes) -> float:
        """Times a trial in examples per second; 0 if `changes` make it fail or take 5x as long."""
        start = time.monotonic()
        try:
            rate = self._measure(changes)
            outcome = f"{rate:,.1f} examples/s"
        except (ZooError, subprocess.TimeoutExpired) as error:
            if not changes:
                raise
            rate, outcome = 0.0, str(error) if isinstance(error, ZooError) else "too slow"
        if not changes:
            self.baseline_seconds = time.monotonic() - start
        self._rates[_shown(changes)].append(rate)
        print(f"{_shown(changes)}: {outcome}", flush=True)
        return rate

    def _measure(self, changes: Changes) -> float:
        with tempfile.TemporaryDirectory() as folder:
            result = os.path.join(folder, "rate.json")
            command = [sys.executable, "-m", _TRIAL, self._module, str(self._seconds), result]
            flags = [*self._flags, *(f"--{name}={value}" for name, value in changes.items())]
            process = subprocess.run(
                [*command, *flags],
                capture_output=True,
                text=True,
                errors="replace",
                timeout=5 * self.baseline_seconds if changes else None,
            )
            if process.returncode:
                reason = process.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
                kind = InputError if process.returncode == InputError.exit_status else ZooError
                raise kind(f"the trial failed with status {process.returncode}: {reason}")
            return float(files.read_json(result))


def _config_flags(flags: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config_file", "-config_file")
    path = parser.parse_known_args(flags)[0].config_file
    return [f"--config_file={path}"] if path else []


def _shown(changes: Changes) -> str:
    return ", ".join(f"{name}={value}" for name, value in changes.items()) or "no change"
