"""An image classifier's optimizer, learning-rate schedule and weight decay, with their settings."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import keras
import tensorflow as tf
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from official.resnet.networks import NETWORK
from official.utils import Group, Optimizers, RunSettings, setting
from official.utils.flags.fields import Beta, Fraction, Listed
from official.utils.training import schedules
from official.utils.training.optimizers import AdamW, Lars, Momentum

SGD_SETTINGS = ("enable_lars", "base_learning_rate", "momentum", "nesterov")
"""A user who gives one of these wants SGD or LARS."""
POLYNOMIAL_POWER = 2
ADAMW_RATE = 1e-3
_BLOCK = re.compile(r"\blayer\d+|(\w+_)?block_?\d+[a-z]?|\bgroup\d+|expanded_conv_\d+")


@dataclass(frozen=True, kw_only=True)
class Optimization(Group):
    """The settings of the optimizer, its schedule and the loss."""

    help_topic: ClassVar[str] = "The optimizer and its schedule"

    optimizer: Literal["sgd", "adamw"] = setting(
        "sgd",
        "The optimizer: sgd, with momentum, or adamw, whose weight_decay is decoupled from the "
        "loss. A ViT takes adamw unless you choose.",
    )
    layer_decay: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0,
        "Multiply the learning rate by this for each block between a layer and the head, or for "
        "each layer if their names show no blocks.",
    )
    momentum: Beta = setting(0.9, "The momentum of SGD or LARS.")
    weight_decay: NonNegativeFloat = setting(
        1e-4, "The strength of L2 regularisation: the loss gains this times sum(w^2) / 2.", "wd"
    )
    nesterov: bool = setting(False, "Use Nesterov's form of momentum.")
    enable_lars: bool = setting(
        False,
        "Train with LARS, which decays the weights itself. Its peak learning rate is 5, or 10, 25 "
        "and 32 from batch sizes of 8,192, 16,384 and 32,768.",
        "el",
    )
    learn_rate: PositiveFloat | None = setting(
        None,
        "The peak learning rate, which is not scaled by the batch size. Unset: 1e-3 for adamw.",
        "lr",
        "learning_rate",
    )
    base_learning_rate: PositiveFloat | None = setting(
        None, "The peak learning rate for a batch of 256. It is scaled in proportion to batch_size."
    )
    lr_schedule: Literal["step", "cosine", "polynomial", "linear"] | None = setting(
        None,
        "How the learning rate decays: step or cosine, or from the warm-up's end linear or "
        "polynomial, with power 2. Unset: step, or polynomial for LARS.",
    )
    decay_points: Annotated[tuple[Fraction, ...], Listed] = setting(
        (), "The fractions of the run at which the step schedule divides the learning rate by ten."
    )
    enable_cos: bool = setting(
        False, "Decay the learning rate as a cosine, as --lr_schedule cosine does.", "ec"
    )
    cos_alpha: Fraction = setting(
        1e-4, "The cosine schedule's last learning rate, as a fraction of its peak.", "ca"
    )
    end_learning_rate: NonNegativeFloat = setting(
        1e-4, "The polynomial schedule's last learning rate."
    )
    decay_end_step: PositiveInt | None = setting(
        None,
        "The step at which the polynomial schedule reaches its last rate. Unset: the run's last.",
    )
    warm_up: bool | None = setting(
        None,
        "Raise the learning rate from zero over the first 5/90 of the run. Unset: on for ImageNet"
        " without fine_tune, and for LARS.",
        "wu",
    )
    warmup_epochs: NonNegativeFloat | None = setting(
        None, "Raise the learning rate from zero over this many epochs."
    )
    label_smoothing: Fraction = setting(
        0.0, "In training, move this fraction of the target's probability onto all classes.", "lsm"
    )

    def validate(self, settings: RunSettings) -> None:
        if settings.eval_only:
            return
        shape = self.schedule_name
        needs_sgd = (self.optimizer == "sgd", "--optimizer sgd")
        settings.require_effect(**dict.fromkeys(SGD_SETTINGS, needs_sgd))
        scales_rate = not (self.learn_rate or self.enable_lars)
        settings.require_effect(
            base_learning_rate=(scales_rate, "SGD, and learn_rate unset"),
            enable_cos=(self.lr_schedule in (None, "cosine"), "lr_schedule unset"),
            decay_points=(shape == "step", "the step schedule"),
            cos_alpha=(shape == "cosine", "the cosine schedule"),
            end_learning_rate=(shape == "polynomial", "the polynomial schedule"),
            decay_end_step=(shape == "polynomial", "the polynomial schedule"),
            warmup_epochs=(self.warm_up is not False, "warm_up"),
            nesterov=(not self.enable_lars, "SGD, not LARS"),
        )

    @property
    def schedule_name(self) -> str:
        implied = "cosine" if self.enable_cos else "polynomial" if self.enable_lars else "step"
        return self.lr_schedule or implied

    @property
    def l2_in_loss(self) -> float:
        """The weight decay that the loss has. LARS and AdamW apply theirs themselves."""
        return 0.0 if self.enable_lars or self.optimizer == "adamw" else self.weight_decay


def optimizers(params: RunSettings) -> Optimizers:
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


def schedule(params: RunSettings, peak: float | None = None) -> schedules.Schedule:
    """The learning rate at each step: any warm-up to `peak`, and then the decay."""
    peak, total, warmup = peak or peak_rate(params), params.total_steps, warmup_steps(params)
    shape = params.optimization.schedule_name
    if shape == "cosine":
        decay = schedules.cosine(peak, total, params.cos_alpha)
    elif shape == "polynomial":
        decay = schedules.polynomial(
            peak, params.end_learning_rate, warmup, params.decay_end_step or total, POLYNOMIAL_POWER
        )
    elif shape == "linear":
        decay = schedules.polynomial(peak, 0.0, warmup, total, 1)
    else:
        boundaries = [int(round(point * total, 6)) for point in params.decay_points]
        decay = schedules.piecewise(boundaries, [peak / 10**n for n in range(len(boundaries) + 1)])
    return schedules.with_warmup(decay, peak, warmup)


def peak_rate(params: RunSettings) -> float:
    """`learn_rate` if it is given. SGD's otherwise grows with the batch, from the recipe's own."""
    if params.learn_rate:
        return params.learn_rate
    if params.optimizer == "adamw":
        return ADAMW_RATE
    if not params.enable_lars:
        return (params.base_learning_rate or params.default_base_rate) * params.batch_size / 256
    # The rates of the MLPerf v0.5 reference.
    rates = ((8192, 5.0), (16384, 10.0), (32768, 25.0))
    return next((rate for limit, rate in rates if params.batch_size < limit), 32.0)


def warmup_steps(params: RunSettings) -> int:
    """Five epochs in ninety, or fourteen for LARS's largest batches, scaled to the run."""
    if params.warmup_epochs is not None:
        return round(params.warmup_epochs * params.steps_per_epoch)
    by_default = params.enable_lars or params.warms_up_by_default
    if not (by_default if params.warm_up is None else params.warm_up):
        return 0
    epochs = 14 if params.enable_lars and params.batch_size >= 32768 else 5
    return round(params.total_steps * epochs / 90)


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


def regularizers(
    network: keras.Model, weight_decay: float, decays: Callable[[str], bool] = lambda path: True
) -> list[tf.Tensor]:
    """L2 on the trainable variables whose paths `decays` accepts, and the layers' own losses."""
    decayed = [each for each in network.trainable_variables if weight_decay and decays(each.path)]
    l2 = [weight_decay * tf.add_n([tf.nn.l2_loss(each) for each in decayed])] if decayed else []
    return [*l2, *(tf.cast(each, tf.float32) for each in network.losses)]


def is_not_batch_norm(path: str) -> bool:
    return not path.endswith(("/gamma", "/beta"))
