"""Writes eval_results.txt as google-research/bert does."""

from collections.abc import Mapping
from typing import Any

from official.utils import Outcome

EVAL_RESULTS = "eval_results.txt"


def eval_results(values: Mapping[str, Any], data: object = None) -> dict[str, str]:
    """The file's text by its name: a line for each number, and one that names the `data`."""
    lines = [f"{name} = {values[name]:.8g}\n" for name in sorted(values)]
    about = [f"eval_data = {data}\n"] if data else []
    return {EVAL_RESULTS: "".join([*lines, *about])}


def of_outcome(outcome: Outcome) -> dict[str, str]:
    """That file for a run's last evaluation, or nothing if the run had none."""
    return eval_results(outcome.evaluation, outcome.data) if outcome.evaluation else {}
