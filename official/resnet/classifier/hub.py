"""Reads the safetensors of a ResNet, a ViT or DINOv2, from the Hugging Face hub or a folder."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from official.models.resnet import HEAD, IMAGENET_BLOCKS, imagenet_architecture
from official.utils import InputError, hub_files

TESTED = (
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
)
"""The weights whose outputs benchmarks/hub_parity.py compares with their own library's."""

Json = dict[str, Any]

_RESIZES = {2: "pil_bilinear", 3: "pil_bicubic"}  # by Pillow's numbers
_UNCROPPED_FROM = 384  # the size from which transformers' ResNets see the whole image
_NORM_WEIGHTS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
    "num_batches_tracked": "updates",
}
_VIT_NAMES = (
    (r"^(vit|dinov2)\.", ""),
    (r"^classifier", HEAD),
    (r"^layernorm", "final_norm"),
    (r"\.cls_token$", ".class_token"),
    (r"\.position_embeddings$", ".positions"),
    (r"patch_embeddings\.projection", "patches"),
    (r"^encoder\.layer\.(\d+)", r"layer\1"),
    (r"attention\.attention\.", ""),
    (r"attention\.output", "attention_output"),
    (r"\.dense", ""),
    ("layernorm_before|norm1", "attention_norm"),
    ("layernorm_after|norm2", "output_norm"),
    (r"mlp\.fc1", "intermediate"),
    (r"mlp\.fc2", "output"),
    (r"layer_scale1\.lambda1", "attention_scale"),
    (r"layer_scale2\.lambda1", "output_scale"),
    (r"norm\.weight$", "norm.gamma"),
    (r"norm\.bias$", "norm.beta"),
    (r"weight$", "kernel"),
    (r"\.", "/"),
)


def settings_of(source: str) -> Json:
    """The ImagenetSettings that give the model its own architecture and preprocessing."""
    config = hub_files.read_json(source, "config.json")
    try:
        return _kind(source, config).settings(source, config)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{source}: its configuration is not supported: {error!r}") from None


def label_names(source: str) -> tuple[str, ...]:
    """The name of each output. timm's ImageNet models have none, and are numbered."""
    config = hub_files.read_json(source, "config.json")
    names = config.get("id2label") or config.get("label_names") or {}
    if not isinstance(names, dict):
        return tuple(names)
    count = config.get("num_classes", len(names))
    return tuple(names.get(str(number), f"#{number + 1}") for number in range(count))


def weights(source: str) -> dict[str, np.ndarray]:
    """In our names and layouts. A tensor that has no place here keeps its name."""
    converted, kind = {}, _kind(source, hub_files.read_json(source, "config.json"))
    for name, tensor in hub_files.read_tensors(source).items():
        if tensor.ndim == 3:  # a ViT's class token or positions, in a batch of one
            tensor = tensor[0, 0] if tensor.shape[1] == 1 else tensor[0]
        else:
            tensor = tensor.transpose((2, 3, 1, 0) if tensor.ndim == 4 else None)
        if not re.search(r"^(vit\.)?pooler\.|\.mask_token$", name):  # which no classifier uses
            converted[f"resnet/{kind.our_name(name)}"] = tensor
    return hub_files.with_fused_attention(converted)


def _require(source: str, config: Json, **supported: Any) -> None:
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise InputError(f"{source}: {key} is {config[key]!r}; only {value!r} is supported")


def _resnet_settings(source: str, config: Json) -> Json:
    _require(source, config, embedding_size=64, num_channels=3, hidden_act="relu")
    _require(source, config, downsample_in_first_stage=False, downsample_in_bottleneck=False)
    shape = (tuple(config["depths"]), config["layer_type"] == "bottleneck")
    standard = {depth: imagenet_architecture(depth) for depth in IMAGENET_BLOCKS}
    depths = [n for n, each in standard.items() if (each.blocks, each.bottleneck) == shape]
    if not depths:
        raise ValueError(f"depths {config['depths']} are those of no standard ResNet")
    return _torch_resnet(depths[0]) | _processor_settings(source, crops=True)


def _torch_resnet(depth: int) -> Json:
    return {"resnet_size": depth, "resnet_version": 1, "torch_layout": True}


def _vit_settings(source: str, config: Json, **more: Any) -> Json:
    _require(source, config, num_channels=3, hidden_act="gelu", qkv_bias=True)
    sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    options = {name: config[name] for name in ("patch_size", *sizes)}
    options["layer_norm_eps"] = config.get("layer_norm_eps", 1e-12)
    view = _processor_settings(source, crops=False)
    options["native_size"] = config.get("image_size", view["image_size"])
    return {"network": "vit", "network_options": options | more} | view


def _dinov2_settings(source: str, config: Json) -> Json:
    if config.get("use_swiglu_ffn"):
        raise InputError(
            f"{source} has SwiGLU layers, as dinov2-giant does, which are not supported. Use "
            "facebook/dinov2-small, dinov2-base or dinov2-large"
        )
    inner = int(config["hidden_size"] * config.get("mlp_ratio", 4))
    config = {"layer_norm_eps": 1e-6} | config | {"intermediate_size": inner}
    return _vit_settings(source, config, layer_scale=True)


def _processor_settings(source: str, *, crops: bool) -> Json:
    """What transformers' processor does. A ResNet's `crops`, and another only if it says so."""
    processor = hub_files.read_json(source, "preprocessor_config.json")
    _require(source, processor, do_resize=True)
    size = _side(source, processor, "size")
    is_cropped, fraction = crops and size < _UNCROPPED_FROM, processor.get("crop_pct") or 0.875
    if processor.get("do_center_crop") and not crops:
        if not (isinstance(sides := processor["size"], dict) and sides.get("shortest_edge")):
            raise InputError(f"{source}: do_center_crop is supported only with a shortest_edge")
        crop = _side(source, processor, "crop_size")
        is_cropped, fraction, size = True, crop / size, crop
    scale = 1 / processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    mean, std = (
        processor[name] if processor.get("do_normalize", True) else [plain] * 3
        for name, plain in (("image_mean", 0), ("image_std", 1))
    )
    return ({"crop_fraction": fraction} if is_cropped else {"framing": "stretch"}) | {
        "image_size": size,
        "resize_method": _RESIZES[processor.get("resample", 2)],
        "pixel_mean": [scale * each for each in mean],
        "pixel_std": [scale * each for each in std],
    }


def _side(source: str, processor: Json, key: str) -> int:
    sides = processor[key]
    side, *others = {*sides.values()} - {None} if isinstance(sides, dict) else [sides]
    if others:
        raise InputError(f"{source}: {key} is {sides}; only a square is supported")
    return int(side)


def _timm_settings(source: str, config: Json) -> Json:
    """Those of timm's `resolve_data_config`, which has the size that the model was trained at."""
    _require(source, config, global_pool="avg", model_args={})
    data = config["pretrained_cfg"]
    _require(source, data, crop_mode="center")
    return _torch_resnet(int(config["architecture"].removeprefix("resnet"))) | {
        "image_size": data["input_size"][-1],
        "crop_fraction": data["crop_pct"],
        "framing": "torchvision",
        "resize_method": f"pil_{data['interpolation']}",
        "pixel_mean": [255 * each for each in data["mean"]],
        "pixel_std": [255 * each for each in data["std"]],
    }


def _resnet_name(name: str) -> str:
    """By way of timm's name for the same tensor."""
    kinds = {"convolution": "conv", "normalization": "bn"}
    block = r"encoder\.stages\.(\d+)\.layers\.(\d+)\."
    own = name.removeprefix("resnet.").replace("classifier.1", "fc")
    own = re.sub(r"embedder\.embedder\.(\w+)", lambda m: f"{kinds.get(m[1])}1", own)
    own = re.sub(block, lambda m: f"layer{int(m[1]) + 1}.{m[2]}.", own)
    own = re.sub(r"layer\.(\d)\.(\w+)", lambda m: f"{kinds.get(m[2])}{int(m[1]) + 1}", own)
    own = own.replace("shortcut.convolution", "downsample.0")
    return _timm_name(own.replace("shortcut.normalization", "downsample.1"))


def _timm_name(name: str) -> str:
    module, _, weight = name.rpartition(".")
    layer = {"fc": HEAD, "conv1": "stem_conv", "bn1": "stem_bn"}.get(module)
    if match := re.fullmatch(r"layer(\d)\.(\d+)\.(.+)", module):
        part = {"downsample.0": "shortcut_conv", "downsample.1": "shortcut_bn"}.get(match[3])
        layer = f"stage{match[1]}_block{int(match[2]) + 1}_{part or match[3]}"
    if layer is None:
        return name
    renamed = _NORM_WEIGHTS if "_bn" in layer else {"weight": "kernel"}
    return f"{layer}/{renamed.get(weight, weight)}"


def _vit_name(name: str) -> str:
    for pattern, replacement in _VIT_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


class _Kind(NamedTuple):
    settings: Callable[[str, Json], Json]
    our_name: Callable[[str], str]


_KINDS = {
    "resnet": _Kind(_resnet_settings, _resnet_name),
    "vit": _Kind(_vit_settings, _vit_name),
    "dinov2": _Kind(_dinov2_settings, _vit_name),
    **{f"resnet{depth}": _Kind(_timm_settings, _timm_name) for depth in IMAGENET_BLOCKS},
}
"""By transformers' `model_type`, or timm's `architecture`."""


def _kind(source: str, config: Json) -> _Kind:
    kind = config.get("model_type") or config.get("architecture")
    if kind not in list(_KINDS):
        raise InputError(
            f"{source}: its model_type is {kind!r}. Weights load for transformers' resnet, vit "
            "and dinov2, and for timm's plain resnet18 to resnet200"
        )
    return _KINDS[kind]
