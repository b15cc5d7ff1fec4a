"""Works around oneDNN's convolution of a batch of one image, on processors without AVX-512.

There, TensorFlow's Conv2D falls back on oneDNN's reference code, which is hundreds of times too
slow. Its Conv3D never does, and is otherwise as fast.
"""

import functools
import os
import platform
from pathlib import Path

import tensorflow as tf

from official import _internals as internals
from official.utils.kernels.rewriting import is_cpu


@functools.cache
def are_slow() -> bool:
    """Whether this process's CPU has that fault."""
    about = Path("/proc/cpuinfo")
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or ""
    is_limited = limit.upper().startswith(("SSE", "AVX2")) or limit.upper() == "AVX"
    has_avx512 = about.exists() and "avx512bw" in about.read_text() and not is_limited
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and internals.is_onednn_on() and not has_avx512


def avoid_slow_convolutions() -> None:
    """Replaces each Conv2D so far in the forward pass that is being traced, if that helps."""
    for op in tf.compat.v1.get_default_graph().get_operations() if are_slow() else ():
        if op.type == "Conv2D" and op.outputs[0].consumers() and _can_be_replaced(op):
            (images, filters), (result,) = op.inputs, op.outputs
            strides, dilations = ([1, *op.get_attr(name)] for name in ("strides", "dilations"))
            padding = op.get_attr("padding").decode()
            deep = tf.nn.conv3d(
                images[:, None], filters[None], strides, padding, "NDHWC", dilations
            )
            internals.reroute(result, tf.squeeze(deep, 1))


def _can_be_replaced(op: tf.Operation) -> bool:
    images, filters = op.inputs
    is_plain = op.get_attr("data_format") == b"NHWC" and op.get_attr("padding") != b"EXPLICIT"
    return bool(is_plain and is_cpu(op.device) and images.shape[-1] == filters.shape[2])
