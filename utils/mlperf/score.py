"""Runs a main once for each of several seeds, and writes and checks an MLPerf submission.

The score is the time to train: the fastest and the slowest run are dropped, and the rest averaged.
One run may miss the target, and then counts as the slowest.
"""

import argparse
import json
import logging
import math
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from official import _arguments
from official.utils import child_process, files, own_source, user_output
from official.utils.data import identity
from official.utils.errors import Diverged, InputError, ZooError
from official.utils.mlperf import rules, system
from official.utils.mlperf.submission import REPORTS, Submission, Verdict

_log = logging.getLogger(__name__)

_SOURCE = "mlperf_source.json"
_PER_RUN_FLAGS = ("seed", "model_dir", "output_dir", "md", "mlperf_log", "clean")


def minutes_to_train(path: str) -> float | None:
    """Returns a log's minutes to train: infinity if it missed its target, None if cut short."""
    events = _last_events(path)
    if not {"run_start", "run_stop"} <= events.keys():
        return None
    if events["run_stop"]["metadata"].get("status") != "success":
        return math.inf
    return float(events["run_stop"]["time_ms"] - events["run_start"]["time_ms"]) / 60_000


def _last_events(path: str) -> dict[str, Any]:
    """Returns the last event of each key in a log."""
    events = {}
    for number, line in enumerate(files.read_text(path).split("\n"), 1):
        if rules.MARK in line:
            try:
                event = json.loads(line.partition(rules.MARK)[2])
                parts = {"time_ms": float(event["time_ms"]), "metadata": dict(event["metadata"])}
                events[event["key"]] = event | parts
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{path}, line {number}: not an MLPerf event") from None
    return events


def score(minutes: Sequence[float]) -> float | None:
    """Returns the mean without the fastest and slowest run; None if several missed the target."""
    mean = statistics.fmean(sorted(minutes)[1:-1])
    return mean if math.isfinite(mean) else None


def main(arguments: Sequence[str]) -> None:
    options = _arguments.parse("mlperf", arguments)
    if options.runs < 3:
        raise InputError("runs must be 3 or more, since two are dropped")
    for flag in options.flags:
        if flag.startswith("-") and flag.lstrip("-").partition("=")[0] in _PER_RUN_FLAGS:
            raise InputError(f"{flag} is set for each run; see --output_dir and --first_seed")
        if flag.startswith("--mlperf_cache_cleared"):
            raise InputError(f"{flag} would be untrue: only the closed division clears the cache")
    fields = system.read_fields(options.system_file) if options.system_file else {}
    command = [options.module, *options.flags]
    folder, first = options.output_dir, options.first_seed
    is_score = user_output.starts_with(r'\{\s*"command": \[')
    score_file = user_output.Output(files.join(folder, "score.json"), is_score, options.overwrite)
    seeds = range(first, first + options.runs)
    minutes = [_run(command, folder, seed) for seed in seeds]
    logged = {k: event["value"] for k, event in _last_events(_log_of(folder, first)).items()}
    benchmark = logged["submission_benchmark"]
    for seed, each in zip(seeds, minutes, strict=True):
        print(f"seed {seed}:", f"{each:.3f} minutes" if each < math.inf else "missed the target")
    result, scaling, verdicts = score(minutes), 1.0, list[Verdict]()
    if benchmark not in rules.RULESETS:
        print(f"No submission folder: {benchmark} is not an MLPerf benchmark")
    elif len(seeds) != (needed := rules.required_runs(benchmark)):
        print(f"No submission folder: {benchmark} needs --runs {needed}")
    elif not all(_ran_current_source(folder, seed) for seed in seeds):
        print("No submission folder: other code made some of these runs; use another --output_dir")
    elif result is not None:
        run = files.read_json(files.join(folder, f"seed_{first}", "result.json"))
        described = system.describe(logged, run) | fields
        scaling, verdicts = _submit(options, benchmark, described, command, seeds, result)
        result *= scaling
    summary = {"command": command, "seeds": list(seeds), "minutes": minutes, "score": result}
    checks = {each.tool: each.status for each in verdicts}
    content = {**summary, "scaling": scaling, "checks": checks}
    score_file.write(files.to_json(content, indent=2, is_record=True) + "\n")
    if result is None:
        raise ZooError("no score: more than one run missed the target")
    scaled = f", times {scaling:.4f} for converging faster than the reference" * (scaling != 1)
    print(f"Score: {result:.3f} minutes, the mean of the middle {len(seeds) - 2} runs{scaled}")
    if any(each.status == "FAIL" for each in verdicts):
        raise ZooError(f"the submission fails a check; see {files.join(folder, REPORTS)}")


def _submit(
    options: argparse.Namespace,
    benchmark: str,
    described: Mapping[str, str],
    command: list[str],
    seeds: range,
    minutes: float,
) -> tuple[float, list[Verdict]]:
    """Writes and checks a submission. Returns the factor for the score, and the verdicts."""
    output_dir = options.output_dir
    with tempfile.TemporaryDirectory() as scratch:  # since the checkers need a local folder
        submission = Submission(Path(scratch), benchmark, described)
        logs = [files.read_bytes(_log_of(output_dir, seed)) for seed in seeds]
        submission.write(logs, command, seeds)
        verdicts = submission.check(minutes)
        _replace_submission(output_dir, Path(scratch), options.overwrite)
        print(f"The submission is in {files.join(output_dir, submission.name)}")
        for each in verdicts:
            print(f"{each.status}  {each.tool:11}  {each.detail}")
        return submission.scaling, verdicts


def _replace_submission(output_dir: str, source: Path, overwrite: bool) -> None:
    """Copies `source` in, and replaces or removes only the files of an earlier call."""
    listing = files.join(output_dir, "submitted_files.json")
    names = [each.relative_to(source).as_posix() for each in source.rglob("*") if each.is_file()]
    earlier = files.read_json(listing) if files.exists(listing) else []
    is_listed = {files.join(output_dir, name) for name in earlier}.__contains__
    outputs = [
        user_output.Output(files.join(output_dir, name), is_listed, overwrite) for name in names
    ]
    files.write_json(listing, sorted({*earlier, *names}))  # for the rerun, if this one is killed
    for name in earlier:
        if name not in names and ".." not in name.split("/") and not name.startswith("/"):
            files.remove(files.join(output_dir, name))
    for name, output in zip(names, outputs, strict=True):
        output.write((source / name).read_bytes())
    files.write_json(listing, sorted(names))


def _source_digest() -> str:
    return identity.digest(own_source.package_files())


def _ran_current_source(output_dir: str, seed: int) -> bool:
    path = files.join(output_dir, f"seed_{seed}", _SOURCE)
    return files.exists(path) and files.read_json(path) == _source_digest()


def _log_of(output_dir: str, seed: int) -> str:
    return files.join(output_dir, f"result_{seed}.txt")


def _run(command: list[str], output_dir: str, seed: int) -> float:
    """Returns one seed's minutes to train. It trains from scratch unless that seed has finished."""
    folder, log = files.join(output_dir, f"seed_{seed}"), _log_of(output_dir, seed)
    done = files.join(folder, "mlperf_command.json")
    if not files.exists(done):
        flags = [f"--seed={seed}", f"--model_dir={folder}", f"--mlperf_log={log}", "--clean"]
        status = child_process.run(child_process.command_of(command[0], command[1:] + flags)).status
        if status not in (0, Diverged.exit_status):
            raise SystemExit(status if status > 0 else 1)  # the run has printed its own error
        files.write_json(files.join(folder, _SOURCE), _source_digest())
        files.write_json(done, command)
    if files.read_json(done) != list(map(files.without_credentials, command)):
        raise InputError(f"{folder} holds a run of another command; use another --output_dir")
    minutes = minutes_to_train(log)
    return math.inf if minutes is None else minutes
