"""Network slimming (Liu et al., arXiv:1708.06519): channels with small batch-norm scales go.

Channels that a residual connection adds together stay or go together.
"""

import math
from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from official.models.resnet import ResNet
from official.utils.training.inspection.layer_calls import tapped

LEAST_KEPT = 0.1
"""The share that stays of a layer that would be emptied."""


def scale_penalty(network: keras.Model) -> tf.Tensor:
    """The L1 norm of all batch-norm scales."""
    scales = [each for each in network.trainable_variables if each.name == "gamma"]
    return tf.reduce_sum(tf.abs(tf.concat(scales, 0)))


@dataclass(frozen=True)
class Wiring:
    """Which channels each layer with weights reads and writes, as a group's name.

    A group is named after one of the convolutions that make it; None is the image's channels.
    """

    reads: dict[str, str | None]
    writes: dict[str, str | None]

    @classmethod
    def of(cls, network: keras.Model) -> "Wiring":
        groups: dict[int, str | None] = {id(network.inputs[0]): None}
        for layer in network.layers[1:]:
            read = [groups[id(each)] for each in tf.nest.flatten(layer.input)]
            groups = {key: read[0] if group in read else group for key, group in groups.items()}
            mixes = isinstance(layer, layers.Conv2D | layers.Dense)
            groups[id(layer.output)] = layer.name if mixes else read[0]
        weighted = [layer for layer in network.layers if layer.weights]
        return cls(
            {layer.name: groups[id(layer.input)] for layer in weighted},
            {layer.name: groups[id(layer.output)] for layer in weighted},
        )


def channels_to_keep(network: keras.Model, ratio: float) -> dict[str, np.ndarray]:
    """By batch norm. A channel goes if all its scales are among the smallest `ratio` of any."""
    wiring = Wiring.of(network)
    norms = [each for each in network.layers if isinstance(each, layers.BatchNormalization)]
    scales, offsets = (
        np.abs(np.concatenate([getattr(each, name).numpy() for each in norms]))
        for name in ("gamma", "beta")
    )
    ranks = np.argsort(
        np.lexsort((offsets, scales))
    )  # of equal scales, the lower offset goes first
    ends = np.cumsum([each.gamma.shape[0] for each in norms])
    highest: dict[str | None, np.ndarray] = {}
    for norm, own in zip(norms, np.split(ranks, ends[:-1]), strict=True):
        group = wiring.writes[norm.name]
        highest[group] = np.maximum(highest.get(group, own), own)

    def kept(own: np.ndarray) -> np.ndarray:
        above = np.flatnonzero(own >= round(ratio * len(ranks)))
        return (
            above if len(above) else np.sort(np.argsort(own)[-math.ceil(LEAST_KEPT * len(own)) :])
        )

    return {norm.name: kept(highest[wiring.writes[norm.name]]) for norm in norms}


def pruned(network: ResNet, ratio: float) -> ResNet:
    """A smaller copy."""
    wiring = Wiring.of(network)
    kept = {wiring.writes[name]: own for name, own in channels_to_keep(network, ratio).items()}
    filters = {
        layer.name: len(kept[wiring.writes[layer.name]])
        for layer in network.layers
        if isinstance(layer, layers.Conv2D)
    }
    smaller = ResNet(
        replace(network.architecture, filters=filters),
        num_classes=network.output.shape[-1],
        channels=network.inputs[0].shape[-1],
    )
    for name in wiring.writes:
        old, new = network.get_layer(name), smaller.get_layer(name)
        values = []
        for value in old.get_weights():
            for axis, group in ((-1, wiring.writes[name]), (-2, wiring.reads[name]))[: value.ndim]:
                value = value.take(kept[group], axis) if group in kept else value
            values.append(value * bool(value.ndim))  # batch norm counts its updates afresh
        new.set_weights(values)
    return smaller


def cost(network: keras.Model, image_size: int) -> dict[str, int]:
    """Trainable `parameters`, and `flops` for an image: two for each multiply-add of a kernel."""
    blank = tf.zeros([1, image_size, image_size, network.inputs[0].shape[-1]])
    with tapped(each for each in network.layers if hasattr(each, "kernel")) as calls:
        network(blank)
    return {
        "parameters": sum(math.prod(each.shape) for each in network.trainable_variables),
        "flops": sum(
            2 * math.prod(call.layer.kernel.shape[:-1]) * math.prod(call.outputs.shape)
            for call in calls
        ),
    }
