"""Replaces ops of a traced graph with the compiled kernels, wherever those are faster.

It runs once the gradients have been traced. So the kernels need no gradients of their own, those
of any order work, and networks, checkpoints and exports know only TensorFlow's standard ops. A rule
only hands an equal tensor to an op's consumers, and TensorFlow drops the ops that are left unused.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from official import _internals as internals
from official.utils.kernels import library

# Smaller layers gain too little. The batch size has no say, so an example's result is its own.
MIN_PRODUCTS = 2**17
"""A convolution's pixels, times its input channels, times its filters."""
MIN_VALUES = 2**12
"""The values of one example in a batch norm."""
# Beyond these limits, oneDNN is faster than direct.cc.
MIN_TAP_WEIGHTS = 2**10
"""A convolution's input channels, times its filters."""
MAX_COPIES = 4
"""The taps that meet each input pixel, on average."""

Replacements = Sequence[tuple[tf.Tensor, tf.Tensor]]
_is_enabled = ContextVar("is_enabled", default=True)


@contextmanager
def standard_ops() -> Iterator[None]:
    """Leaves the graphs that are traced inside as they are, as one for another device must be."""
    token = _is_enabled.set(False)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def is_cpu(device: str) -> bool:
    """Whether an op with this `device` runs on a CPU. One with none prefers an accelerator."""
    if kind := tf.DeviceSpec.from_string(device).device_type:
        return bool(kind == "CPU")
    return all(each.device_type == "CPU" for each in tf.config.list_logical_devices())


def rewritten(results: Any) -> Any:
    """Applies the rules to the function that is being traced, which is about to return these."""
    if tf.executing_eagerly() or not _is_enabled.get():
        return results
    # A rule can redirect an op's inputs, but not a tensor that Python holds.
    results = tf.nest.map_structure(
        lambda each: tf.identity(each) if _may_be_replaced(each) else each,
        results,
        expand_composites=True,
    )
    for op in tf.compat.v1.get_default_graph().get_operations():
        if op.type in _RULES and op.outputs[0].dtype == tf.float32 and is_cpu(op.device):
            with tf.device(op.device), tf.control_dependencies(op.control_inputs):
                for old, new in _RULES[op.type](op):
                    internals.reroute(old, new)
    return results


def _may_be_replaced(value: Any) -> bool:
    return tf.is_symbolic_tensor(value) and value.op.type in _RULES


def _convolution(op: tf.Operation) -> Replacements:
    """Takes a convolution or one of its two gradients, together with a padding before it."""
    (result,), (first, second, *upstream) = op.outputs, op.inputs
    images = result if op.type == "Conv2DBackpropInput" else first
    filters = result if op.type == "Conv2DBackpropFilter" else second
    if not _suits_kernels(op, images.shape, filters.shape):
        return ()
    padding, shapes = _padding(op, images.shape, filters.shape), [result.shape]
    if not (padding and (ops := library.load())):
        return ()
    if images is result:
        padding = [2 - each for each in padding]
        return [(result, ops.zoo_convolve(*upstream, filters, shapes, padding, turned=True))]
    zeros = tf.get_static_value(images.op.inputs[1]) if images.op.type == "Pad" else None
    if zeros is not None and not zeros[[0, 3]].any():
        images, padding = images.op.inputs[0], (zeros[1:3].ravel() + padding).tolist()
    if filters is result:
        window = (*filters.shape[:2], op.get_attr("strides")[1])
        return [(result, ops.zoo_filter_gradient(images, *upstream, shapes, padding, *window))]
    return [(result, ops.zoo_convolve(images, filters, shapes, padding))]


def _suits_kernels(op: tf.Operation, images: tf.TensorShape, filters: tf.TensorShape) -> bool:
    """Winograd takes 3x3 filters at a stride of 1. Of others, only the filters' gradient gains."""
    _, stride, across, _ = op.get_attr("strides")
    is_plain = op.get_attr("data_format") == b"NHWC" and max(op.get_attr("dilations")) == 1
    if not (is_plain and stride == across and filters.is_fully_defined()):
        return False
    _, height, width, channels = (size or math.inf for size in images.with_rank(4))
    *window, inputs, outputs = filters
    if (window, stride) != ([3, 3], 1):
        is_wide = inputs % 16 == outputs % 16 == 0 and inputs * outputs >= MIN_TAP_WEIGHTS
        copies = math.prod(window) / stride**2
        if not (op.type == "Conv2DBackpropFilter" and is_wide and copies <= MAX_COPIES):
            return False
    is_large = height * width * inputs * outputs >= MIN_PRODUCTS
    return bool(is_large and channels == inputs and min(height, width) >= max(window))


def _padding(op: tf.Operation, images: tf.TensorShape, filters: tf.TensorShape) -> list[int] | None:
    """Returns the zeros above, below, left and right, or None if they depend on an unknown size."""
    if op.get_attr("padding") != b"SAME":
        return list(op.get_attr("explicit_paddings")[2:6]) or [0] * 4
    stride, axes = op.get_attr("strides")[1], list(zip(images[1:3], filters[:2], strict=True))
    if any(side is None and min(size, stride) > 1 for side, size in axes):
        return None
    return [zeros for side, size in axes for zeros in same_padding(side or 1, size, stride)]


def same_padding(side: int | None, size: int, stride: int) -> tuple[int, int]:
    """Returns the padding that "SAME" adds before and after one axis."""
    total = max(0, size - 1 - (side - 1) % stride) if side else 0
    return total // 2, total - total // 2


def _batch_norm(op: tf.Operation) -> Replacements:
    (x, scale, offset, mean, variance), (y, *statistics) = op.inputs, op.outputs[:3]
    is_training, size = op.get_attr("is_training"), x.shape[1:].num_elements()
    if op.get_attr("data_format") != b"NHWC" or (size or 0) < MIN_VALUES:
        return ()
    has_frozen_gradient = not is_training and op.outputs[3].consumers()  # which needs the old op
    if has_frozen_gradient or op.get_attr("exponential_avg_factor") != 1:
        return ()
    if not (ops := library.load()):
        return ()
    found: list[tuple[tf.Tensor, tf.Tensor]] = []
    if is_training:
        mean, variance = ops.zoo_moments(x, shapes=[scale.shape] * 2)
        count = tf.cast(tf.size(x, tf.int64) // x.shape[3], tf.float32)
        unbiased = variance * (count / tf.maximum(count - 1, 1))
        found += zip(statistics, (mean, unbiased), strict=True)
    inputs, epsilon = (x, scale, offset, mean, variance), op.get_attr("epsilon")
    normalized = ops.zoo_normalize(*inputs, [], [y.shape], epsilon, has_relu=False)
    return [*found, (y, normalized)]


def _relu(op: tf.Operation) -> Replacements:
    """Joins a ReLU, and a sum before it, to the batch norm that they follow."""
    (result,), (given,) = op.outputs, op.inputs
    terms = list(given.op.inputs) if given.op.type == "AddV2" else [given]
    for place, term in enumerate(terms):
        is_bare = term.op.type == "ZooNormalize" and not term.op.get_attr("has_relu")
        if is_bare and all(_have_one_shape(term, each) for each in terms):
            shortcut, epsilon = terms[:place] + terms[place + 1 :], term.op.get_attr("epsilon")
            inputs = (*term.op.inputs, shortcut, [result.shape], epsilon)
            return [(result, library.load().zoo_normalize(*inputs, has_relu=True))]
    return ()


def _have_one_shape(first: tf.Tensor, second: tf.Tensor) -> bool:
    return second.shape.rank is not None and first.shape.as_list() == second.shape.as_list()


def _batch_norm_gradient(op: tf.Operation) -> Replacements:
    """Also takes the gradient of a ReLU that was joined to the batch norm, and a sum before it."""
    upstream, x, scale, saved = op.inputs[:4]
    moments = next((each for each in x.consumers() if each.type == "ZooMoments"), None)
    if not (moments and op.get_attr("is_training") and saved.op.type == "FusedBatchNormV3"):
        return ()
    replaced, y, has_relu = op.outputs[:3], [], False
    if upstream.op.type == "ReluGrad":
        after_relu, output = upstream.op.inputs
        if has_relu := _is_joined(output, saved.op):
            if output.op.get_attr("S"):  # The shortcut's gradient is that of the sum.
                replaced, y = [*replaced, upstream], [output]
            upstream = after_relu
    is_sum = upstream.op.type == "AddN" and len(upstream.op.inputs) == 2
    *gradients, of_shortcut = library.load().zoo_normalize_backward(
        *(x, scale, saved.op.inputs[2], *moments.outputs, y),
        upstream=list(upstream.op.inputs) if is_sum else [upstream],
        shapes=[each.shape for each in replaced],
        epsilon=op.get_attr("epsilon"),
        has_relu=has_relu,
    )
    return list(zip(replaced, (*gradients, *of_shortcut), strict=True))


def _is_joined(output: tf.Tensor, batch_norm: tf.Operation) -> bool:
    """Whether `output` comes from the op that joined this batch norm and a ReLU."""
    if output.op.type != "ZooNormalize" or not output.op.get_attr("has_relu"):
        return False
    return all(output.op.inputs[place] is batch_norm.inputs[place] for place in range(3))


_RULES: dict[str, Callable[[Any], Replacements]] = {
    "Conv2D": _convolution,
    "Conv2DBackpropInput": _convolution,
    "Conv2DBackpropFilter": _convolution,
    "FusedBatchNormV3": _batch_norm,
    "Relu": _relu,
    "FusedBatchNormGradV3": _batch_norm_gradient,
}
