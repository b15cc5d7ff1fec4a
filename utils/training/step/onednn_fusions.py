"""Keeps TensorFlow's graph optimizer from choosing fused oneDNN ops that do not exist.

It fuses a convolution and its batch norm with a tanh or a mish, and a convolution, its bias and a
sum with a mish. The graph then fails with "Fusion is not implemented". The mend is in the graph
itself, so it also holds for an export, in a process whose options are not ours.
"""

from contextlib import AbstractContextManager, nullcontext

import tensorflow as tf

from official import _internals as internals

_UNFUSABLE_INPUTS = {
    "Tanh": ("FusedBatchNorm",),
    "Softplus": ("FusedBatchNorm", "Add"),  # with which a mish begins
}
_MAY_BE_REMOVED = ("Identity", "StopGradient", "Reshape", "Cast")
_SATURATED = -100
"""Below this, neither function changes in float32."""


def avoiding_missing_fusions() -> AbstractContextManager[None]:
    """In this context, those activations are traced behind an op that changes no result."""
    return nullcontext() if tf.executing_eagerly() else internals.replacing_first_inputs(_separated)


def _separated(op: tf.Operation) -> tf.Tensor | None:
    if op.type not in _UNFUSABLE_INPUTS or (op.inputs[0].shape.rank or 0) < 4:
        return None
    source = op.inputs[0].op
    while source.type in _MAY_BE_REMOVED:
        source = source.inputs[0].op
    is_at_risk = source.type.startswith(_UNFUSABLE_INPUTS[op.type])
    return tf.maximum(op.inputs[0], _SATURATED) if is_at_risk else None
