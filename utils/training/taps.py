"""Reads what passes through a network's layers, without changing the network."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras


class Call(NamedTuple):
    layer: keras.Layer
    inputs: Any
    outputs: Any


@contextmanager
def tapped(layers: Iterable[keras.Layer]) -> Iterator[list[Call]]:
    """Inside, each call of one of `layers` is added to the list as it returns."""
    calls: list[Call] = []

    def record(layer: keras.Layer, call: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append(Call(layer, inputs, call(inputs, *args, **kwargs)))
        return calls[-1].outputs

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(_calling(layer, partial(record, layer, layer.call)))
        yield calls


@contextmanager
def _calling(layer: keras.Layer, call: Callable[..., Any]) -> Iterator[None]:
    before = vars(layer).get("call")
    vars(layer)["call"] = call
    try:
        yield
    finally:
        del vars(layer)["call"]
        vars(layer).update({"call": before} if before else {})
