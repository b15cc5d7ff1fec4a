"""Finds the ops of a training step that would make a GPU wait for the host. It needs no GPU.

It names the ops at fault with their source lines. The usual fault is int32, which a GPU mostly
leaves to the host. It reads one replica's graph before TensorFlow optimizes it, and leaves out what
--xla compiles. It cannot see a kernel that waits inside, as `tf.where(mask)` does.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from official.utils.check.flat_graph import Node, Value, flatten
from official.utils.check.gpu_kernels import Kernel, kernel_for

_BATCH_SIZE = 251
"""The step is traced for this many examples: a prime, so that their axis stands out."""

_PYTHON_OPS = ("EagerPyFunc", "PyFunc", "PyFuncStateless")
_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")
_OPTIMIZED_AWAY = ("Identity", "StopGradient", "PreventGradient")
_LIBRARIES = tuple(os.path.dirname(each.__file__) + os.sep for each in (tf, keras))


class Fault(NamedTuple):
    op: tf.Operation
    problem: str
    remedy: str

    def __str__(self) -> str:
        frames = [each for each in self.op.traceback if not each.filename.startswith(_LIBRARIES)]
        line = f", from {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        return f"The op {self.op.name} ({self.op.type}{line}) {self.problem}. {self.remedy}"


def audit(step: Callable[[Any], Any], batch_spec: Any, parts: int = 1) -> tuple[int, list[Fault]]:
    """Returns how many ops `step` runs, and the faults. It splits a batch into `parts`."""
    spec = tf.nest.map_structure(
        lambda each: tf.TensorSpec([_BATCH_SIZE * parts, *each.shape[1:]], each.dtype), batch_spec
    )
    inputs, nodes = flatten(tf.function(step, autograph=False).get_concrete_function(spec))
    kernels = {node: kernel_for(node.op) for node in nodes if not _only_passes_on(node)}
    batch = inputs[: len(tf.nest.flatten(spec))]
    per_example, on_gpu = _trace_values(batch, nodes, kernels)
    faults = (_fault(node, kernels.get(node), per_example, on_gpu) for node in nodes)
    return len(kernels), [fault for fault in faults if fault]


def _trace_values(
    batch: list[Value], nodes: list[Node], kernels: dict[Node, Kernel | None]
) -> tuple[set[Value], set[Value]]:
    """Returns the values that hold data for each example, and those in the GPU's memory."""
    per_example = set(batch)
    on_gpu = {value for value in batch if value.tensor.dtype != tf.int32}  # as for any argument
    for node, kernel in kernels.items():
        places = zip(node.outputs, kernel.host_outputs if kernel else (), strict=False)
        made_there = [value for value, on_host in places if not on_host]
        on_gpu.update(made_there)
        per_example.update(each for each in made_there if _has_example_axis(each.tensor))
    known = 0
    while known < (known := len(per_example) + len(on_gpu)):  # a loop feeds earlier nodes
        for node in nodes:
            if node.op.type not in _SHAPE_OPS and not per_example.isdisjoint(node.inputs):
                per_example.update(each for each in node.outputs if _may_be_large(each.tensor))
            if node.op.type in _OPTIMIZED_AWAY and node.inputs[0] in on_gpu:
                on_gpu.update(node.outputs)
    return per_example, on_gpu


def _fault(
    node: Node, kernel: Kernel | None, per_example: set[Value], on_gpu: set[Value]
) -> Fault | None:
    op = node.op
    if op.type in _PYTHON_OPS:
        remedy = "Write it with TensorFlow's ops, or move it into the input_fn."
        return Fault(op, f"runs Python on the host, for {_dtypes(op)}", remedy)
    if node.is_boundary:  # TensorFlow's control flow keeps int32 in the host's memory
        to_host = [each for each in node.inputs if each.tensor.dtype == tf.int32 and each in on_gpu]
    elif _only_passes_on(node) or op.type == "Const":  # a constant is copied once, if at all
        return None
    elif kernel is None:
        remedy = "Cast to a dtype that has one, such as float32 or int64, or use another op."
        if "string" in _dtypes(op):
            remedy = "Move the work on strings into the input_fn."
        return Fault(op, f"has no GPU kernel for {_dtypes(op)}", remedy)
    else:
        places = zip(node.inputs, kernel.host_inputs, strict=False)
        to_host = [value for value, on_host in places if on_host]
        if op.type in _SHAPE_OPS:
            to_host = [value for value in to_host if value in on_gpu]
    for value in to_host:
        dtype = value.tensor.dtype
        if value in per_example and dtype not in (tf.variant, tf.resource):
            remedy = "Use another op, or move the work into the input_fn."
            if dtype == tf.int32:
                remedy = "Cast to int64 first: a GPU leaves most work on int32 to the host."
            return Fault(op, f"needs a batch of {dtype.name} in the host's memory", remedy)
    return None


def _only_passes_on(node: Node) -> bool:
    return node.is_boundary or node.op.type in _OPTIMIZED_AWAY


def _has_example_axis(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank) and any(
        size and size % _BATCH_SIZE == 0 for size in tensor.shape
    )


def _may_be_large(tensor: tf.Tensor) -> bool:
    """A variant is a scalar that holds other tensors, as in a TensorArray."""
    size = tensor.shape.num_elements()
    return size is None or size >= _BATCH_SIZE // 4 or tensor.dtype == tf.variant


def _dtypes(op: tf.Operation) -> str:
    names = dict.fromkeys(tensor.dtype.name for tensor in (*op.inputs, *op.outputs))
    return " and ".join(names) or "no tensor"
