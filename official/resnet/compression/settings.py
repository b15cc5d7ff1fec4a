"""The settings of compression, under the flag names of the MLPerf ResNet's compression fork."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt

from official.models.resnet import Architecture
from official.resnet.settings import ResNetSettings
from official.utils import InputError, Scope, setting
from official.utils.flags.fields import Path, Weights

_MODES = {"1": "kl", "2": "maximum", "max": "maximum", "3": "percentile"}
Mode = Annotated[
    Literal["kl", "maximum", "percentile"],
    BeforeValidator(lambda value: _MODES.get(str(value).lower(), str(value).lower())),
]
Bits = Annotated[Literal[4, 8, 16], BeforeValidator(lambda v: int(v) if str(v).isdecimal() else v)]
_REPLACED = {
    ("pickle_model", "pm"): (
        "pickles can run code; give --pruned_dir, which `python -m official.resnet.prune` writes"
    ),
    ("version_t", "vt"): "the teacher's version comes from its run folder, --teacher_dir",
    ("kd_size", "ks"): "the teacher's depth comes from its run folder, --teacher_dir",
    ("final_size", "fs"): "the last width follows from --resnet_size, or from --pruned_dir",
    ("gap_start", "gst"): (
        "--gap_train acts from the first step; to start later, train first and give that run as "
        "--pretrained_model_checkpoint_path"
    ),
    ("oss_load", "osl"): "give --data_dir, as a mounted folder or a URL that TensorFlow reads",
    ("copy_num", "cnum"): "every replica is quantized; --num_gpus says how many there are",
}
TECHNIQUES = ("enable_kd", "gap_train", "gap_ft", "enable_quantize")


@dataclass(frozen=True, kw_only=True)
class CompressionSettings(ResNetSettings):
    """Adds distillation, pruning and quantization to a ResNet's settings."""

    help_topic: ClassVar[str] = "Distillation, pruning and quantization"
    source_paths: ClassVar[tuple[str, ...]] = (
        *ResNetSettings.source_paths,
        "teacher_dir",
        "pruned_dir",
    )
    names_of_code: ClassVar[tuple[str, ...]] = ("network", "teacher_network")
    refused: ClassVar[Mapping[str, str]] = {
        **ResNetSettings.refused,
        **{name: reason for names, reason in _REPLACED.items() for name in names},
    }

    enable_kd: bool = setting(
        False,
        "Also train the network to match the outputs of the one in teacher_dir (distillation).",
        "ek",
    )
    teacher_dir: Weights | None = setting(
        None, "The run folder or zoo: name of the trained network that distillation learns from."
    )
    temp_dst: PositiveFloat = setting(
        2.0, "Divide both networks' logits by this temperature in the distillation loss.", "tdst"
    )
    w_dst: NonNegativeFloat = setting(2.0, "Multiply the distillation loss by this.", "wdst")
    enable_at: bool = setting(
        False, "Also train the network to match the teacher's attention maps.", "eat"
    )
    w_at: NonNegativeFloat = setting(8.0, "Multiply the loss on the attention maps by this.", "wat")
    teacher_architecture: Architecture | None = setting(
        None, "The teacher's shape, which is read from teacher_dir.", flag=False
    )

    teacher_network: str | None = setting(
        None,
        "The teacher's --network, which is read from teacher_dir. Give it only if it is a "
        "MODULE:FUNCTION.",
    )
    teacher_settings: dict[str, Any] | None = setting(
        None, "The settings that shape the teacher and scale its pixels.", flag=False
    )

    gap_train: bool = setting(
        False,
        "Push batch norm's scales towards zero, so that channels can be pruned afterwards.",
        "gt",
    )
    gap_lambda: NonNegativeFloat = setting(
        1e-4, "The strength of gap_train: the loss gains this times sum(|scale|).", "gl"
    )
    gap_ft: bool = setting(False, "Fine-tune the pruned network in pruned_dir.", "gft")
    pruned_dir: Path | None = setting(
        None, "The folder that `python -m official.resnet.prune` wrote."
    )
    random_init: bool = setting(
        False, "Take only the pruned network's shapes, and start from random weights.", "ri"
    )
    pruned_filters: dict[str, PositiveInt] | None = setting(
        None,
        "The number of filters that each convolution has left after pruning.",
        scope=Scope.MODEL,
        flag=False,
    )

    enable_quantize: bool = setting(
        False,
        "Round weights and activations in training as integer inference will (quantization-aware "
        "training).",
        "eqz",
        scope=Scope.MODEL,
    )
    q_bits: Bits = setting(
        8,
        "Quantize to this many bits: 4, 8 or 16. The first and the last layer keep 8.",
        "qbt",
        scope=Scope.MODEL,
    )
    q_mode: Mode = setting(
        "kl",
        "How quantization chooses the range of a layer's input: kl (1), maximum (2) or percentile"
        " (3).",
        "qme",
    )
    online_quantize: bool = setting(
        False, "Keep adjusting the quantization ranges throughout training.", "oqz"
    )

    def validate(self) -> None:
        super().validate()
        self.require_resnet("enable_at", "gap_train", "gap_ft", "enable_quantize")
        if self.enable_at and self.teacher_network:
            raise InputError(f"enable_at needs a ResNet as the teacher, not {self.teacher_network}")
        for switch, folder in (("enable_kd", "teacher_dir"), ("gap_ft", "pruned_dir")):
            if getattr(self, switch) and not getattr(self, folder):
                raise InputError(f"{switch} needs {folder}")
        for name in ("gap_train", "enable_at", "random_init"):
            if getattr(self, name) and self.fine_tune:
                raise InputError(f"{name} needs to train the body, which fine_tune freezes")
        if self.gap_ft and self.pretrained_model_checkpoint_path:
            raise InputError("give pruned_dir or pretrained_model_checkpoint_path, not both")
        needs = {
            "enable_kd": ("teacher_dir", "temp_dst", "w_dst", "enable_at", "teacher_network"),
            "enable_at": ("w_at",),
            "gap_train": ("gap_lambda",),
            "gap_ft": ("pruned_dir", "random_init"),
            "enable_quantize": ("q_bits", "q_mode", "online_quantize"),
        }
        for switch, names in needs.items():
            self.require_effect(**dict.fromkeys(names, (getattr(self, switch), switch)))

    @property
    def compresses(self) -> bool:
        return any(getattr(self, name) for name in TECHNIQUES)

    @property
    def architecture_options(self) -> dict[str, Any]:
        return super().architecture_options | {"filters": self.pruned_filters}


def without_techniques(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, less those of how it was compressed and where its weights came from."""
    own = CompressionSettings.describe().keys() - ResNetSettings.describe().keys()
    dropped = own - {"pruned_filters"} | {"pretrained_model_checkpoint_path"}
    return {name: value for name, value in stored.items() if name not in dropped}
