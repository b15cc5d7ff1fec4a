"""Writes an image classifier in Keras, LiteRT or ONNX format, and runs the result.

Each exported model takes preprocessed float32 images, and returns probabilities.
"""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from official.utils.errors import InputError
from official.utils.export import litert

INPUT, OUTPUT = "images", "probabilities"
_ONNX_OPSET = 17


class Format(NamedTuple):
    suffix: str
    write: Callable[[keras.Model, Mapping[str, Any]], bytes]
    """Returns the file's content, given the model and its description."""
    run: Callable[[bytes, np.ndarray], np.ndarray]
    """Runs a batch through that content in the format's own runtime."""


def _write_keras(model: keras.Model, description: Mapping[str, Any]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := os.path.join(folder, "model.keras"))
        return Path(path).read_bytes()


def _run_keras(content: bytes, images: np.ndarray) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.keras")).write_bytes(content)
        return np.asarray(keras.saving.load_model(path)(images, training=False))


def _write_litert(model: keras.Model, description: Mapping[str, Any]) -> bytes:
    litert.runtime()
    _, size, _, channels = model.input_shape
    return litert.convert(model, size, channels=channels, output=OUTPUT)


def _run_litert(content: bytes, images: np.ndarray) -> np.ndarray:
    return np.stack(list(map(litert.Runner(content), images)))


def _write_onnx(model: keras.Model, description: Mapping[str, Any]) -> bytes:
    try:
        import onnxruntime  # noqa: F401
        import tf2onnx
    except ImportError:
        raise InputError("this needs ONNX: pip install '.[onnx]' in the project's folder") from None
    function = tf.function(lambda images: {OUTPUT: model(images, training=False)}, autograph=False)
    inputs = [tf.TensorSpec(model.input_shape, name=INPUT)]
    graph, _ = tf2onnx.convert.from_function(
        function, inputs, opset=_ONNX_OPSET, custom_op_handlers={"Erfc": (_erfc_to_erf, [])}
    )
    for key, value in description.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    return bytes(graph.SerializeToString())


def _erfc_to_erf(graph: Any, node: Any, name: str, args: Any) -> None:
    """ONNX lacks erfc, which TensorFlow's GELU uses. It is 1 - erf."""
    one = graph.make_const(f"{name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", node.input)
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _run_onnx(content: bytes, images: np.ndarray) -> np.ndarray:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return np.asarray(session.run([OUTPUT], {INPUT: images})[0])


FORMATS = {
    "keras": Format(".keras", _write_keras, _run_keras),
    "litert": Format(".tflite", _write_litert, _run_litert),
    "onnx": Format(".onnx", _write_onnx, _run_onnx),
}
