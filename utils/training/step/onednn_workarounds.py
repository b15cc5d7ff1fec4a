"""Works around two bugs in oneDNN's gradient of a convolution with respect to its filters.

- For a strided 1x1 convolution with fewer input channels than a vector register holds, the
  gradient is wrong and memory is overwritten (oneDNN issue 6035). Pruned ResNets have such layers.
- Without AVX-512, a padded convolution's gradient is many times too slow on a map that is smaller
  than its kernel.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from official import _internals as internals
from official.utils.kernels.rewriting import is_cpu, same_padding

_WIDEST_REGISTER = 16
"""The number of float32 values in a register of AVX-512."""


def avoiding_onednn_bugs() -> AbstractContextManager[None]:
    """Returns a context in which gradients avoid those bugs. Accelerators keep the plain op."""
    return internals.replacing_filter_gradients(_gradient)


def _gradient(
    plain: Callable[..., tf.Tensor],
    inputs: tf.Tensor,
    filter_shape: tf.Tensor,
    upstream: tf.Tensor,
    **options: Any,
) -> tf.Tensor:
    """Calls the plain op on an equivalent problem whose shape avoids both bugs."""
    shape, strides = _static_shape(filter_shape), options["strides"]
    has_usual_padding = not any(options.get("explicit_paddings", ()))
    if shape is not None and has_usual_padding and is_cpu(upstream.device):
        window = _along_each_axis(shape[:-2], options["data_format"])
        if max(strides) > 1 and max(window) == 1 and shape[-2] < _WIDEST_REGISTER:
            inputs = inputs[tuple(slice(None, None, stride) for stride in strides)]
            options["strides"] = [1] * len(strides)
        elif _is_padded(options) and _is_smaller(inputs, window):
            inputs = tf.pad(inputs, list(map(same_padding, inputs.shape, window, strides)))
            options["padding"] = "VALID"
    return plain(inputs, filter_shape, upstream, **options)


def _static_shape(shape: tf.Tensor) -> Any:
    """Returns the value of a shape tensor, or None if it is unknown while the step is traced."""
    if tf.is_symbolic_tensor(shape) and shape.op.type == "ShapeN":
        static = shape.op.inputs[shape.value_index].shape
        return static.as_list() if static.is_fully_defined() else None
    return tf.get_static_value(shape)


def _along_each_axis(kernel: Sequence[int], data_format: str | bytes) -> list[int]:
    """Returns the kernel's size on each axis of the input. It is 1 for batch and channels."""
    is_channels_last = tf.compat.as_str(data_format).endswith("C")
    return [1, *map(int, kernel), 1] if is_channels_last else [1, 1, *map(int, kernel)]


def _is_padded(options: dict[str, Any]) -> bool:
    return tf.compat.as_str(options["padding"]) == "SAME" and max(options["dilations"]) == 1


def _is_smaller(inputs: tf.Tensor, window: Sequence[int]) -> bool:
    """Whether the feature map has a static size, and is smaller than the kernel on some axis."""
    sides = inputs.shape.with_rank(len(window))
    pairs = [(side, size) for side, size in zip(sides, window, strict=True) if size > 1]
    return all(side for side, _ in pairs) and any(side < size for side, size in pairs)
