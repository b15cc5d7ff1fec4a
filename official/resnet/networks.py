"""The image networks that `--network` chooses from, on CIFAR-10 and ImageNet alike.

To add one, write a function in models/ that returns a Keras model from images to logits, and give
it a line in NETWORKS. It is passed `num_classes`, `image_size`, any setting that it has a parameter
for, and the entries of `--network_options`. A user's own MODULE:FUNCTION is called in the same way.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from official.models import applications
from official.models.fast_net import fast_net
from official.models.resnet import Architecture, DataFormat, ResNet
from official.models.vit import vision_transformer
from official.utils import InputError
from official.utils.data.input_fn import wanted
from official.utils.flags.settings import suggestion
from official.utils.run.model_code import import_given
from official.utils.training.names import layers_of, own_weights

FAST_WIDTHS, FAST_DEPTH = (32, 128, 128), 2

Builder = Callable[..., keras.Model]


def _resnet(
    architecture: Architecture, num_classes: int, data_format: DataFormat | None
) -> keras.Model:
    return ResNet(architecture, num_classes=num_classes, data_format=data_format)


def _fast(
    num_classes: int,
    bn_momentum: float,
    fast_widths: Sequence[int] = FAST_WIDTHS,
    fast_depth: int = FAST_DEPTH,
) -> keras.Model:
    return fast_net(fast_widths, fast_depth, num_classes=num_classes, bn_momentum=bn_momentum)


NETWORKS: dict[str, Builder] = {
    "resnet": _resnet,
    "fast": _fast,
    "vit": vision_transformer,
}


def build(name: str, offered: Mapping[str, Any], options: Mapping[str, Any]) -> keras.Model:
    """Calls the network's function with `options`, and with those of `offered` that it names."""
    builder = _builder(name)
    if name == "resnet":
        return builder(**wanted(builder, **offered))
    try:
        network = builder(**wanted(builder, **offered), **options)
    except (ValueError, TypeError) as error:
        if ":" in name:  # its author needs the traceback
            raise
        raise InputError(f"the network {name} cannot be built: {error}") from None
    _require_logits(name, network, offered["image_size"], offered["num_classes"])
    return network


def require_known(name: str, offered: Collection[str], options: Collection[str]) -> None:
    """Refuses a name that is no network's, and options that its function does not take."""
    parameters = inspect.signature(_builder(name)).parameters
    if name in applications.NAMES:
        known = applications.options_of(name)
    elif any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        return
    else:
        known = [each for each in parameters if each not in offered]
    if unknown := [each for each in options if each not in known]:
        raise InputError(
            f"network_options has {unknown[0]!r}, but the {name} network takes "
            f"{', '.join(known) or 'no options'}"
        )


def head_of(network: keras.Model) -> keras.layers.Dense:
    """The network's last layer with weights, which must be dense."""
    weighted = [layer for layer in layers_of(network) if own_weights(layer)]
    last = {id(each): n for n, each in enumerate(network.weights)}
    head = max(weighted, key=lambda layer: max(last[id(each)] for each in own_weights(layer)))
    if not isinstance(head, keras.layers.Dense):
        raise InputError(f"fine_tune needs a network that ends in a Dense layer, not {head.name}")
    return head


def freeze_body(network: keras.Model) -> None:
    """Leaves only the head trainable, and sets it to zero. Batch norm keeps its statistics too."""
    head = head_of(network)
    if {*map(id, network.trainable_variables)} == {*map(id, head.trainable_variables)}:
        return
    for layer in layers_of(network):
        if not any(inner is head for inner in layers_of(layer)):
            layer.trainable = False
        elif layer is not head:
            for variable in own_weights(layer):
                variable.trainable = False
    for variable in head.trainable_variables:  # a short run would go on unlearning random values
        variable.assign(tf.zeros(variable.shape, variable.dtype))


def _builder(name: str) -> Builder:
    if name in NETWORKS:
        return NETWORKS[name]
    if name in applications.NAMES:
        return partial(applications.classifier, name)
    module, _, function = name.rpartition(":")
    if not module:
        raise InputError(
            f"network should be one of {', '.join(NETWORKS)}, a name in keras.applications, or "
            f"MODULE:FUNCTION; got {name!r}{suggestion(name, [*NETWORKS, *applications.NAMES])}"
        )
    builder = getattr(import_given(module), function, None)
    if not (callable(builder) and wanted(builder, num_classes=0)):
        raise InputError(f"network {name}: {module} has no function {function}(num_classes)")
    return builder


def _require_logits(name: str, network: Any, size: int, num_classes: int) -> None:
    """It builds a network that was given no input."""
    if not isinstance(network, keras.Layer):
        raise InputError(f"network {name} must return a Keras model; got {type(network).__name__}")
    if name in NETWORKS or name in applications.NAMES:
        return
    shape = getattr(network(keras.Input((size, size, 3))), "shape", None)
    if shape != (None, num_classes):
        raise InputError(f"network {name} must give logits of (None, {num_classes}); got {shape}")
    last = network.layers[-1] if getattr(network, "layers", None) else network
    squashes = (keras.activations.softmax, keras.activations.sigmoid)
    if isinstance(last, keras.layers.Softmax) or getattr(last, "activation", None) in squashes:
        raise InputError(f"network {name} must give logits; remove the activation of {last.name}")
