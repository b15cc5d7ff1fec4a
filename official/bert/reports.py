"""eval_results.txt, in the original's form."""

from collections.abc import Mapping
from typing import Any

EVAL_RESULTS = "eval_results.txt"


def eval_results(values: Mapping[str, Any]) -> dict[str, str]:
    return {EVAL_RESULTS: "".join(f"{name} = {values[name]:.8g}\n" for name in sorted(values))}
