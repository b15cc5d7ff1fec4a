"""The settings that the CIFAR-10 and ImageNet recipes share."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

import tensorflow as tf
from pydantic import Field, PositiveInt

from official.resnet.classifier.optimization import Optimization
from official.resnet.networks import Network
from official.utils import Group, InputContext, InputError, RunSettings, Scope, group, setting
from official.utils.data.images import transforms
from official.utils.data.input_fn import default_context

CIFAR10_MAIN, IMAGENET_MAIN = "official.resnet.cifar10_main", "official.resnet.imagenet_main"


@dataclass(frozen=True, kw_only=True)
class ImageInput(Group):
    """How images are augmented and batched, on any dataset."""

    help_topic: ClassVar[str] = "Augmentation and batches"
    input_settings: ClassVar[tuple[str, ...]] = ("mirror", "mix_up", "mx_mode")

    mirror: bool = setting(True, "Mirror half of the training images from left to right.")
    mix_up: bool = setting(
        False,
        "Train on blends of two examples and their labels, by shares from Beta(0.2, 0.2).",
        "mu",
    )
    mx_mode: Annotated[int, Field(ge=0, le=1)] = setting(
        0, "How mixup pairs examples: 0 with the batch shuffled, 1 with the batch reversed.", "mmd"
    )
    eval_batch_size: PositiveInt | None = setting(
        None,
        "The number of examples in one step of evaluation. Unset: batch_size.",
        scope=Scope.FREE,
    )
    num_parallel_calls: PositiveInt | None = setting(
        None,
        "How many batches of CIFAR-10, or images of ImageNet, to prepare at once.",
        *("npc", "datasets_num_parallel_batches"),
        scope=Scope.FREE,
    )

    def validate(self, settings: RunSettings) -> None:
        settings.require_effect(mx_mode=(self.mix_up or settings.eval_only, "mix_up"))


def with_mixup(
    batches: tf.data.Dataset, params: RunSettings, context: InputContext | None
) -> tf.data.Dataset:
    """Applies mixup to training batches, if `params` ask for it."""
    if not params.mix_up:
        return batches
    classes, reverse = len(params.label_names), params.mx_mode == 1
    return transforms.mixup(batches, classes, context or default_context(), reverse=reverse)


@dataclass(frozen=True, kw_only=True)
class ResNetSettings(RunSettings):
    """The base of an image classifier's settings. A main repeats a group to change its defaults.

    A main's class also has `default_base_rate` and `warms_up_by_default`, which the schedule
    follows unless the user gives a rate or a warm-up.
    """

    main: ClassVar[str] = ""
    """The module of the main that these are the settings of."""
    common_flags: ClassVar[tuple[str, ...]] = (
        *("data_dir", "model_dir", "recipe", "num_gpus", "network", "resnet_size", "batch_size"),
        *("train_epochs", "pretrained_model_checkpoint_path", "fine_tune", "eval_only"),
        "clean",
    )
    freezing: ClassVar[tuple[str, ...]] = ("fine_tune", "freeze_batch_norm")

    classifier = group(Network)
    optimization = group(Optimization)
    image_input = group(ImageInput)

    def validate(self) -> None:
        super().validate()
        if self.stop_threshold is not None and not 0 <= self.stop_threshold <= 1:
            raise InputError(f"stop_threshold is a fraction, as in 0.9; got {self.stop_threshold}")

    def for_export(self) -> Self:
        """Exports keep their channels last, which is the only layout that every CPU can run."""
        return self.replace(data_format=None) if self.data_format == "channels_first" else self

    @property
    def eval_batch(self) -> int:
        return self.eval_batch_size or self.batch_size
