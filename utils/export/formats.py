"""Writes a model as a Keras, LiteRT or ONNX file, and runs that in the format's own runtime."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from official.utils.export import litert, onnx_graph
from official.utils.export.interfaces import IMAGES, Interface, Tensors

OUTPUT = "probabilities"


class Format(NamedTuple):
    suffix: str
    write: Callable[[keras.Model, Interface, Mapping[str, Any]], bytes]
    """Returns the file's content, given the network, its interface and the file's description."""
    run: Callable[[bytes, Tensors], Tensors]
    """Runs a batch through that content."""


def with_probabilities(network: keras.Model, about: Mapping[str, Any]) -> keras.Model:
    """The image classifier that `about` describes, from preprocessed images to probabilities."""
    images = keras.Input(about["input"]["shape"][1:], name=IMAGES)
    squash = keras.layers.Activation("sigmoid" if about["multi_label"] else "softmax", name=OUTPUT)
    return keras.Model(images, squash(network(images)))


def _write_keras(network: keras.Model, interface: Interface, about: Mapping[str, Any]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        with_probabilities(network, about).save(path := os.path.join(folder, "model.keras"))
        return Path(path).read_bytes()


def _run_keras(content: bytes, inputs: Tensors) -> Tensors:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.keras")).write_bytes(content)
        return {OUTPUT: keras.saving.load_model(path)(inputs[IMAGES], training=False)}


def _write_litert(network: keras.Model, interface: Interface, about: Mapping[str, Any]) -> bytes:
    litert.runtime()
    return litert.convert(with_probabilities(network, about))


def _run_litert(content: bytes, inputs: Tensors) -> Tensors:
    return {OUTPUT: np.stack(list(map(litert.Runner(content), inputs[IMAGES])))}


def _write_onnx(network: keras.Model, interface: Interface, about: Mapping[str, Any]) -> bytes:
    def function(inputs: Tensors) -> Tensors:
        outputs = interface.function(inputs)
        return {name: outputs[name] for name in about["outputs"]}

    return onnx_graph.convert(function, interface.inputs, network.weights, about)


FORMATS = {
    "keras": Format(".keras", _write_keras, _run_keras),
    "litert": Format(".tflite", _write_litert, _run_litert),
    "onnx": Format(".onnx", _write_onnx, onnx_graph.run),
}
