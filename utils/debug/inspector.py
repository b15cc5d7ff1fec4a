"""Applies rules to a trace's steps in order. Each rule is reported at most once."""

from collections.abc import Iterator, Sequence

from official.utils.debug.config import modes
from official.utils.debug.rules import Fault, Rule, name_of
from official.utils.debug.trial import Trial, Unavailable


class RuleChecker:
    """Applies rules to the steps that it has not seen yet, each time it is asked."""

    def __init__(self, trial: Trial, rules: Sequence[Rule], *, from_start: bool = True) -> None:
        """Checks from the first saved step, or from the newest if `from_start` is false."""
        self._trial = trial
        trial.live = False
        self._not_fired = list(rules)
        self._next = 0 if from_start else max(0, len(trial.steps(modes.TRAIN)) - 1)
        self.unchecked = {name_of(rule): "no training step was saved" for rule in rules}
        """The rules that have not been able to judge any step, and why."""

    def new_findings(self) -> Iterator[tuple[str, str]]:
        """Yields the name of each rule that fires, with a message about what it found."""
        self._trial.refresh()
        steps = self._trial.steps(modes.TRAIN)
        # With no new step, there may still be a new evaluation.
        for index in range(max(0, min(self._next, len(steps) - 1)), len(steps)):
            for rule in list(self._not_fired):
                if faults := self._check(rule, steps[: index + 1]):
                    self._not_fired.remove(rule)
                    yield name_of(rule), _describe(rule, faults)
        self._next = len(steps)

    def _check(self, rule: Rule, steps: Sequence[int]) -> list[Fault]:
        name = name_of(rule)
        try:
            faults = list(rule.check(self._trial, steps))
        except Unavailable as reason:
            if name in self.unchecked:
                self.unchecked[name] = str(reason)
            return []
        self.unchecked.pop(name, None)
        return faults


def _describe(rule: Rule, faults: Sequence[Fault]) -> str:
    first, others = faults[0], len(faults) - 1
    more = f" (and {others} more {'tensor' if others == 1 else 'tensors'})" if others else ""
    what = f"{first.tensor} {first.symptom}{more}"
    return f"{name_of(rule)} at step {first.step}: {what}. Likely cause: {rule.cause}."
