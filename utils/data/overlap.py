"""Finds the evaluation examples that repeat training examples, and scores the others alone."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

_log = logging.getLogger(__name__)

Rows = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Overlap:
    is_repeat: np.ndarray
    """For each evaluation example, whether the network cannot tell it from a training example."""
    numbered_by: str = "example"
    """The record or prediction that holds the number of each row's example."""

    @property
    def count(self) -> int:
        return int(self.is_repeat.sum())

    def warn(self, origin: str) -> None:
        if self.count:
            _log.warning(
                "%d of the %d evaluation examples in %s repeat training examples, which may "
                "flatter the score",
                *(self.count, len(self.is_repeat), origin),
            )

    def score_without(
        self, metric: str, records: Rows, predictions: Rows, scores: Callable[[Rows], Mapping]
    ) -> dict[str, float]:
        """Works METRIC_without_overlap out from the rows that an evaluation has kept.

        The result is empty if no example is a repeat, or if all are.
        """
        is_new = ~self.is_repeat[{**predictions, **records}[self.numbered_by]]
        if is_new.all() or not is_new.any():
            return {}
        found = {}
        if records:
            labels, guesses = (records[name][is_new] for name in ("label", "guess"))
            found["accuracy"] = (labels == guesses).reshape(len(labels), -1).all(1).mean()
            if labels.ndim == 2:
                found["f1"] = 2 * (labels & guesses).sum() / max(1, labels.sum() + guesses.sum())
        if predictions:
            found |= scores({name: rows[is_new] for name, rows in predictions.items()})
        return {f"{metric}_without_overlap": float(found[metric])} if metric in found else {}
