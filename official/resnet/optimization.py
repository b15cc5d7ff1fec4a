"""The optimizer and the learning-rate schedule that a ResNet's settings describe."""

import itertools
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras

from official.resnet.settings import ResNetSettings
from official.utils import Optimizers
from official.utils.training import schedules
from official.utils.training.optimizers import AdamW, Lars, Momentum

NETWORK = "resnet"
POLYNOMIAL_POWER = 2
ADAMW_RATE = 1e-3
_BLOCK = re.compile(r"\blayer\d+|(\w+_)?block_?\d+[a-z]?|\bgroup\d+|expanded_conv_\d+")


def optimizers(params: ResNetSettings) -> Optimizers:
    rate = schedule(params)
    optimizer: Any
    if params.enable_lars:
        optimizer = Lars(rate, params.momentum, params.weight_decay)
    elif params.optimizer == "adamw":
        optimizer = AdamW(rate, params.weight_decay)
    else:
        optimizer = Momentum(rate, params.momentum, params.nesterov)
    if params.layer_decay != 1:
        optimizer.rate_factors = partial(_decayed_by_depth, params.layer_decay)
    return {NETWORK: optimizer}


def _decayed_by_depth(decay: float, variables: Sequence[keras.Variable]) -> list[float]:
    """The stem, each block, and what follows the last block are one level each.

    In a network whose names show no blocks, each layer is a level.
    """
    blocks = [match and match[0] for each in variables for match in [_BLOCK.search(each.path)]]
    if not any(blocks):
        blocks = [each.path.rpartition("/")[0] for each in variables]
    levels = {block: level for level, block in enumerate(filter(None, dict.fromkeys(blocks)), 1)}
    end = max(place for place, block in enumerate(blocks) if block)
    found = itertools.accumulate((levels.get(block or "", 0) for block in blocks), max)
    depths = [level if place <= end else len(levels) + 1 for place, level in enumerate(found)]
    return [decay ** (depths[-1] - depth) for depth in depths]


def schedule(params: ResNetSettings, peak: float | None = None) -> schedules.Schedule:
    peak, total, warmup = peak or peak_rate(params), params.total_steps, warmup_steps(params)
    if params.schedule_name == "cosine":
        decay = schedules.cosine(peak, total, params.cos_alpha)
    elif params.schedule_name == "polynomial":
        decay = schedules.polynomial(
            peak, params.end_learning_rate, warmup, params.decay_end_step or total, POLYNOMIAL_POWER
        )
    elif params.schedule_name == "linear":
        decay = schedules.polynomial(peak, 0.0, warmup, total, 1)
    else:
        boundaries = [int(round(point * total, 6)) for point in params.decay_points]
        decay = schedules.piecewise(boundaries, [peak / 10**n for n in range(len(boundaries) + 1)])
    return schedules.with_warmup(decay, peak, warmup)


def peak_rate(params: ResNetSettings) -> float:
    if params.learn_rate:
        return params.learn_rate
    if params.optimizer == "adamw":
        return ADAMW_RATE
    if not params.enable_lars:
        return (params.base_learning_rate or params.default_base_rate) * params.batch_size / 256
    # The rates of the MLPerf v0.5 reference.
    rates = ((8192, 5.0), (16384, 10.0), (32768, 25.0))
    return next((rate for limit, rate in rates if params.batch_size < limit), 32.0)


def warmup_steps(params: ResNetSettings) -> int:
    """Five epochs in ninety, or fourteen for LARS's largest batches, scaled to the run."""
    if params.warmup_epochs is not None:
        return round(params.warmup_epochs * params.steps_per_epoch)
    by_default = params.enable_lars or params.warms_up_by_default
    if not (by_default if params.warm_up is None else params.warm_up):
        return 0
    epochs = 14 if params.enable_lars and params.batch_size >= 32768 else 5
    return round(params.total_steps * epochs / 90)
