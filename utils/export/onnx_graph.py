"""Converts a TensorFlow function to ONNX, and runs the result."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from official.utils.errors import InputError
from official.utils.export.interfaces import Tensors

OPSET = 17  # At 18, tf2onnx's optimizer gives a mean that follows a convolution the wrong axes.
_OPSET_WITH_ANTIALIASING, _ANTIALIASED = 18, "/antialiased"
_AS_TENSORFLOW = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
_LARGE = 2**14  # numbers
_TO_ONNX, _FROM_ONNX = (3, 2, 0, 1), (2, 3, 1, 0)  # the axes of a convolution's kernel
_FLOAT, _INT64 = 1, 7  # ONNX's numbers for these types
_RESIZE_MODES: dict[bytes, Any] = {b"triangle": "linear", b"keyscubic": "cubic"}


def convert(
    function: Callable[[Tensors], Tensors],
    inputs: Mapping[str, tf.TensorSpec],
    weights: Sequence[keras.Variable],
    metadata: Mapping[str, Any] = {},
) -> bytes:
    """Returns the ONNX file of a function from named tensors to named tensors.

    The converter holds dozens of copies of each constant. So the large ones among `weights` go
    through it as inputs, and get their values afterwards.
    """
    try:
        import onnx
        import onnxruntime  # noqa: F401
        import tf2onnx
    except ImportError:
        raise InputError("this needs ONNX: pip install '.[onnx]' in the project's folder") from None
    large = [each for each in weights if np.prod(each.shape) >= _LARGE]
    values = {f"weight_{n}": _reordered(each.value, _TO_ONNX) for n, each in enumerate(large)}
    specs = [tf.TensorSpec(v.shape, v.dtype, name) for name, v in {**inputs, **values}.items()]

    @tf.function(autograph=False)
    def traced(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given = [_reordered(each, _FROM_ONNX) for each in tensors[len(inputs) :]]
        with keras.StatelessScope(list(zip(large, given, strict=True))):
            return dict(function(dict(zip(inputs, tensors, strict=False))))

    with _nested_functions_inlined():
        captured = traced.get_concrete_function(*specs).graph.captures
    handlers = {"Erfc": _erfc, "ResizeBilinear": _resize, "ScaleAndTranslate": _resize}
    custom: Any = {op: (handler, []) for op, handler in handlers.items()}
    options = {"custom_op_handlers": custom, "custom_rewriter": [_added_scalars_as_vectors]}
    try:  # To skip an optimizer that fails, the converter would copy the graph before each one.
        with mock.patch.dict(os.environ, TF2ONNX_CATCH_ERRORS="false"):
            model, _ = tf2onnx.convert.from_function(traced, specs, OPSET, **options)
    except Exception:
        model, _ = tf2onnx.convert.from_function(traced, specs, OPSET, **options)
    model = _with_antialiasing(model)
    # Captured constants, such as the mean of a Normalization layer, have become inputs too.
    values |= {inner.name: outer for outer, inner in captured}
    used = set(_inputs_of_nodes(model.graph))
    for each in [each for each in model.graph.input if each.name not in inputs]:
        model.graph.input.remove(each)
        if each.name in used:
            value = values.pop(each.name).numpy()
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, each.name))
    onnx.helper.set_model_props(model, {key: json.dumps(each) for key, each in metadata.items()})
    return bytes(model.SerializeToString())


def run(content: bytes, inputs: Tensors) -> dict[str, np.ndarray]:
    """The outputs of an ONNX file for one batch, from ONNX Runtime."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))


def _reordered(weight: Any, axes: Sequence[int]) -> Any:
    return tf.transpose(weight, axes) if weight.shape.rank == len(axes) else weight


def _inputs_of_nodes(graph: Any) -> Iterator[str]:
    """Yields the name of each tensor that a node reads, also inside a loop or a branch."""
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _inputs_of_nodes(attribute.g)


@contextmanager
def _nested_functions_inlined() -> Iterator[None]:
    """Keras compiles a grouped convolution with XLA, which hides it from the converter."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _added_scalars_as_vectors(graph: Any, nodes: list[Any]) -> list[Any]:
    """The optimizer of transposes fails on a convolution plus a scalar, as in a hard sigmoid."""
    for node in nodes:
        is_to_images = node.type == "AddV2" and graph.get_rank(node.output[0]) == 4
        if is_to_images and node.inputs[1].is_const() and node.inputs[1].is_scalar():
            value = node.inputs[1].get_tensor_value(as_list=False).reshape(1)
            vector = graph.make_const(f"{node.name}/vector", value)
            graph.replace_input(node, node.input[1], vector.output[0], 1)
    return list(graph.get_nodes())


def _with_antialiasing(model: Any) -> Any:
    """Completes the nodes that `_resize` has marked, which takes a later opset."""
    import onnx

    if any(node.name.endswith(_ANTIALIASED) for node in model.graph.node):
        model = onnx.version_converter.convert_version(model, _OPSET_WITH_ANTIALIASING)
    for node in model.graph.node:
        if node.name.endswith(_ANTIALIASED):
            node.attribute.extend(onnx.helper.make_attribute(*x) for x in _AS_TENSORFLOW.items())
    return model


def _erfc(graph: Any, node: Any, name: str, args: Any) -> None:
    """ONNX lacks erfc, which TensorFlow's GELU uses. It is 1 - erf."""
    one = graph.make_const(f"{name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", node.input)
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _resize(graph: Any, node: Any, name: str, args: Any) -> None:
    """Converts `tf.image.resize`, which tf2onnx can do neither with antialiasing nor from uint8."""

    def add(kind: str, *inputs: str, **options: Any) -> str:
        return str(graph.make_node(kind, list(inputs), options).output[0])

    images, size = node.input[:2]
    planes = add("Cast", add("Transpose", images, perm=[0, 3, 1, 2]), to=_FLOAT)
    sizes = add("Concat", add("Shape", planes, end=2), add("Cast", size, to=_INT64), axis=0)
    options = {"mode": _RESIZE_MODES[node.get_attr_value("kernel_type", b"triangle")]}
    name += _ANTIALIASED if node.get_attr_value("antialias") else "/plain"
    resized = graph.make_node("Resize", [planes, "", "", sizes], options, name=name)
    node.type = "Transpose"
    node.set_attr("perm", [0, 2, 3, 1])
    graph.replace_inputs(node, resized.output)
