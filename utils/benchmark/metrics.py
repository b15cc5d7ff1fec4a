"""Extracts a task's metrics, from its log with regular expressions or from its result.json."""

import os
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from official.utils import run_record
from official.utils.errors import InputError, ZooError

WORKERS_VARIABLE = "DEEPLEARNING_WORKERS_COUNT"
_DECIMAL = re.compile(r"\d+\.\d+|\d+")
_ONE_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\d{1,3}(,\d{3})+\.\d+|\.\d+)([eE][-+]?\d+)?")


def _worker_count(default: int | None = None) -> int:
    text = os.environ.get(WORKERS_VARIABLE, str(default))
    if not (text.isdecimal() and int(text)):
        raise InputError(f"{WORKERS_VARIABLE} must be set to the number of workers")
    return int(text)


METHODS: dict[str, Callable[[Sequence[float]], float]] = {
    "average": statistics.fmean,
    "last": lambda values: values[-1],
    "p50": lambda values: float(np.percentile(values, 50)),
    "p90": lambda values: float(np.percentile(values, 90)),
    "total": lambda values: sum(values) / _worker_count(default=1),
    "average_aggregate": lambda values: statistics.fmean(values) * _worker_count(),
}


@dataclass(frozen=True)
class Metric:
    name: str
    pattern: re.Pattern[str]
    method: str

    def value_in(self, log: str) -> float:
        if not (matches := self.pattern.findall(log)):
            raise ZooError(f"the pattern of {self.name}, {self.pattern.pattern}, has no match")
        return METHODS[self.method](list(map(self._number, matches)))

    def _number(self, match: str) -> float:
        if _ONE_NUMBER.fullmatch(match.strip()):
            return float(match.replace(",", ""))
        if len(numbers := _DECIMAL.findall(match)) != 1:
            raise ZooError(f"the match {match!r:.80} of {self.name} must hold exactly one number")
        return float(numbers[0])


def from_result(result: dict[str, Any], folder: str) -> dict[str, float]:
    """Returns a result.json's examples per second, and its scores unless the data was synthetic."""
    if result.get("examples_per_sec") is None:
        raise ZooError("result.json has no examples_per_sec; train for two steps or more")
    synthetic = (record := run_record.read(folder)) and record.settings.get("use_synthetic_data")
    scores = {} if synthetic else result.get("metrics", {})
    if lost := [name for name, value in scores.items() if value is None]:
        raise ZooError(f"its {lost[0]} is not finite")
    return {"examples_per_sec": result["examples_per_sec"], **scores}
