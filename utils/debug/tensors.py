"""Names the tensors of a step, and fetches those that are wanted."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.utils.training.contract import ModeKeys
from official.utils.training.devices.rows import by_name
from official.utils.training.inspection.probe import ProbeRequest, StepView
from official.utils.training.weights.names import named_layers

Wanted = Callable[[str], bool]


@dataclass(frozen=True)
class Captured:
    """A tensor's name and value, with what the rules need to know about it."""

    name: str
    value: np.ndarray
    replica: int | None = None
    """The index of its replica within this worker, or None if all replicas share the tensor."""
    relu_axis: int | None = None
    """For a ReLU's output, the axis of its units."""
    scaled: bool = False
    """For a gradient, whether it was computed under a loss scale, and so may have overflowed."""


def before_step(view: StepView, wanted: Wanted, *, may_want_outputs: bool) -> Iterator[Captured]:
    """Yields the wanted tensors of a step, except for its losses and metrics.

    Workers that want the same tensors make the same collective calls.
    """
    state, layers = view.state, named_layers(view.state.networks)
    trained = {id(each) for update in state.updates for each in update.variables}
    networks = (state.networks[update.name] for update in state.updates)
    trainable = {id(each) for network in networks for each in network.trainable_variables}
    variables = {f"{_kind(v)}/{name}": v for name, v in state.weights.items() if id(v) in trainable}
    if view.mode == ModeKeys.TRAIN:
        variables |= {f"optimizer_variables/{name}": slot for name, slot in state.slots.items()}
    yield from _chosen(variables, wanted)

    request = ProbeRequest(
        gradients=view.mode == ModeKeys.TRAIN
        and any(wanted(f"gradients/{k}") for k, v in state.weights.items() if id(v) in trained),
        layers=tuple(name for name in layers if wanted(f"layers/{name}")),
    )
    probed = view.probe(request) if any(request) or may_want_outputs else None
    if probed:
        kinds = (update.optimizer for update in state.updates)
        scaled = any(isinstance(each, keras.optimizers.LossScaleOptimizer) for each in kinds)
        for each in _chosen(by_name({"gradients": probed.gradients}, "/"), wanted):
            yield replace(each, scaled=scaled)
    for replica, batch in enumerate(view.batches()):
        inputs = {"features": batch.features, "labels": batch.labels}
        outputs = probed.replicas[replica].outputs if probed else {}
        for name, tensor in by_name({"inputs": inputs, "outputs": outputs}, "/").items():
            if wanted(name):
                yield Captured(name, _unpadded(tensor, batch.mask), replica)
        for name, tensor in (probed.replicas[replica].layers if probed else {}).items():
            axis = _relu_axis(layers[name.partition("#")[0]])
            yield Captured(f"layers/{name}", _unpadded(tensor, batch.mask), replica, axis)


def after_step(values: Mapping[str, Any], wanted: Wanted) -> Iterator[Captured]:
    """Yields the wanted losses and metrics of a step."""
    named = {
        f"{'losses' if name == 'loss' or name.endswith('_loss') else 'metrics'}/{name}": value
        for name, value in values.items()
    }
    return _chosen(named, wanted)


def to_array(tensor: Any) -> np.ndarray:
    """Converts a tensor to a NumPy array. bfloat16 becomes float32, which holds it exactly."""
    if isinstance(tensor, tf.RaggedTensor | tf.SparseTensor):  # which are captured with padding
        is_ragged = isinstance(tensor, tf.RaggedTensor)
        tensor = tensor.to_tensor() if is_ragged else tf.sparse.to_dense(tf.sparse.reorder(tensor))
    array = np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
    if array.dtype.kind in "SU":
        return (np.char.encode(array) if array.dtype.kind == "U" else array).astype(object)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _chosen(tensors: Mapping[str, Any], wanted: Wanted) -> Iterator[Captured]:
    return (Captured(name, to_array(each)) for name, each in tensors.items() if wanted(name))


def _kind(variable: keras.Variable) -> str:
    return "biases" if "bias" in variable.name or variable.name == "beta" else "weights"


def _unpadded(tensor: tf.Tensor, mask: tf.Tensor) -> np.ndarray:
    array, real = to_array(tensor), mask.numpy() > 0
    return array[real] if array.shape[:1] == real.shape else array


def _relu_axis(layer: keras.Layer) -> int | None:
    is_relu = getattr(layer, "activation", None) is keras.activations.relu
    if not (is_relu or (isinstance(layer, keras.layers.ReLU) and not layer.negative_slope)):
        return None
    return 1 if getattr(layer, "data_format", None) == "channels_first" else -1
