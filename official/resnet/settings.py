"""The settings that the CIFAR-10 and ImageNet recipes share."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from official.models.resnet import Architecture, cifar_architecture
from official.utils import InputError, RunSettings, Scope, setting
from official.utils.flags.settings import Beta, Fraction, Listed

Depth = Annotated[int, Field(gt=0, le=2000)]
DecayPoints = Annotated[tuple[Fraction, ...], Listed]


@dataclass(frozen=True, kw_only=True)
class ResNetSettings(RunSettings):
    resnet_size: Depth = setting(50, "The depth.", "rs", "resnet_depth", scope=Scope.MODEL)
    resnet_version: Annotated[int, Field(ge=1, le=2)] = setting(
        1, "1, or 2 for pre-activation.", "rv", "version", "v", scope=Scope.MODEL
    )
    data_format: Literal["channels_first", "channels_last"] | None = setting(
        None, "The layout inside the network. Unset: channels_last.", "df", scope=Scope.FREE
    )
    resnet_d: bool = setting(False, "The ResNet-D stem and shortcuts.", scope=Scope.MODEL)
    fine_tune: bool = setting(False, "Train only the last layer.", "ft")
    bn_momentum: Fraction = setting(0.997, "The momentum of batch norm's moving statistics.")
    momentum: Beta = setting(0.9, "The optimizer's momentum.")
    weight_decay: NonNegativeFloat = setting(1e-4, "The loss gains this times sum(w^2) / 2.", "wd")
    nesterov: bool = setting(False, "Nesterov momentum.")
    enable_lars: bool = setting(False, "The LARS optimizer, with polynomial decay.", "el")
    learn_rate: PositiveFloat | None = setting(
        None, "The peak learning rate, whatever the batch size.", "lr", "learning_rate"
    )
    base_learning_rate: PositiveFloat | None = setting(
        None, "The peak rate for a batch of 256, which is scaled to the batch size."
    )
    lr_schedule: Literal["step", "cosine", "polynomial", "linear"] | None = setting(
        None, "step, cosine, polynomial or linear. Unset: step, or polynomial for LARS."
    )
    enable_cos: bool = setting(False, "The same as --lr_schedule cosine.", "ec")
    cos_alpha: Fraction = setting(1e-4, "The cosine's last rate, as a fraction of the peak.", "ca")
    end_learning_rate: NonNegativeFloat = setting(1e-4, "The polynomial's last rate.")
    warm_up: bool | None = setting(
        None, "Rise from zero over 5/90 of the run. Unset: for ImageNet and for LARS.", "wu"
    )
    warmup_epochs: NonNegativeFloat | None = setting(None, "Warm up for this long instead.")
    label_smoothing: Fraction = setting(0.0, "The share of a label that is spread out.", "lsm")
    mix_up: bool = setting(False, "Train on blends of two examples.", "mu")
    mx_mode: Annotated[int, Field(ge=0, le=1)] = setting(
        0, "Mixup's partners: 0 is the batch shuffled, 1 is it reversed.", "mmd"
    )
    eval_batch_size: PositiveInt | None = setting(None, "Unset: batch_size.", scope=Scope.FREE)
    decay_points: DecayPoints = setting(
        (), "The fractions of the run at which the learning rate falls to a tenth."
    )
    num_parallel_calls: PositiveInt | None = setting(
        None,
        "Input to prepare at once: batches of CIFAR-10, images of ImageNet.",
        *("npc", "datasets_num_parallel_batches"),
        scope=Scope.FREE,
    )
    label_names: tuple[str, ...] = setting((), "The classes.", scope=Scope.MODEL, flag=False)

    def validate(self) -> None:
        super().validate()
        if self.stop_threshold is not None and not 0 <= self.stop_threshold <= 1:
            raise InputError(f"stop_threshold is a fraction, as in 0.9; got {self.stop_threshold}")
        try:
            self.architecture  # noqa: B018
        except ValueError as error:
            raise InputError(str(error)) from None
        if not self.eval_only:
            schedule = self.schedule_name
            self.require_effect(
                base_learning_rate=(
                    not (self.learn_rate or self.enable_lars),
                    "SGD, and learn_rate unset",
                ),
                enable_cos=(self.lr_schedule in (None, "cosine"), "lr_schedule unset"),
                decay_points=(schedule == "step", "the step schedule"),
                cos_alpha=(schedule == "cosine", "the cosine schedule"),
                end_learning_rate=(schedule == "polynomial", "the polynomial schedule"),
                warmup_epochs=(self.warm_up is not False, "warm_up"),
                nesterov=(not self.enable_lars, "SGD, not LARS"),
                mx_mode=(self.mix_up, "mix_up"),
            )

    def for_export(self) -> Self:
        """Exports keep their channels last, which is the only layout that every CPU can run."""
        return self.replace(data_format=None) if self.data_format == "channels_first" else self

    @property
    def architecture(self) -> Architecture:
        return self.build_architecture(**self.architecture_options)

    @property
    def architecture_options(self) -> dict[str, Any]:
        return {
            "version": self.resnet_version,
            "bn_momentum": self.bn_momentum,
            "resnet_d": self.resnet_d,
        }

    def build_architecture(self, **options: Any) -> Architecture:
        """CIFAR-10's network, unless a recipe has another."""
        return cifar_architecture(self.resnet_size, **options)

    @property
    def default_base_rate(self) -> float:
        """For a batch of 256."""
        return 0.2

    @property
    def warms_up_by_default(self) -> bool:
        return False

    @property
    def schedule_name(self) -> str:
        implied = "cosine" if self.enable_cos else "polynomial" if self.enable_lars else "step"
        return self.lr_schedule or implied

    @property
    def l2_in_loss(self) -> float:
        """LARS applies the weight decay itself."""
        return 0.0 if self.enable_lars else self.weight_decay

    @property
    def eval_batch(self) -> int:
        return self.eval_batch_size or self.batch_size
