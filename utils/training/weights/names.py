"""Gives a network's layers and weights names that are the same in every process."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

import keras

from official import _internals as internals
from official.utils.training.contract import Networks


def named_weights(networks: Networks) -> dict[str, keras.Variable]:
    """Returns every weight of the networks, keyed by "network/layer/weight"."""
    return {
        f"{network_name}/{name}": variable
        for network_name, network in networks.items()
        for name, variable in zip(
            stable_names(each.path for each in network.weights), network.weights, strict=True
        )
    }


def named_layers(networks: Networks) -> dict[str, keras.Layer]:
    """Returns every layer, keyed by "network/layer/inner". Unnamed ones are dense, dense_2, ..."""
    found: dict[int, tuple[str, keras.Layer]] = {}

    def add(prefix: str, layers: list[keras.Layer]) -> None:
        layers = [each for each in layers if not isinstance(each, keras.layers.InputLayer)]
        for name, layer in zip(stable_names(each.name for each in layers), layers, strict=True):
            path = f"{prefix}/{name.replace('#', '_')}"
            found.setdefault(id(layer), (path, layer))
            add(path, internals.inner_layers(layer, recursive=False))

    for name, network in networks.items():
        add(name, internals.inner_layers(network, recursive=False) or [network])
    return dict(found.values())


def layers_of(network: keras.Layer) -> list[keras.Layer]:
    """Returns the network itself and every layer in it, at any depth."""
    return [network, *internals.inner_layers(network, recursive=True)]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's weights, without those of the layers inside it."""
    inner = {id(variable) for child in layers_of(layer)[1:] for variable in child.weights}
    return [variable for variable in layer.weights if id(variable) not in inner]


def stable_names(paths: Iterable[str]) -> Iterator[str]:
    """Replaces Keras's numbering (dense_7), which depends on what the process built before."""
    seen: Counter[str] = Counter()
    for path in paths:
        name = re.sub(r"_\d+(?=[_/]|$)", "", path)
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"
