"""The settings that the CIFAR-10 and ImageNet recipes share."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from official.utils import InputError, RunSettings, Scope, setting
from official.utils.flags.settings import Fraction, Listed

Depth = Annotated[int, Field(gt=0, le=2000)]
DecayPoints = Annotated[tuple[Fraction, ...], Listed]


@dataclass(frozen=True, kw_only=True)
class ResNetSettings(RunSettings):
    resnet_size: Depth = setting(50, "The depth.", "rs", scope=Scope.MODEL)
    resnet_version: Annotated[int, Field(ge=1, le=2)] = setting(
        1, "1, or 2 for pre-activation.", "rv", "version", "v", scope=Scope.MODEL
    )
    data_format: Literal["channels_first", "channels_last"] | None = setting(
        None, "The layout inside the network. Unset: channels_last.", "df", scope=Scope.FREE
    )
    fine_tune: bool = setting(False, "Train only the last layer.", "ft")
    bn_momentum: Fraction = setting(0.997, "The momentum of batch norm's moving statistics.")
    momentum: Annotated[float, Field(ge=0, lt=1)] = setting(0.9, "The optimizer's momentum.")
    weight_decay: NonNegativeFloat = setting(1e-4, "The loss gains this times sum(w^2) / 2.", "wd")
    decay_points: DecayPoints = setting(
        (), "The fractions of the run at which the learning rate falls to a tenth."
    )
    num_parallel_calls: PositiveInt | None = setting(
        None,
        "Input batches to prepare at once.",
        *("npc", "datasets_num_parallel_batches"),
        scope=Scope.FREE,
    )
    label_names: tuple[str, ...] = setting((), "The classes.", scope=Scope.MODEL, flag=False)

    def validate(self) -> None:
        super().validate()
        if self.stop_threshold is not None and not 0 <= self.stop_threshold <= 1:
            raise InputError(f"stop_threshold is a fraction, as in 0.9; got {self.stop_threshold}")
