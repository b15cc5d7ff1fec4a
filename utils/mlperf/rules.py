"""Reads a benchmark's rules and reference convergence points from mlperf-logging."""

import json
import logging
import re
import statistics
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple
from unittest import mock

from mlperf_logging import benchmark_meta
from mlperf_logging.compliance_checker import mlp_compliance
from mlperf_logging.compliance_checker.mlp_parser.ruleset_400 import LogLine

_log = logging.getLogger(__name__)

RULESETS = {"resnet": "4.0.0", "bert": "5.0.0"}
"""For each benchmark, the last version of MLPerf Training that had it."""
MARK = ":::MLLOG "


class ReferencePoint(NamedTuple):
    """How the reference implementation converged at one batch size."""

    hyperparameters: Mapping[str, Any]
    epochs: float
    """The mean over its runs, without the fastest and the slowest. For BERT it counts examples."""


def reference_points(benchmark: str) -> dict[int, ReferencePoint]:
    """Returns the points by batch size, in rising order, or none if MLPerf lacks the benchmark."""
    if benchmark not in RULESETS:
        return {}
    name = f"training_{RULESETS[benchmark]}/rcps_{benchmark}.json"
    rows = json.loads(resources.files("mlperf_logging").joinpath("rcp_checker", name).read_bytes())
    return {
        row["BS"]: ReferencePoint(
            row["Hyperparams"], statistics.fmean(sorted(row["Epochs to converge"])[1:-1])
        )
        for row in sorted(rows.values(), key=lambda row: row["BS"])
    }


def reference_hyperparameters(benchmark: str, batch_size: int) -> Mapping[str, Any]:
    """Returns the reference's hyperparameters at this batch size, or warns and returns none."""
    points = reference_points(benchmark)
    if batch_size not in points:
        _log.warning(
            "MLPerf has no reference convergence point for %s at a batch of %d, so the recipe's "
            "hyperparameters are only a starting point. MLPerf has points for batches of %s",
            *(benchmark, batch_size, ", ".join(map(str, points))),
        )
        return {}
    return points[batch_size].hyperparameters


def required_runs(benchmark: str) -> int:
    return int(benchmark_meta.get_result_file_counts("training")[benchmark])


def closed_division_faults(
    benchmark: str, batch_size: int, hyperparameters: Mapping[str, Any]
) -> list[str]:
    """Returns what MLPerf's checkers would reject in a log with these entries."""
    entries, ruleset = {"global_batch_size": batch_size, **hyperparameters}, RULESETS[benchmark]
    lines = [LogLine(key, 0, key, {"value": v, "metadata": {}}, 0) for key, v in entries.items()]
    checker = mlp_compliance.make_checker("training", ruleset, quiet=True, werror=False)
    with mock.patch.object(mlp_compliance, "logging"):  # which would configure the root logger
        checker.check_loglines(lines, f"training_{ruleset}/closed_{benchmark}.yaml")
    faults = []
    for key, message in checker.overwritable.items():
        test = re.search(r"(?:failed test|CHECK code):\s*(.*)", message)
        if key in entries and test:
            faults.append(f"{key} is {entries[key]}, which fails the check {test[1].strip()}")
    if batch_size > (largest := max(reference_points(benchmark))):
        faults.append(f"batch_size is over {largest}, the largest whose convergence can be checked")
    return faults
