"""Describes a run's learning rates by asking its optimizers, whatever their schedules are."""

import logging
from typing import Any

import numpy as np

from official.utils.flags.run_settings import RunSettings
from official.utils.training.contract import each_optimizer
from official.utils.training.model_fn import ModelFn

_log = logging.getLogger(__name__)


def log_schedule(model_fn: ModelFn, settings: RunSettings) -> None:
    steps = _spread(settings.total_steps, 11)
    for name, rates in _rates(model_fn, settings, steps):
        changes = [
            f"{rate:.3g} at step {step}"
            for step, rate, before in zip(steps, rates, [None, *rates], strict=False)
            if rate != before
        ]
        _log.info("Learning rate of %s, sampled at each tenth: %s", name, ", ".join(changes))


def warn_if_reshaped(model_fn: ModelFn, before: RunSettings, now: RunSettings) -> None:
    if before.total_steps == now.total_steps:
        return
    steps = _spread(max(before.total_steps, now.total_steps), 50)
    if _rates(model_fn, before, steps) != _rates(model_fn, now, steps):
        _log.warning(
            "the run's length went from %d to %d steps, which reshapes its learning-rate "
            "schedule: the result will differ from that of a run that had this length throughout",
            before.total_steps,
            now.total_steps,
        )


def _spread(total_steps: int, count: int) -> list[int]:
    return sorted(
        {int(step) for step in np.linspace(0, total_steps, count).clip(max=total_steps - 1)}
    )


def _rates(model_fn: ModelFn, params: Any, steps: list[int]) -> list[tuple[str, list[float]]]:
    found = []
    for name, subset, every in each_optimizer(model_fn.optimizers_fn(params)):
        rates = []
        for step in steps:
            subset.optimizer.iterations.assign(step // every)
            rates.append(float(subset.optimizer.learning_rate))
        found.append((name, rates))
    return found
