"""The image networks that `--network` chooses from, on CIFAR-10 and ImageNet alike.

To add one, write a function in models/ that returns a Keras model from images to logits, and give
it a line in NETWORKS. It is passed `num_classes`, any setting that it has a parameter for, and the
entries of `--network_options`.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from official.models.fast_net import fast_net
from official.models.resnet import HEAD, Architecture, DataFormat, ResNet
from official.utils import InputError
from official.utils.data.input_fn import wanted

FAST_WIDTHS, FAST_DEPTH = (32, 128, 128), 2


def _resnet(
    architecture: Architecture, num_classes: int, data_format: DataFormat | None, fine_tune: bool
) -> keras.Model:
    network = ResNet(architecture, num_classes=num_classes, data_format=data_format)
    if fine_tune:
        network.freeze_body()
        # A short run would spend itself on unlearning a random head.
        kernel = network.get_layer(HEAD).kernel
        kernel.assign(tf.zeros(kernel.shape))
    return network


def _fast(
    num_classes: int,
    bn_momentum: float,
    fast_widths: Sequence[int] = FAST_WIDTHS,
    fast_depth: int = FAST_DEPTH,
) -> keras.Model:
    return fast_net(fast_widths, fast_depth, num_classes=num_classes, bn_momentum=bn_momentum)


NETWORKS: dict[str, Callable[..., keras.Model]] = {
    "resnet": _resnet,
    "fast": _fast,
}


def build(name: str, offered: Mapping[str, Any], options: Mapping[str, Any]) -> keras.Model:
    """Calls the network's function with `options`, and with those of `offered` that it names."""
    return NETWORKS[name](**wanted(NETWORKS[name], **offered), **options)


def require_known(name: str, offered: Collection[str], options: Collection[str]) -> None:
    """Refuses a name that is not in the table, and options that its function does not take."""
    if name not in NETWORKS:
        raise InputError(f"network should be one of {', '.join(NETWORKS)}; got {name!r}")
    known = [each for each in inspect.signature(NETWORKS[name]).parameters if each not in offered]
    if unknown := [each for each in options if each not in known]:
        raise InputError(
            f"network_options has {unknown[0]!r}, but the {name} network takes "
            f"{', '.join(known) or 'no options'}"
        )
