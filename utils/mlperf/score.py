"""Runs a main once for each of several seeds, and gives MLPerf's score: the time to train.

The fastest and the slowest run are dropped, and the rest averaged. One run may miss the target,
and then counts as the slowest.
"""

import argparse
import json
import logging
import math
import statistics
import subprocess
import sys
from collections.abc import Sequence

from official.utils import files
from official.utils.errors import Diverged, InputError, ZooError

_log = logging.getLogger(__name__)

_MARK = ":::MLLOG "
_OWN_FLAGS = ("seed", "model_dir", "output_dir", "md", "mlperf_log", "clean")


def minutes_to_train(path: str) -> float | None:
    """Returns a log's minutes to train: infinity if it missed its target, None if cut short."""
    events = {}
    for number, line in enumerate(files.lines(path), 1):
        if _MARK in line:
            try:
                event = json.loads(line.partition(_MARK)[2])
                events[event["key"]] = event
            except (ValueError, KeyError):
                raise InputError(f"{path}, line {number}: not an MLPerf event") from None
    if not {"run_start", "run_stop"} <= events.keys():
        return None
    if events["run_stop"]["metadata"]["status"] != "success":
        return math.inf
    return float(events["run_stop"]["time_ms"] - events["run_start"]["time_ms"]) / 60_000


def score(minutes: Sequence[float]) -> float | None:
    """Returns the mean without the fastest and slowest run; None if several missed the target."""
    mean = statistics.fmean(sorted(minutes)[1:-1])
    return mean if math.isfinite(mean) else None


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m official mlperf", description=__doc__)
    parser.add_argument(
        "--runs",
        type=int,
        default=5,
        help="Run this many seeds. Default: 5, as for ResNet; BERT: 10.",
    )
    parser.add_argument("--first_seed", type=int, default=1, help="Seeds count up from this.")
    parser.add_argument(
        "--output_dir",
        default="runs/mlperf",
        help="Write runs, logs and the score here. Default: runs/mlperf.",
    )
    parser.add_argument("module", help="The main to run, such as official.resnet.imagenet_main.")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="Flags to pass to the module.")
    options = parser.parse_args(arguments)
    if options.runs < 3:
        raise InputError("runs must be 3 or more, since two are dropped")
    for flag in options.flags:
        if flag.startswith("-") and flag.lstrip("-").partition("=")[0] in _OWN_FLAGS:
            raise InputError(f"{flag} is set for each run; see --output_dir and --first_seed")
        if flag.startswith("--mlperf_cache_cleared"):
            raise InputError(f"{flag} would be untrue: nothing clears the cache between these runs")
    command = [options.module, *options.flags]
    seeds = range(options.first_seed, options.first_seed + options.runs)
    minutes = [_run(command, options.output_dir, seed) for seed in seeds]
    result = score(minutes)
    summary = {"command": command, "seeds": list(seeds), "minutes": minutes, "score": result}
    files.write_json(files.join(options.output_dir, "score.json"), summary)
    for seed, each in zip(seeds, minutes, strict=True):
        print(
            f"seed {seed}: " + (f"{each:.3f} minutes" if each < math.inf else "missed the target")
        )
    if result is None:
        raise ZooError("no score: more than one run missed the target")
    print(f"Score: {result:.3f} minutes, the mean of the middle {options.runs - 2} runs")


def _run(command: list[str], output_dir: str, seed: int) -> float:
    """A run that this command has already finished here is not repeated. Any other starts anew."""
    folder, log = (files.join(output_dir, name) for name in (f"seed_{seed}", f"result_{seed}.txt"))
    done = files.join(folder, "mlperf_command.json")
    if not files.exists(done):
        flags = [f"--seed={seed}", f"--model_dir={folder}", f"--mlperf_log={log}", "--clean"]
        status = subprocess.run([sys.executable, "-m", *command, *flags], check=False).returncode
        if status not in (0, Diverged.exit_status):
            raise SystemExit(status if status > 0 else 1)  # it has said why
        files.write_json(done, command)
    if files.read_json(done) != command:
        raise InputError(f"{folder} holds a run of another command; use another --output_dir")
    minutes = minutes_to_train(log)
    return math.inf if minutes is None else minutes
