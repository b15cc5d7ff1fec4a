"""The settings of dcgan_main, under the flag names of tensorflow/tpu."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from official.models import dcgan
from official.utils import InputError, RunSettings, Scope, setting
from official.utils.flags.run_settings import free
from official.utils.flags.settings import Beta, Path, Paths


@dataclass(frozen=True, kw_only=True)
class DcganSettings(RunSettings):
    refused: ClassVar[Mapping[str, str]] = {
        **RunSettings.refused,
        "num_shards": "every core of a TPU is used; for GPUs, give --num_gpus",
    }
    data_paths: ClassVar[tuple[str, ...]] = ("data_dir", "train_data_file", "test_data_file")
    remembered: ClassVar[tuple[str, ...]] = ("feature_model", "eval_samples", "eval_loss")

    dataset: Literal["mnist", "cifar", "folder"] = setting(
        "mnist", "mnist, cifar, or folder for colour images of your own.", scope=Scope.MODEL
    )
    train_data_file: Paths = free(
        (),
        "TFRecord files, in place of data_dir.",
        "mnist_train_data_file",
        "cifar_train_data_file",
    )
    test_data_file: Paths = free(
        (),
        "TFRecord files of the real images that evaluation compares with.",
        *("mnist_test_data_file", "cifar_test_data_file"),
    )
    skip_unreadable_images: bool = free(False, "Leave out files that do not decode.")
    image_size: Annotated[int, Field(le=256)] = setting(
        32, "The side of a folder's images: a power of two.", scope=Scope.MODEL
    )
    noise_dim: Annotated[int, Field(ge=1, le=4096)] = setting(
        64, "The size of the generator's input.", scope=Scope.MODEL
    )
    width: Annotated[int, Field(ge=1, le=512)] = setting(
        64, "Filters next to the image. The other layers grow with it.", scope=Scope.MODEL
    )
    loss: Literal["non_saturating", "minimax", "hinge", "wasserstein_gp"] = setting(
        "non_saturating", "non_saturating, minimax, hinge or wasserstein_gp.", scope=Scope.MODEL
    )
    gradient_penalty_weight: NonNegativeFloat = setting(10.0, "For wasserstein_gp.")
    spectral_norm: bool = setting(
        False, "Spectral normalisation in the discriminator, for batch norm.", scope=Scope.MODEL
    )
    discriminator_steps: PositiveInt = setting(1, "The generator learns once in this many steps.")
    learning_rate: PositiveFloat = setting(2e-4, "Adam's, for both networks.")
    beta_1: Beta = setting(0.5, "The decay of the gradient's running mean.")
    beta_2: Beta = setting(0.999, "The decay of its running square.")
    feature_model: Path | None = setting(
        None, "What scores the samples: an image classifier's run folder, or inception_v3."
    )
    eval_samples: Annotated[int, Field(ge=2, le=100_000)] = setting(
        5000, "Samples in an evaluation, and real images at most."
    )
    eval_loss: bool = free(True, "Evaluate both losses too.")
    model_dir: Path = "runs/dcgan"
    batch_size: PositiveInt = 1024
    train_steps: PositiveInt | None = 10_000
    steps_per_eval: PositiveInt | None = free(
        1000, "Steps between evaluations.", "train_steps_per_eval"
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
                gradient_penalty_weight=(self.has_penalty, "--loss wasserstein_gp"),
                data_dir=(not self.train_data_file, "no train_data_file"),
            )

    @property
    def has_penalty(self) -> bool:
        return self.loss == "wasserstein_gp"

    @property
    def architecture(self) -> dcgan.Architecture:
        if self.dataset == "mnist":
            return dcgan.mnist_architecture(self.width)
        return dcgan.colour_architecture(self.image_size, self.width)
