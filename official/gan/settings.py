"""The settings of dcgan_main for its images, scores and loss, under tensorflow/tpu's names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from official.models import dcgan
from official.utils import Group, InputError, RunSettings, Scope, setting
from official.utils.flags.fields import Beta, Path, Paths, Weights, free


@dataclass(frozen=True, kw_only=True)
class Objective(Group):
    """The adversarial loss, and what keeps it stable."""

    loss: Literal["non_saturating", "minimax", "hinge", "wasserstein_gp"] = setting(
        "non_saturating",
        "The adversarial loss: non_saturating, minimax, hinge or wasserstein_gp.",
        scope=Scope.MODEL,
    )
    label_smoothing: Beta = setting(
        0.0,
        "Move the discriminator's target for real images this share of the way from 1 to 0.5. It "
        "applies to the minimax and non_saturating losses.",
    )
    gradient_penalty_weight: NonNegativeFloat = setting(
        10.0, "Multiply wasserstein_gp's gradient penalty by this."
    )
    spectral_norm: bool = setting(
        False,
        "Give the discriminator spectral normalisation in place of batch norm.",
        scope=Scope.MODEL,
    )
    discriminator_steps: PositiveInt = setting(
        1, "Update the generator once in this many steps, and the discriminator in all of them."
    )

    def validate(self, settings: RunSettings) -> None:
        if not settings.eval_only:
            settings.require_effect(
                gradient_penalty_weight=(self.has_penalty, "--loss wasserstein_gp"),
                label_smoothing=(self.has_labels, "--loss minimax or non_saturating"),
            )

    @property
    def has_labels(self) -> bool:
        return self.loss in ("minimax", "non_saturating")

    @property
    def has_penalty(self) -> bool:
        return self.loss == "wasserstein_gp"


@dataclass(frozen=True, kw_only=True)
class GanSettings(RunSettings):
    """The real images and the scores. dcgan_main adds the hyperparameters."""

    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "upstream": {
            "loss": "minimax",
            "label_smoothing": 0.25,
            "eval_loss": False,
            "iterations_per_loop": 100,
        }
    }
    refused: ClassVar[Mapping[str, str]] = {
        "num_shards": "every core of a TPU is used; for GPUs, give --num_gpus"
    }
    common_flags: ClassVar[tuple[str, ...]] = (
        *("dataset", "data_dir", "model_dir", "num_gpus", "batch_size", "train_steps", "loss"),
        *("image_size", "feature_model", "ema_decay", "eval_only", "recipe", "clean"),
    )
    data_paths: ClassVar[tuple[str, ...]] = ("data_dir", "train_data_file", "test_data_file")
    source_paths: ClassVar[tuple[str, ...]] = ("feature_model",)
    evaluation_settings: ClassVar[tuple[str, ...]] = ("feature_model", "eval_samples", "eval_loss")
    input_settings: ClassVar[tuple[str, ...]] = (
        *(*data_paths, "dataset", "skip_unreadable_images", "image_size", "noise_dim"),
        *("batch_size", "eval_samples"),
    )

    dataset: Literal["mnist", "cifar", "folder"] = setting(
        "mnist",
        "The images to learn from: mnist, cifar, or folder for colour images of your own.",
        scope=Scope.MODEL,
    )
    train_data_file: Paths = free(
        (),
        "Train on these TFRecord files, in place of data_dir.",
        "mnist_train_data_file",
        "cifar_train_data_file",
    )
    test_data_file: Paths = free(
        (),
        "Compare the samples with the real images in these TFRecord files.",
        *("mnist_test_data_file", "cifar_test_data_file"),
    )
    skip_unreadable_images: bool = free(
        False, "Leave out images that do not decode, instead of stopping."
    )
    image_size: Annotated[int, Field(le=256)] = setting(
        32,
        "Resize a folder's images to this height and width in pixels, which is a power of two.",
        scope=Scope.MODEL,
    )
    feature_model: Weights | None = setting(
        None,
        "Score the samples with the features of this network: an image classifier's run folder, "
        "zoo:fast-cifar10, or inception_v3.",
    )
    eval_samples: Annotated[int, Field(ge=2, le=100_000)] = setting(
        5000,
        "How many samples an evaluation draws. It compares them with at most as many real images.",
    )
    eval_loss: bool = free(True, "Also report both networks' losses in each evaluation.")
    model_dir: Path = "runs/dcgan"
    steps_per_eval: PositiveInt | None = free(
        1000,
        "Evaluate, and draw a grid of samples, once in this many steps.",
        "train_steps_per_eval",
    )

    def validate(self) -> None:
        super().validate()
        try:
            self.architecture  # noqa: B018
        except ValueError as error:
            raise InputError(str(error)) from None
        scored = (self.feature_model or self.eval_only, "feature_model: losses rank no samples")
        self.require_effect(stop_threshold=scored, patience=scored, mlperf_log=scored)
        if not self.eval_only:
            self.require_effect(
                image_size=(self.dataset == "folder", "--dataset folder"),
                data_dir=(not self.train_data_file, "no train_data_file"),
            )

    @property
    def architecture(self) -> dcgan.Architecture:
        if self.dataset == "mnist":
            return dcgan.mnist_architecture(self.width)
        return dcgan.colour_architecture(self.image_size, self.width)
