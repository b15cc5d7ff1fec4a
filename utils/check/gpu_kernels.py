"""Finds the kernel that a GPU would run for an op. TensorFlow lists them even without a GPU."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from official import _internals as internals


class Kernel(NamedTuple):
    """For each input and output, whether the kernel keeps it in the host's memory."""

    host_inputs: list[bool]
    host_outputs: list[bool]


def are_listed() -> bool:
    """Whether TensorFlow lists GPU kernels. A build without GPU support does not."""
    return any(each.device_type == "GPU" for each in _candidates("MatMul"))


def kernel_for(op: tf.Operation) -> Kernel | None:
    for each in _candidates(op.type):
        if all(_is_met(constraint, op) for constraint in each.constraint):
            sides = (op.op_def.input_arg, op.op_def.output_arg)
            return Kernel(*(_on_host(op, side, each.host_memory_arg) for side in sides))
    return None


@functools.cache
def _candidates(op_type: str) -> list[Any]:
    """Returns an op's kernels, preferred first. A DEFAULT one serves a device that has no other."""
    kernels = internals.registered_kernels(op_type)
    usable = [each for each in kernels if each.device_type in ("GPU", "DEFAULT") and not each.label]
    return sorted(usable, key=lambda each: (each.device_type != "GPU", -each.priority))


def _is_met(constraint: Any, op: tf.Operation) -> bool:
    value, allowed = op.get_attr(constraint.name), constraint.allowed_values.list
    choices = [*map(tf.as_dtype, allowed.type), *allowed.s, *allowed.i, *allowed.b]
    return all(each in choices for each in (value if isinstance(value, list) else [value]))


def _on_host(op: tf.Operation, arguments: Any, host_names: Any) -> list[bool]:
    """Returns whether each tensor is in the host's memory. One argument can be several tensors."""
    places = []
    for argument in arguments:
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        count = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
        places += [argument.name in host_names] * count
    return places
