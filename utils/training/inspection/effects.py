"""Finds which variables a traced model_fn changes, and which random numbers it draws.

Either would make a run depend on how its batches are split, or on where it was resumed.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from official import _internals as internals
from official.utils.errors import InputError
from official.utils.training.state.train_state import TrainState
from official.utils.training.weights.names import layers_of

_ASSIGNS = re.compile(r"Assign\w*VariableOp|Resource(Scatter|StridedSliceAssign)")
_DRAWS = re.compile(r"(?!Stateless)\w*(Random|Rng|Multinomial|TruncatedNormal|Sample)")
_BODIES = ("f", "then_branch", "else_branch", "branches", "body")
_DRAW_WITH_KERAS = (
    "so a resumed run would differ, and so would two evaluations. Call keras.random without a "
    "seed, as in keras.random.normal(tf.shape(x)) or keras.random.dropout(x, rate)"
)


def check(
    ops: Iterable[tf.Operation], state: TrainState, report: Callable[[str], None]
) -> list[keras.Variable]:
    """Reports the mistakes among a model_fn's ops. Returns the run's variables that they assign."""
    known = {
        id(copy.handle): variable
        for variable in (*state.weights.values(), *state.seeds)
        for copy in getattr(variable.value, "values", [variable.value])
    }
    assigned = {}
    for op, first_input in _walk(ops, {}):
        if _DRAWS.match(op.type) and op.op_def.is_stateful:
            report(f"the model_fn uses tf.random ({op.type}), {_DRAW_WITH_KERAS}")
        elif _ASSIGNS.match(op.type) and (handle := _outermost(first_input)) is not None:
            if id(handle) in known:
                assigned[id(known[id(handle)])] = known[id(handle)]
            elif op.inputs[-1].dtype.is_integer and op.inputs[-1].shape == [2]:
                report(f"the model_fn uses a SeedGenerator that no layer holds, {_DRAW_WITH_KERAS}")
    if changed := [each for each in _parameters(state) if id(each) in assigned]:
        report(
            f"the model_fn assigns the weight {changed[0].path}, which would happen for each part "
            "of a batch, and before the optimizer's step. Move that into a function, and return "
            "EstimatorSpec(..., after_update=FUNCTION)"
        )
    return list(assigned.values())


def check_after_update(function: Any) -> None:
    """Refuses an `after_update` that needs the tensors of one part of a batch."""
    try:
        captured = function.get_concrete_function().graph.external_captures
    except tf.errors.InaccessibleTensorError:
        captured = None
    if captured is None or any(
        tf.is_symbolic_tensor(each) and each.dtype != tf.resource for each in captured
    ):
        raise InputError(
            "after_update uses a tensor of the model_fn, but it runs once for all parts of a "
            "batch. Compute that value inside it, from the weights and "
            "tf.compat.v1.train.get_global_step()"
        )


def _parameters(state: TrainState) -> list[keras.Variable]:
    """The weights that are trained, or frozen. Spectral normalisation rescales its own."""
    layers = [layer for network in state.networks.values() for layer in layers_of(network)]
    rescaled = {id(e.kernel) for e in layers if isinstance(e, keras.layers.SpectralNormalization)}
    return [v for layer in layers for v in internals.parameters_of(layer) if id(v) not in rescaled]


def _walk(ops: Iterable[tf.Operation], outer: dict[str, Any]) -> Iterator[tuple[tf.Operation, Any]]:
    """Yields each op, also inside calls, branches and loops, with its first input's origin."""
    for op in ops:
        inputs = [outer.get(each.name, each) for each in op.inputs]
        yield op, inputs[0] if inputs else None
        for name in (each.name for each in op.op_def.attr if each.name in _BODIES):
            for function in tf.nest.flatten(op.get_attr(name)):
                body = internals.graph_of_function(tf.compat.v1.get_default_graph(), function.name)
                pairs = zip(reversed(body.inputs), reversed(inputs), strict=False)
                yield from _walk(body.get_operations(), {own.name: each for own, each in pairs})


def _outermost(handle: Any) -> Any:
    """Returns the eager tensor that a graph has captured as `handle`, or None."""
    while tf.is_symbolic_tensor(handle):
        handle = next((outer for outer, own in handle.graph.captures if own is handle), None)
    return handle
