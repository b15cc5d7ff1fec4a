"""Times contenders in turn, each in a fresh process, so that noise hits them alike."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

TUNED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


@dataclass(frozen=True)
class Contender:
    """`python -m MODULE ARGUMENTS --model_dir DIR` must leave examples_per_sec in result.json."""

    name: str
    module: str
    arguments: Sequence[object]
    environment: Mapping[str, str] = field(default_factory=dict)
    without_checkpoint: bool = False
    """Leaves the last save out of the time, where it is large and the peer makes none."""


def measure(contender: Contender) -> tuple[float, int]:
    """Examples a second, and the peak resident bytes of the largest process."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", contender.module, *map(str, contender.arguments)]
        process = subprocess.Popen(
            [*command, "--model_dir", folder],
            env=os.environ | dict(contender.environment),
            stdout=output,
            stderr=output,
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            raise SystemExit(f"{contender.name} failed:\n{output.read().decode()}")
        result = json.loads(Path(folder, "result.json").read_text())
    rate = result["examples_per_sec"]
    if contender.without_checkpoint:
        rate *= result["train_seconds"] / (result["train_seconds"] - result["checkpoint_seconds"])
    return rate, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def compare(contenders: Sequence[Contender], rounds: int) -> None:
    """Prints a table. A ratio is the first contender's rate over another's in the same round."""
    rates: list[list[float]] = [[] for _ in contenders]
    peaks = [0] * len(contenders)
    for _ in range(rounds):
        for index, contender in enumerate(contenders):
            rate, peak = measure(contender)
            rates[index].append(rate)
            peaks[index] = max(peaks[index], peak)
            print(f"{contender.name}: {rate:.1f}", file=sys.stderr)
    print("| Set-up | Examples/s, median (range) | Ours over it | Peak memory |\n|---|---|---|---|")
    for contender, own, peak in zip(contenders, rates, peaks, strict=True):
        ratios = [ours / theirs for ours, theirs in zip(rates[0], own, strict=True)]
        ratio = "" if own is rates[0] else _spread(ratios, ".2f")
        print(f"| {contender.name} | {_spread(own, '.1f')} | {ratio} | {peak / 1e9:.2f} GB |")


def _spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
