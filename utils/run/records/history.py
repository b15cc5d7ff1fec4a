"""A run's evaluations. The best score, patience and a reached threshold all follow from them."""

import math
from collections.abc import Mapping
from typing import Any

from official.utils.errors import InputError
from official.utils.misc.model_helpers import past_stop_threshold
from official.utils.run.experiment import Experiment

Evaluation = Mapping[str, Any]


class History:
    def __init__(self, experiment: Experiment, evaluations: list[Evaluation]) -> None:
        self.evaluations = evaluations
        self._metric = experiment.metric
        self._sign = 1 if experiment.higher_is_better else -1
        self._settings, self._starts_with_head = experiment.params, experiment.has_two_stages

    def add(self, evaluation: Evaluation) -> None:
        if self._metric and self._metric not in evaluation:
            raise InputError(f"no metric is named {self._metric!r}; there are {list(evaluation)}")
        self.evaluations.append(evaluation)

    def covers(self, step: int) -> bool:
        return bool(self.evaluations) and self.evaluations[-1]["global_step"] == step

    @property
    def best(self) -> Evaluation | None:
        """The first evaluation with the best score. With keep_best, the loss breaks a tie.

        A fitted head stays the best until it is beaten by more than its score's standard error,
        since a smaller gain on few examples is as often a loss on others.
        """

        def rank(each: Evaluation) -> tuple[float, float]:
            return self._score(each), -((self._settings.keep_best and each.get("loss")) or 0)

        if not (self._metric and self.evaluations):
            return None
        first, best = self.evaluations[0], max(self.evaluations, key=rank)
        share = self._score(first)
        if self._starts_with_head and not first["global_step"] and 0 <= share <= 1:
            error = math.sqrt(share * (1 - share) / first["eval_examples"])
            return best if self._score(best) > share + error else first
        return best

    def stop_reason(self) -> str | None:
        settings, best = self._settings, self.best
        if best is None:
            return None
        threshold = settings.stop_threshold
        if threshold is not None and past_stop_threshold(
            self._sign * threshold, self._score(self.evaluations[-1])
        ):
            return "threshold"
        # An evaluation that only a cap brought about does not use up patience.
        waited = sum(
            each["global_step"] > best["global_step"] and settings.evaluates_at(each["global_step"])
            for each in self.evaluations
        )
        return "patience" if settings.patience and waited >= settings.patience else None

    def _score(self, evaluation: Evaluation) -> float:
        score = evaluation.get(self._metric or "")
        return -math.inf if score is None or math.isnan(score) else self._sign * score


def metrics_of(evaluation: Evaluation) -> dict[str, float]:
    """An evaluation without its step, and without the number of examples in each set."""
    counts = ("global_step", "eval_examples")
    return {k: v for k, v in evaluation.items() if k.rpartition("/")[2] not in counts}
