"""Reads a ResNet in the Hugging Face format, by name or from a folder. Only safetensors."""

import re
from typing import Any

import numpy as np

from official.models.resnet import HEAD, IMAGENET_BLOCKS, imagenet_architecture
from official.utils import InputError, hub_files
from official.utils.hub_files import is_hub_model as is_hub_model

_RESIZES = {2: "pil_bilinear", 3: "pil_bicubic"}  # by Pillow's numbers
_NORM_WEIGHTS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
    "num_batches_tracked": "updates",
}
_SUPPORTED = {
    "model_type": "resnet",
    "embedding_size": 64,
    "num_channels": 3,
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}


def settings_of(source: str) -> dict[str, Any]:
    """The ImagenetSettings that give the model its own architecture and preprocessing."""
    config, processor = (
        hub_files.read_json(source, "config.json"),
        hub_files.read_json(source, "preprocessor_config.json"),
    )
    for key, value in _SUPPORTED.items():
        if config.get(key, None if key == "model_type" else value) != value:
            raise InputError(f"{source}: {key} is {config.get(key)!r}; only {value!r} is supported")
    try:
        size = processor["size"]
        size = size["shortest_edge"] if isinstance(size, dict) else size
        scale = 1 / processor.get("rescale_factor", 1 / 255)
        return {
            "resnet_size": _depth(config),
            "resnet_version": 1,
            "torch_layout": True,
            "image_size": size,
            "crop_fraction": processor.get("crop_pct") or 0.875,
            "resize_method": _RESIZES[processor["resample"]],
            "pixel_mean": [scale * each for each in processor["image_mean"]],
            "pixel_std": [scale * each for each in processor["image_std"]],
        }
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{source}: its configuration is not supported: {error!r}") from None


def label_names(source: str) -> tuple[str, ...]:
    names = hub_files.read_json(source, "config.json").get("id2label", {})
    return tuple(names[key] for key in sorted(names, key=int))


def weights(source: str) -> dict[str, np.ndarray]:
    """In our names and layouts. A tensor that has no place here keeps its name."""
    converted = {}
    for name, tensor in hub_files.read_tensors(source).items():
        layout = (2, 3, 1, 0) if tensor.ndim == 4 else None  # None reverses: for the dense kernel
        converted[f"resnet/{_our_name(name)}"] = tensor.transpose(layout)
    return converted


def _our_name(name: str) -> str:
    module, _, weight = name.removeprefix("resnet.").rpartition(".")
    if module == "classifier.1":
        return f"{HEAD}/{'kernel' if weight == 'weight' else weight}"
    block, _, kind = module.rpartition(".")
    if block == "embedder.embedder":
        prefix, number = "stem", ""
    elif match := re.fullmatch(r"encoder\.stages\.(\d+)\.layers\.(\d+)\.(\w+)\.?(\d*)", block):
        prefix = f"stage{int(match[1]) + 1}_block{int(match[2]) + 1}"
        prefix, number = (
            (prefix, str(int(match[4]) + 1)) if match[4] else (f"{prefix}_shortcut", "")
        )
    else:
        return name
    if kind == "convolution":
        return f"{prefix}_conv{number}/kernel"
    return f"{prefix}_bn{number}/{_NORM_WEIGHTS.get(weight, weight)}"


def _depth(config: dict[str, Any]) -> int:
    shape = (tuple(config["depths"]), config["layer_type"] == "bottleneck")
    for depth in IMAGENET_BLOCKS:
        architecture = imagenet_architecture(depth)
        if (architecture.blocks, architecture.bottleneck) == shape:
            return depth
    raise ValueError(f"depths {config['depths']} are those of no standard ResNet")
