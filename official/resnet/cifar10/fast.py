"""CIFAR-10 in minutes: the recipes `fast` and `fast93`, after Keller Jordan's airbench.

A frozen 2x2 convolution whitens the image. Its filters are fixed, so building the network needs no
data. The other filters start as the identity, and Muon trains them at --learn_rate. SGD trains the
last layer and batch norm's offsets. All learning rates fall linearly to zero. Each image is
mirrored in every other epoch, and moved by up to --shift pixels.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import tensorflow as tf
from pydantic import Field, PositiveFloat

from official.models.resnet import HEAD
from official.resnet.cifar10.inputs import Method
from official.resnet.classifier import optimization
from official.resnet.networks import FAST_DEPTH, FAST_PIXEL_SCALE, FAST_WIDTHS, NETWORK
from official.utils import Group, InputError, Optimizers, RunSettings, Scope, Subset, setting
from official.utils.data.images import transforms
from official.utils.flags.fields import Listed
from official.utils.training.optimizers import Momentum, Muon

FILTER_RATE = 0.09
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
_FAST93 = _FAST | {
    "model_dir": "runs/cifar10_fast93",
    "fast_widths": (64, 256, 256),
    "batch_size": 500,
    "train_epochs": 20,
    "learn_rate": 0.08,
    "shift": 2,
}
RECIPES = {"fast": _FAST, "fast93": _FAST93}

Widths = Annotated[
    tuple[Annotated[int, Field(gt=0, le=4096)], ...], Listed, Field(min_length=1, max_length=4)
]


@dataclass(frozen=True, kw_only=True)
class FastNetwork(Group):
    """The shape and the learning rates of the fast network on CIFAR-10."""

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

    def validate(self, settings: RunSettings) -> None:
        is_fast = settings.network == "fast"
        settings.require_effect(**dict.fromkeys(vars(self), (is_fast, "--network fast")))
        others = ("enable_lars", "base_learning_rate", "optimizer", "layer_decay", "fine_tune")
        needs = (not is_fast, "--network resnet, since the fast one trains with Muon")
        settings.require_effect(**dict.fromkeys(others, needs))
        if is_fast and settings.mlperf_log:
            raise InputError("mlperf_log describes SGD and LARS only, and not Muon")


def augment(images: tf.Tensor, seeds: tf.Tensor, params: RunSettings) -> tf.Tensor:
    """Shifts and mirrors the images, and fills the border by reflection."""
    shift, mirror = params.shift, params.mirror
    return transforms.shift_and_flip(images, seeds, pad=shift, flip=mirror, reflect=True)


def normalize(images: tf.Tensor) -> tf.Tensor:
    """Gives each colour channel mean 0 and variance 1 over CIFAR-10's training set."""
    return (tf.cast(images, tf.float32) - FAST_PIXEL_SCALE.mean) / FAST_PIXEL_SCALE.std


def optimizers(params: RunSettings) -> Optimizers:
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


METHOD = Method(
    augment,
    normalize,
    optimizers,
    scaling={"subtract": FAST_PIXEL_SCALE.mean, "divide_by": FAST_PIXEL_SCALE.std},
    alternates_mirroring=True,
)
