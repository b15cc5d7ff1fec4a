"""Shows hooks the inside of a step: its layers' outputs and its gradients.

A probe repeats the step's passes in a function of its own, and then restores any variables that
they changed. So the step itself is the same program whether or not it is watched.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from official.utils.training.contract import EstimatorSpec, ModeKeys, Networks
from official.utils.training.devices.cluster import Cluster
from official.utils.training.devices.feed import Batch
from official.utils.training.inspection.layer_calls import tapped
from official.utils.training.state.train_state import TrainState
from official.utils.training.weights.names import named_layers

NamedTensors = dict[str, tf.Tensor]


class ProbeRequest(NamedTuple):
    """The tensors that a probe should return in addition to the predictions."""

    gradients: bool = False
    layers: tuple[str, ...] = ()


class ReplicaOutputs(NamedTuple):
    """The predictions and layer outputs that one replica computed for its part of a batch."""

    outputs: NamedTensors
    layers: NamedTensors


class ProbeResult(NamedTuple):
    replicas: list[ReplicaOutputs]
    gradients: NamedTensors
    """The global batch's gradients by weight name, without loss scaling and before clipping."""


@dataclass
class StepView:
    """A hook's access to one training step, or to one batch of evaluation or prediction."""

    mode: ModeKeys
    step: int
    """The global step before this step runs."""
    state: TrainState
    cluster: Cluster
    batches: Callable[[], tuple[Batch, ...]]
    """Returns the batch of each of this worker's replicas, padding included."""
    probe: Callable[[ProbeRequest], ProbeResult]
    """Computes the requested tensors. In training, every worker must call it."""
    values: Callable[[], Mapping[str, Any]] = field(default=dict)
    """Returns the loss and the metrics, once the step has run."""


def capture_outputs(
    forward: Callable[[], EstimatorSpec], networks: Networks, names: Collection[str]
) -> ReplicaOutputs:
    """Calls `forward`, and returns its predictions and the outputs of the layers in `names`.

    A layer's later calls and further outputs get the suffixes "#2", "#3" and so on.
    """
    layers = {name: layer for name, layer in named_layers(networks).items() if name in names}
    with tapped(layers.values()) as calls:
        spec = forward()
    found, graph = {}, tf.compat.v1.get_default_graph()
    for name, layer in layers.items():
        outputs = tf.nest.flatten([call.outputs for call in calls if call.layer is layer])
        # A tensor from an inner graph, such as an RNN cell's in its loop, cannot be returned.
        outputs = [each for each in outputs if tf.is_symbolic_tensor(each) and each.graph is graph]
        for number, tensor in enumerate(outputs, 1):
            found[name if number == 1 else f"{name}#{number}"] = tensor
    return ReplicaOutputs(dict(spec.predictions), found)
