"""Builds the content of dlbenchmark_result.json, and compares it with an earlier one."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from official.utils import files
from official.utils.benchmark.task_file import MAX_BYTES
from official.utils.errors import InputError

SPREAD = "_spread"
_NOT_COMPARED = ("uptime_in_seconds", "gpu_memory_usage_std")
_KINDS = (  # words in a metric's name, whether higher is better, and the default tolerance
    (r"speed|throughput|(examples|samples|images|tokens|words)_?per|fps|[a-z]+_per_sec", True, 0.1),
    (r"time|seconds|latency|duration|memory", False, 0.1),
    (r"loss|error|err|distance|fid|perplexity|ppl", False, 0.05),
    (r"acc|accuracy|top_?\d|f1|em|exact|matthews|mcc|bleu|map|auc|precision|recall", True, 0.02),
)
_OTHER_TOLERANCE = 0.1


@dataclass(frozen=True)
class ResultKeys:
    """Builds the keys of a result file, which have the form [framework.]task.metric[.suffix]."""

    task: str
    framework: str | None = None
    suffix: str | None = None

    def key_for(self, metric: str) -> str:
        return ".".join(filter(None, [self.framework, self.task, metric, self.suffix]))

    def metrics_in(self, content: Mapping[str, float]) -> dict[str, float]:
        pattern = re.compile(re.escape(self.key_for("\0")).replace("\0", "(.+)"))
        return {m[1]: value for key, value in content.items() if (m := pattern.fullmatch(key))}


def summarise(runs: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns each metric's median and, for several runs, its spread (largest minus smallest)."""
    summary = {}
    for name in runs[0]:
        values = [run[name] for run in runs if name in run]
        summary[name] = statistics.median(values)
        if len(runs) > 1:
            summary[name + SPREAD] = max(values) - min(values)
    return summary


def read_baseline(path: str, keys: ResultKeys) -> dict[str, float]:
    content = files.read_json(path, limit=MAX_BYTES)
    found = keys.metrics_in(content) if isinstance(content, dict) else {}
    if not found.keys() - set(_NOT_COMPARED):
        raise InputError(f"{path} has no key like {keys.key_for('METRIC')} to compare with")
    for name, value in found.items():
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise InputError(
                f"{path}: {keys.key_for(name)} is {value!r:.40}, which is not a number"
            )
    return found


def compare(
    new: Mapping[str, float],
    old: Mapping[str, float],
    higher_is_better: Mapping[str, bool],
    tolerance: float | None = None,
) -> Iterator[tuple[str, str, str]]:
    """Yields "pass", "FAIL" or "skip", the name and a reason, for each metric of the baseline.

    A metric fails if it is worse by more than both the tolerance and the baseline's spread.
    """
    for name, before in old.items():
        if name in _NOT_COMPARED or (name.endswith(SPREAD) and name.removesuffix(SPREAD) in old):
            continue
        guess, share = _direction_and_tolerance(name)
        if name not in new:
            yield "FAIL", name, "is in the baseline, but was not measured"
        elif (higher := higher_is_better.get(name, guess)) is None:
            yield "skip", name, "is in neither higher_is_better nor lower_is_better"
        else:
            floor = abs(before) * (share if tolerance is None else tolerance)
            noise = max(floor, old.get(name + SPREAD, 0))
            worse_by = before - new[name] if higher else new[name] - before
            detail = f"is {new[name]:.6g}, was {before:.6g}; the noise is {noise:.3g}"
            yield "FAIL" if worse_by > noise else "pass", name, detail


def _direction_and_tolerance(name: str) -> tuple[bool | None, float]:
    for words, higher, share in _KINDS:
        if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()):
            return higher, share
    return None, _OTHER_TOLERANCE
