"""What a step has inside it, for hooks that watch it.

A probe computes the step's passes a second time, in a function of its own, and takes back what
they did to the variables. So the step itself is the same program whether or not it is watched.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from official.utils.training.cluster import Cluster
from official.utils.training.contract import EstimatorSpec, ModeKeys, Networks
from official.utils.training.feed import Batch
from official.utils.training.names import named_layers
from official.utils.training.state import TrainState
from official.utils.training.taps import tapped

Named = dict[str, tf.Tensor]


class Wish(NamedTuple):
    """What a probe is to return, beside the predictions."""

    gradients: bool = False
    layers: tuple[str, ...] = ()


class Seen(NamedTuple):
    """Of one replica's share of a batch."""

    outputs: Named
    layers: Named


class Probed(NamedTuple):
    replicas: list[Seen]
    gradients: Named
    """Of the global batch, by the weight's name: unscaled, and not yet clipped."""


@dataclass
class StepView:
    """One step of training, or one batch of evaluation or prediction."""

    mode: ModeKeys
    step: int
    """The global step as it begins."""
    state: TrainState
    cluster: Cluster
    batches: Callable[[], tuple[Batch, ...]]
    """Those of this worker's replicas, with their padding."""
    probe: Callable[[Wish], Probed]
    """In training, every worker must make this call."""
    values: Callable[[], Mapping[str, Any]] = field(default=dict)
    """The loss and the metrics, once the step has run."""


def seen_in(
    forward: Callable[[], EstimatorSpec], networks: Networks, names: Collection[str]
) -> tuple[EstimatorSpec, Seen]:
    """Calls `forward`. A layer's later calls and further outputs get "#2", "#3" and so on."""
    layers: dict[str, keras.Layer] = {
        name: layer for name, layer in named_layers(networks).items() if name in names
    }
    with tapped(layers.values()) as calls:
        spec = forward()
    found, graph = {}, tf.compat.v1.get_default_graph()

    def can_leave(value: Any) -> bool:
        """What an RNN's cell gives inside its loop cannot."""
        return tf.is_symbolic_tensor(value) and value.graph is graph

    for name, layer in layers.items():
        outputs = tf.nest.flatten([call.outputs for call in calls if call.layer is layer])
        for number, tensor in enumerate(filter(can_leave, outputs), 1):
            found[name if number == 1 else f"{name}#{number}"] = tensor
    return spec, Seen(dict(spec.predictions), found)
