"""Checks a traced model_fn for mistakes that would otherwise train without any error.

Certain mistakes raise an InputError. Code that may be intended gets a warning.

Predictions of shape [n, 1] that meet labels of shape [n] are a certain mistake. With weights or
features in place of the labels, the broadcast may be intended.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from official import _internals as internals
from official.utils.errors import InputError
from official.utils.training.contract import EstimatorSpec, Weighted
from official.utils.training.inspection.dataflow import Dataflow, Source
from official.utils.training.state.train_state import TrainState
from official.utils.training.weights.names import layers_of, named_weights

Warn = Callable[[str], None]

_KEYS = tf.compat.v1.GraphKeys
_INSTEAD_OF_COLLECTION = {
    _KEYS.TRAINABLE_VARIABLES: "networks[NAME].trainable_variables",
    _KEYS.REGULARIZATION_LOSSES: "losses={NAME: [loss, *networks[NAME].losses]}",
}
_ELEMENTWISE = {"Sub", "SquaredDifference", "Add", "AddV2", "Mul", "RealDiv", "DivNoNan", "Xlogy"}
_ELEMENTWISE |= {"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"}


@contextmanager
def offering_global_step(step: Any) -> Iterator[None]:
    """Makes TensorFlow 1's `get_global_step` return `step` in the block."""
    graph = tf.compat.v1.get_default_graph()
    graph.clear_collection(_KEYS.GLOBAL_STEP)  # whose list is shared with the outer graph
    graph.add_to_collection(_KEYS.GLOBAL_STEP, tf.convert_to_tensor(step))
    try:
        yield
    finally:
        if tf.executing_eagerly():  # when the graph is that of the whole program
            graph.clear_collection(_KEYS.GLOBAL_STEP)


@contextmanager
def checking_variables(state: TrainState, warn: Warn) -> Iterator[None]:
    """Reports a model_fn that creates variables, uses foreign ones or reads an empty collection."""
    graph = tf.compat.v1.get_default_graph()
    read_collection = graph.get_collection

    def get_collection(name: str, scope: str | None = None) -> list[Any]:
        if not (found := read_collection(name, scope)) and name in _INSTEAD_OF_COLLECTION:
            warn(
                f"the model_fn reads the collection {name!r}, which is empty, since Keras 3 fills "
                f"no collections. Write {_INSTEAD_OF_COLLECTION[name]}"
            )
        return list(found)

    with (
        mock.patch.object(graph, "get_collection", get_collection),
        tf.variable_creator_scope(_refuse_trainable),
        tf.GradientTape() as tape,
    ):
        yield
    if late := sorted(named_weights(state.networks).keys() - state.weights.keys()):
        raise InputError(
            f"the weight {late[0]} was only created when the model_fn called its layer, so it "
            "would be neither trained nor saved. Call the network on an example where you build it"
        )
    known = {
        id(each)
        for network in state.networks.values()
        for variable in network.variables
        for each in (variable.value, *getattr(variable.value, "values", ()))
    }
    for variable in tape.watched_variables():
        if id(variable) not in known:
            warn(
                f"the model_fn uses the variable {variable.name!r}, which is not a weight of any "
                "network, so it is neither trained nor saved. Create it with self.add_weight(...) "
                "in a layer, and return that layer among the networks"
            )


def _refuse_trainable(create: Callable[..., Any], **options: Any) -> Any:
    if options.get("trainable") is not False:
        raise InputError(
            f"the model_fn creates the variable {options.get('name') or 'Variable'!r}, as "
            "get_variable and tf.Variable do, so it would be neither trained nor saved. Create it "
            "with self.add_weight(...) in a layer, and return that layer among the networks"
        )
    return create(**options)


def check_broadcasts(spec: EstimatorSpec, dataflow: Dataflow, rows: int | None, warn: Warn) -> None:
    """Reports an op that pairs every prediction with every label, as [n, 1] - [n] does."""
    results = {f"losses[{name!r}]": spec.terms(name) for name in spec.losses}
    results |= {f"metrics[{name!r}]": [term] for name, term in spec.metrics.items()}
    seen: set[str] = set()
    for place, terms in results.items():
        for name, tensor in dataflow.ancestors(_tensors_of(terms)).items():
            is_new = name not in seen and not dataflow.is_batch_input(tensor)
            seen.add(name)
            if is_new and tensor.op.type in _ELEMENTWISE:
                _check_broadcast(tensor, place, dataflow, rows, warn)


def _check_broadcast(
    result: tf.Tensor, place: str, dataflow: Dataflow, rows: int | None, warn: Warn
) -> None:
    low, high = sorted(result.op.inputs, key=lambda each: each.shape.rank or 0)
    if not 0 < (low.shape.rank or 0) < (high.shape.rank or 0) or rows == 1:
        return
    are_batches = all(
        each.shape[0] in (rows, None) and dataflow.depends_on_batch(each) for each in (low, high)
    )
    is_meant = _has_added_axis(high) and not dataflow.is_batch_input(high)
    given = [each for each in (low, high) if not dataflow.sources(each) & Source.VARIABLES]
    if not are_batches or high.shape[-low.shape.rank] != 1 or is_meant or len(given) != 1:
        return
    message = (
        f"{place} broadcasts the shapes {high.shape} and {low.shape} to {result.shape}, which "
        "pairs each example with every other. Give both one shape first, as in tf.squeeze(x, -1) "
        f"for the one of shape {high.shape}. If all pairs are meant, add that axis as x[:, None]"
    )
    if dataflow.sources(given[0]) & ~Source.SHAPE == Source.LABELS:
        raise InputError(message)
    warn(message)


def _has_added_axis(tensor: tf.Tensor) -> bool:
    if tensor.op.type == "StridedSlice":
        return bool(tensor.op.get_attr("new_axis_mask"))
    is_reshaped = tensor.op.type in ("ExpandDims", "Reshape")
    return is_reshaped and (tensor.op.inputs[0].shape.rank or 0) < tensor.shape.rank


def compares_examples(terms: Any, dataflow: Dataflow, rows: int | None) -> bool:
    """Whether a loss relates each example to the others, as a contrastive or ranking loss does."""
    for tensor in dataflow.ancestors(_tensors_of(terms)).values():
        inputs = [] if dataflow.is_batch_input(tensor) else list(tensor.op.inputs)
        if len(inputs) == 2 and all(dataflow.depends_on_batch(each) for each in inputs):
            shapes = {tuple(each.shape) for each in inputs if each.shape.rank}
            is_crossed = shapes in ({(rows, 1), (1, rows)}, {(rows, 1), (rows,)}) and rows != 1
            if tensor.op.type == "MatMul" or (tensor.op.type in _ELEMENTWISE and is_crossed):
                return True
    return False


def gathers_replicas(terms: Any, dataflow: Dataflow) -> bool:
    """Whether a loss reads what `all_gather` has collected from every replica."""
    ancestors = dataflow.ancestors(_tensors_of(terms)).values()
    return any(each.op.type.startswith("CollectiveGather") for each in ancestors)


def check_unused_losses(
    spec: EstimatorSpec, dataflow: Dataflow, state: TrainState, warn: Warn
) -> None:
    """Warns of the losses of layers, and of TensorFlow 1's collections, that `spec` leaves out."""
    used = dataflow.ancestors(_tensors_of([t for name in spec.losses for t in spec.terms(name)]))
    scalars = [each for each in used.values() if each.shape.rank == 0 and each.dtype.is_floating]
    penalties = dataflow.ancestors(each for each in scalars if not dataflow.depends_on_batch(each))

    def is_left_out(layer: keras.Layer) -> bool:
        added = filter(dataflow.is_in_graph, internals.own_losses(layer))
        return any(each.name not in used for each in added)

    for name in dict.fromkeys(update.name for update in state.updates):
        network = state.networks[name]
        lost = [f"the layer {each.name!r}" for each in layers_of(network) if is_left_out(each)]
        lost += [
            f"the regularizer of {each.path}"
            for each in network.trainable_weights
            if each.regularizer and dataflow.graph.capture(each.handle).name not in penalties
        ]
        if lost:
            others = f" and {len(lost) - 1} more" if lost[1:] else ""
            warn(
                f"losses[{name!r}] leaves out the loss of {lost[0]}{others}, which Keras's fit "
                f"would add. Write losses={{{name!r}: [loss, *networks[{name!r}].losses]}}"
            )
    for key in (_KEYS.LOSSES, _KEYS.REGULARIZATION_LOSSES):
        added = filter(dataflow.is_in_graph, dataflow.graph.get_collection(key))
        if any(each.name not in used for each in added):
            warn(
                f"the model_fn adds a loss to the collection {key!r}, which nothing reads. List it "
                "among the terms, as in losses={NAME: [loss, other_loss]}"
            )


def _tensors_of(terms: Any) -> list[Any]:
    both = ([t.values, t.weights] if isinstance(t, Weighted) else t for t in terms)
    return list(tf.nest.flatten(list(both), expand_composites=True))
