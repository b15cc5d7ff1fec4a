"""CIFAR-10 in minutes: the recipes `fast` and `fast93`, after Keller Jordan's airbench."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeGuard

import tensorflow as tf
from pydantic import Field, PositiveFloat

from official.models.resnet import HEAD
from official.resnet import optimization
from official.resnet.compression.settings import CompressionSettings
from official.resnet.networks import FAST_DEPTH, FAST_WIDTHS
from official.resnet.optimization import NETWORK
from official.utils import InputError, Optimizers, Scope, Subset, setting
from official.utils.data import transforms
from official.utils.flags.fields import Listed
from official.utils.training.optimizers import Momentum, Muon

FILTER_RATE = 0.09
CHANNEL_MEANS, CHANNEL_DEVIATIONS = (125.3, 123.0, 113.6), (63.1, 62.2, 66.6)
_FAST = {
    "network": "fast",
    "model_dir": "runs/cifar10_fast",
    "batch_size": 250,
    "train_epochs": 6.5,
    "lr_schedule": "linear",
    "momentum": 0.85,
    "nesterov": True,
    "weight_decay": 0.0,
    "label_smoothing": 0.2,
    "bn_momentum": 0.6,
    "shift": 1,
    "epochs_between_evals": 7,
}
_WIDER = _FAST | {
    "fast_widths": (64, 256, 256),
    "batch_size": 500,
    "train_epochs": 20,
    "learn_rate": 0.08,
    "shift": 2,
}
RECIPES = {
    "fast": _FAST,
    "fast93": _WIDER | {"model_dir": "runs/cifar10_fast93"},
    "fast94": _WIDER | {"model_dir": "runs/cifar10_fast94"},  # the released name of fast93
}

Widths = Annotated[
    tuple[Annotated[int, Field(gt=0, le=4096)], ...], Listed, Field(min_length=1, max_length=4)
]


@dataclass(frozen=True, kw_only=True)
class FastSettings(CompressionSettings):
    """Adds the shape and the learning rates of the fast network on CIFAR-10."""

    help_topic: ClassVar[str] = "The fast recipes"

    fast_widths: Widths = setting(
        FAST_WIDTHS, "The number of channels in each group of the fast network.", scope=Scope.MODEL
    )
    fast_depth: Annotated[int, Field(gt=0, le=16)] = setting(
        FAST_DEPTH,
        "The number of convolutions in each group of the fast network.",
        scope=Scope.MODEL,
    )
    head_rate: PositiveFloat = setting(
        800.0, "The peak learning rate of the fast network's last layer."
    )
    bias_rate: PositiveFloat = setting(
        25.0, "The peak learning rate of the offsets in the fast network's batch norms."
    )

    def validate(self) -> None:
        super().validate()
        is_fast = self.network == "fast"
        own = ("fast_widths", "fast_depth", "head_rate", "bias_rate")
        others = ("enable_lars", "base_learning_rate", "optimizer", "layer_decay", "fine_tune")
        self.require_effect(**dict.fromkeys(own, (is_fast, "--network fast")))
        self.require_effect(
            **dict.fromkeys(
                others, (not is_fast, "--network resnet, since the fast one trains with Muon")
            )
        )
        if is_fast and self.mlperf_log:
            raise InputError("mlperf_log describes SGD and LARS only, and not Muon")


def is_chosen(params: Any) -> TypeGuard[FastSettings]:
    return isinstance(params, FastSettings) and params.network == "fast"


def augment(
    batch: tf.Tensor, seeds: tf.Tensor | None, *, shift: int, flip: bool = True
) -> tf.Tensor:
    """Shifts and flips uint8 images if there are seeds, and fills the border by reflection."""
    if seeds is None:
        return batch
    return transforms.shift_and_flip(batch, seeds, pad=shift, flip=flip, reflect=True)


def normalize(batch: tf.Tensor) -> tf.Tensor:
    """Gives each colour channel mean 0 and variance 1 over CIFAR-10's training set."""
    return (tf.cast(batch, tf.float32) - CHANNEL_MEANS) / CHANNEL_DEVIATIONS


def optimizers(params: FastSettings) -> Optimizers:
    """Muon for the filters, at `learn_rate`, and SGD with `momentum` for the rest."""

    def sgd(peak: float) -> Momentum:
        return Momentum(optimization.schedule(params, peak), params.momentum, params.nesterov)

    rate = optimization.schedule(params, params.learn_rate or FILTER_RATE)
    muon = Muon(rate, momentum=0.6, newton_steps=3, renormalize=True)
    return {
        NETWORK: [
            Subset(muon, lambda variable: len(variable.shape) == 4),
            Subset(sgd(params.head_rate), lambda variable: variable.path.startswith(HEAD)),
            Subset(sgd(params.bias_rate), lambda variable: variable.name == "beta"),
        ]
    }
