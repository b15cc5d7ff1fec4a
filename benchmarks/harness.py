"""Times contenders in turn, as tasks of official.utils.benchmark, so noise hits them alike."""

import shlex
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from official.utils.benchmark import Task, run_task

HEADER = "| Suite | Set-up | Examples/s | Ours over it | Peak memory |\n|---|---|---|---|---|"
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

    @property
    def task(self) -> Task:
        words = shlex.join(["python", "-m", self.module, *map(str, self.arguments)])
        command = f'{words} --model_dir "$BENCHMARK_DIR"'
        return Task(self.name, command, environment=self.environment)


def measure(contender: Contender) -> tuple[float, int]:
    """Examples a second, and the peak resident bytes of its processes."""
    found = run_task(contender.task, "runs/benchmark.log")
    rate, result = found.metrics["examples_per_sec"], found.result
    if contender.without_checkpoint:
        rate *= result["train_seconds"] / (result["train_seconds"] - result["checkpoint_seconds"])
    return rate, round(found.metrics["cpu_memory_usage"] * 2**20)


def compare(contenders: Sequence[Contender], rounds: int, suite: str = "") -> float:
    """Prints rows under HEADER, and returns the first contender's median rate.

    A ratio is the first contender's rate over another's in the same round.
    """
    rates: list[list[float]] = [[] for _ in contenders]
    peaks = [0] * len(contenders)
    for _ in range(rounds):
        for index, contender in enumerate(contenders):
            rate, peak = measure(contender)
            rates[index].append(rate)
            peaks[index] = max(peaks[index], peak)
            print(f"{contender.name}: {rate:.1f}", file=sys.stderr)
    for contender, own, peak in zip(contenders, rates, peaks, strict=True):
        ratios = [ours / theirs for ours, theirs in zip(rates[0], own, strict=True)]
        ratio = "" if own is rates[0] else _spread(ratios, ".2f")
        cells = ["" if ratio else f"`{suite}`", contender.name, _spread(own, ".1f"), ratio]
        print("|", " | ".join(cells), f"| {peak / 1e9:.2f} GB |", flush=True)
    return statistics.median(rates[0])


def _spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
