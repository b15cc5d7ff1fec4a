"""Warns of a learning-rate schedule that does not fit the run, by asking the optimizers."""

import logging
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official import _internals as internals
from official.utils.flags.run_settings import RunSettings
from official.utils.training.contract import each_optimizer
from official.utils.training.model_fn import ModelFn
from official.utils.training.state.building import Update

_log = logging.getLogger(__name__)


def warn_if_reshaped(model_fn: ModelFn, before: RunSettings, now: RunSettings) -> bool:
    """Warns if a new length changes the learning rates, and returns whether it does."""
    if before.total_steps == now.total_steps:
        return False
    steps = _spread(max(before.total_steps, now.total_steps), 50)
    if is_reshaped := _rates(model_fn, before, steps) != _rates(model_fn, now, steps):
        _log.warning(
            "the run's length went from %d to %d steps, which reshapes its learning-rate "
            "schedule: the result will differ from that of a run that had this length throughout",
            before.total_steps,
            now.total_steps,
        )
    return is_reshaped


def _spread(total_steps: int, count: int) -> list[int]:
    return sorted(
        {int(step) for step in np.linspace(0, total_steps, count).clip(max=total_steps - 1)}
    )


def warn_if_ended(updates: Sequence[Update], total_steps: int, step: int) -> None:
    """Warns if training goes on to `step`, past the end of a schedule that decays."""
    for update in updates if step > total_steps else ():
        middle, end = _rates_of(update.optimizer, update.every, [total_steps // 2, total_steps + 1])
        if end <= middle / 5:
            _log.warning(
                "the learning-rate schedule of %r ends at step %d, at a rate of %.3g, but training "
                "goes on to step %d. Give train_steps in params, or train_epochs with "
                "num_train_examples",
                *(update.name, total_steps, end, step),
            )
            return


def _rates(model_fn: ModelFn, params: Any, steps: list[int]) -> list[tuple[str, list[float]]]:
    return [
        (name, _rates_of(subset.optimizer, every, steps))
        for name, subset, every in each_optimizer(model_fn.optimizers_fn(params))
    ]


def _rates_of(optimizer: keras.Optimizer, every: int, steps: list[int]) -> list[float]:
    optimizer = internals.inner_optimizers(optimizer)[0]
    before, rates = optimizer.iterations.numpy(), []
    for step in steps:
        optimizer.iterations.assign(step // every)
        rates.append(float(tf.convert_to_tensor(optimizer.learning_rate)))
    optimizer.iterations.assign(before)
    return rates
