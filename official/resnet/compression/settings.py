"""The settings of compression, under the flag names of the MLPerf ResNet's compression fork."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat

from official.models.resnet import Architecture
from official.resnet.networks import require_resnet
from official.utils import Group, InputError, RunSettings, Scope, setting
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


@dataclass(frozen=True, kw_only=True)
class Compression(Group):
    """The settings of distillation, pruning and quantization."""

    help_topic: ClassVar[str] = "Distillation, pruning and quantization"
    source_paths: ClassVar[tuple[str, ...]] = ("teacher_dir", "pruned_dir")
    names_of_code: ClassVar[tuple[str, ...]] = ("teacher_network",)
    refused: ClassVar[Mapping[str, str]] = {
        name: reason for names, reason in _REPLACED.items() for name in names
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

    def validate(self, settings: RunSettings) -> None:
        require_resnet(settings, "enable_at", "gap_train", "gap_ft", "enable_quantize")
        if self.enable_at and self.teacher_network:
            raise InputError(f"enable_at needs a ResNet as the teacher, not {self.teacher_network}")
        for switch, folder in (("enable_kd", "teacher_dir"), ("gap_ft", "pruned_dir")):
            path = getattr(self, folder)
            if getattr(self, switch) and not path:
                raise InputError(f"{switch} needs {folder}")
            is_model_dir = path and os.path.abspath(path) == os.path.abspath(settings.model_dir)
            if settings.clean and is_model_dir:
                raise InputError(f"clean would remove {folder}; use another model_dir")
        for name in ("gap_train", "enable_at", "random_init"):
            if getattr(self, name) and settings.fine_tune:
                raise InputError(f"{name} needs to train the body, which fine_tune freezes")
        if self.gap_ft and settings.pretrained_model_checkpoint_path:
            raise InputError("give pruned_dir or pretrained_model_checkpoint_path, not both")
        needs = {
            "enable_kd": ("teacher_dir", "temp_dst", "w_dst", "enable_at", "teacher_network"),
            "enable_at": ("w_at",),
            "gap_train": ("gap_lambda",),
            "gap_ft": ("pruned_dir", "random_init"),
            "enable_quantize": ("q_bits", "q_mode", "online_quantize"),
        }
        for switch, names in needs.items():
            settings.require_effect(**dict.fromkeys(names, (getattr(self, switch), switch)))

    @property
    def is_on(self) -> bool:
        return self.enable_kd or self.gap_train or self.gap_ft or self.enable_quantize
