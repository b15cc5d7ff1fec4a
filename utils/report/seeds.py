"""Groups the runs that differ only in their seed, and gives their means and spreads."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from official.utils.errors import RunStopped
from official.utils.report.runs import Run
from official.utils.run.records.model_code import ModelCode

OF_ONE_RUN = (
    *("model_dir", "clean", "export_dir", "debug_dir"),
    *("mlperf_log", "benchmark_log_dir", "benchmark_test_id"),
)
"""The settings that say where a run writes, and so differ between the seeds of one experiment."""
_ENDED_EARLY = {"unfinished", *(kind.stop_reason for kind in RunStopped.__subclasses__())}


@dataclass(frozen=True)
class Group:
    """The seeds of one combination of settings."""

    labels: dict[str, str]
    """The settings that tell it from the other groups."""
    runs: list[Run] = field(default_factory=list)
    """The runs that have finished. Only they count in a mean."""
    left_out: dict[int, str] = field(default_factory=dict)
    """What became of each other seed."""

    def add(self, run: Run) -> None:
        if (reason := run.result.get("stop_reason") or "unfinished") in _ENDED_EARLY:
            self.left_out[run.settings.get("seed", 0)] = reason
        else:
            self.runs.append(run)

    @property
    def notes(self) -> str:
        """All that a reader of the means must know."""
        notes = [f"seed {seed}: {what}" for seed, what in sorted(self.left_out.items())]
        for what, read in (("the model's code", code_of), ("the data", _data_of)):
            if len(set(map(read, self.runs))) > 1:
                notes.append(f"{what} differs between the seeds")
        return "; ".join(notes)

    def scores(self) -> dict[str, tuple[float, float | None]]:
        """Each metric's mean and spread. If one run has no finite value, the mean is NaN."""
        found = [_scores(run) for run in self.runs]
        names = {name for each in found for name in each}
        return {name: mean_and_std([each.get(name) for each in found]) for name in names}


def mean_and_std(values: Sequence[Any]) -> tuple[float, float | None]:
    """Returns the mean, and the sample's standard deviation if there are two values or more."""
    if not all(value is not None and math.isfinite(value) for value in values):
        return math.nan, None
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def _scores(run: Run) -> dict[str, float | None]:
    test = run.result.get("test", {}).get("metrics", {})
    return {**run.result.get("metrics", {}), **{f"test_{k}": v for k, v in test.items()}}


def _data_of(run: Run) -> frozenset[str]:
    return frozenset(each["digest"] for each in run.result.get("data", {}).values() if each)


def code_of(run: Run) -> tuple[str | None, ...]:
    code = ModelCode.read(run.name)
    return (code.fingerprint, code.package_fingerprint, code.augmentation) if code else ()


def by_settings(runs: Sequence[Run]) -> list[list[Run]]:
    """Gathers the runs that have the same settings and code. No seed is twice in one list."""
    gathered: list[tuple[Any, dict[Any, Run]]] = []
    for run in runs:
        seed = run.settings.get("seed")
        shared = {k: v for k, v in run.settings.items() if k not in ("seed", *OF_ONE_RUN)}
        key = (run.dataset, shared, code_of(run), run.result.get("eval_only"))
        members = next((each for its, each in gathered if its == key and seed not in each), {})
        gathered += [] if members else [(key, members)]
        members[seed] = run
    return [list(members.values()) for _, members in gathered]
