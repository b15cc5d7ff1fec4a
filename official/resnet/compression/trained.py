"""A ResNet as its run folder describes it."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from official.models.resnet import Architecture, ResNet, cifar_architecture, imagenet_architecture
from official.resnet.compression import quantization
from official.resnet.optimization import NETWORK
from official.resnet.settings import CIFAR_SIZE
from official.utils import InputError, shipped_weights
from official.utils.run.run_folder import RunFolder
from official.utils.training import checkpoints, trained_run
from official.utils.training.checkpoints import Values, inference_weights

_log = logging.getLogger(__name__)


class TrainedRun:
    def __init__(self, path: str, role: str, *, any_network: bool = False) -> None:
        """`role` is the setting that named the folder, for messages."""
        self.path = shipped_weights.locate(path)
        self.folder = RunFolder(self.path)
        record = self.folder.record()
        if not (record and self.folder.checkpoints.steps()):
            raise InputError(f"{role} {path} is not a run folder with a checkpoint")
        if "resnet_size" not in record.settings:
            raise InputError(f"{role} {path} is no run of cifar10_main or imagenet_main")
        self.network_name: str = record.settings.get("network", "resnet")
        if self.network_name != "resnet" and not any_network:
            raise InputError(
                f"{role} {path} holds the {self.network_name} network, and this needs a ResNet"
            )
        self.record = record
        self.dataset: str = record.dataset
        self.settings: dict[str, Any] = record.settings

    @property
    def is_imagenet(self) -> bool:
        return "image_size" in self.settings

    @property
    def image_size(self) -> int:
        return int(self.settings.get("image_size", CIFAR_SIZE))

    @property
    def architecture(self) -> Architecture:
        stored = self.settings
        return (imagenet_architecture if self.is_imagenet else cifar_architecture)(
            stored["resnet_size"],
            version=stored["resnet_version"],
            resnet_d=stored["resnet_d"],
            torch_layout=stored.get("torch_layout", False),
            filters=stored.get("pruned_filters"),
        )

    def weights(self, *, with_ranges: bool = False) -> Values:
        """Those that the run exported, by "layer/weight"."""
        if self.settings.get("q_bits") == 4 and not with_ranges:
            _log.warning("%s learned with 4 bits; without the rounding it may be worse", self.path)
        weights = weights_at(self.path).items()
        return {k: v for k, v in weights if with_ranges or not k.startswith(quantization.PREFIX)}

    def network(self, weights: Values | None = None) -> ResNet:
        """In float32, with channels last."""
        weights = self.weights() if weights is None else weights
        network = ResNet(self.architecture, num_classes=len(self.settings["label_names"]))
        if faults := [
            v.path for v in network.weights if np.shape(weights.get(v.path, ())) != v.shape
        ]:
            raise InputError(f"{self.path}: its checkpoint and settings differ on {faults[0]}")
        network.set_weights([weights[each.path] for each in network.weights])
        return network

    def require_data_of(self, params: Any, role: str, *, rescales: bool = False) -> None:
        """Refuses a network that takes other images than `params` give, or has other classes.

        If the caller `rescales` the pixels for it, their scale may differ.
        """
        now, size = params.as_dict(), getattr(params, "image_size", CIFAR_SIZE)
        ours, theirs = (classes_of(each) for each in (now, self.settings))
        if len(ours) != len(theirs):
            raise InputError(
                f"{role} {self.path} has {len(theirs)} classes, and this run {len(ours)}"
            )
        if size != self.image_size:
            raise InputError(
                f"{role} {self.path} has image_size {self.image_size}, and this run {size}"
            )
        if other := next(
            (pair for pair in zip(theirs, ours, strict=True) if len({*pair}) > 1), None
        ):
            raise InputError(
                f"{role} {self.path} has the class {other[0]!r} where this run has {other[1]!r}"
            )
        if not self.is_imagenet and (self.network_name == "fast") != (params.network == "fast"):
            raise InputError(f"{role} {self.path}: on CIFAR-10, fast has a pixel scale of its own")
        for name in () if rescales else ("pixel_mean", "pixel_std"):
            if list(now.get(name, ())) != self.settings.get(name, []):
                raise InputError(
                    f"{role} {self.path} has {name} {self.settings.get(name)}, and this run "
                    f"{now.get(name)}"
                )


def classes_of(settings: Mapping[str, Any]) -> list[str]:
    return list(settings.get("class_ids") or settings.get("label_names", ()))


def weights_at(source: str) -> Values:
    """The ResNet's, in a run folder or a checkpoint."""
    return of_network(inference_weights(checkpoints.load(trained_run.checkpoint_of(source))[1]))


def of_network(weights: Values) -> Values:
    prefix = f"{NETWORK}/"
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
