"""Records the inputs and outputs of a network's layers, without changing the network."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras


class Call(NamedTuple):
    layer: keras.Layer
    inputs: Any
    outputs: Any


class _Tap:
    """Wraps a layer's `call`. Replicas share the layer, so calls are recorded by thread."""

    def __init__(self, layer: keras.Layer) -> None:
        self.layer, self.call, self.shadowed = layer, layer.call, vars(layer).get("call")
        self.listeners: dict[int, tuple[int, list[Call]]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs, inputs = self.call(*args, **kwargs), next(iter([*args, *kwargs.values()]), None)
        for thread, calls in self.listeners.values():
            if thread == threading.get_ident():
                calls.append(Call(self.layer, inputs, outputs))
        return outputs


@contextmanager
def tapped(layers: Iterable[keras.Layer]) -> Iterator[list[Call]]:
    """Yields a list that records each call of `layers` by this thread, as the call returns."""
    calls: list[Call] = []
    taps = []
    for layer in {id(each): each for each in layers}.values():
        taps.append(layer.call if isinstance(layer.call, _Tap) else _Tap(layer))
        taps[-1].listeners[id(calls)] = threading.get_ident(), calls
        vars(layer)["call"] = taps[-1]
    try:
        yield calls
    finally:
        for tap in taps:
            del tap.listeners[id(calls)]
            if not tap.listeners:
                del vars(tap.layer)["call"]
                vars(tap.layer).update({"call": tap.shadowed} if tap.shadowed else {})
