"""Maps nested, ragged and sparse tensors to the named dense tensors of a SavedModel signature."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from official.utils.errors import InputError
from official.utils.training.devices import rows

INPUT_NAME = "input_tensor"


def signature(function: Callable[[Any], Mapping[str, Any]], specs: Any) -> Any:
    """Turns a function of one structure, as `specs` describe it, into one of named tensors."""
    flat = tf.nest.flatten(specs)
    places = tf.nest.pack_sequence_as(specs, [e if e is None else n for n, e in enumerate(flat)])
    order = list(rows.by_name(places).values())  # a dict's own order, which tf.nest would sort

    def from_tensors(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        rest, built = iter(tensors), list(flat)
        for place in order:
            own = [next(rest) for _ in _components(flat[place])]
            built[place] = _assembled(flat[place], own)
        outputs = rows.by_name(function(tf.nest.pack_sequence_as(specs, built)))
        return {k + end: v for k, each in outputs.items() for end, v in _components(each).items()}

    inputs = [tf.TensorSpec(each.shape, each.dtype, k) for k, each in request(specs).items()]
    return tf.function(from_tensors, input_signature=inputs, autograph=False)


def request(raw: Any) -> dict[str, Any]:
    """Returns the keyword arguments that pass a batch to a signature. It also takes specs."""
    named: dict[str, Any] = {}
    for name, each in rows.by_name(raw if isinstance(raw, Mapping) else {INPUT_NAME: raw}).items():
        for end, component in _components(each).items():
            if (plain := re.sub(r"\W", "_", name + end, flags=re.ASCII)) in named:
                raise InputError(f"two features would be exported as {plain}; rename {name!r}")
            named[plain] = component
    return named


def _components(value: Any) -> dict[str, Any]:
    """Returns the dense parts of a tensor or a spec, keyed by the suffix of their names."""
    parts = tf.nest.flatten(value, expand_composites=True)
    if isinstance(value, tf.SparseTensor | tf.SparseTensorSpec):
        return dict(zip(("_indices", "_values", "_dense_shape"), parts, strict=True))
    if isinstance(value, tf.RaggedTensor | tf.RaggedTensorSpec):
        deeper = (f"_row_splits_{level}" for level in range(2, len(parts)))
        return dict(zip(("_values", "_row_splits", *deeper), parts, strict=True))
    return {"": value}


def _assembled(spec: Any, components: list[tf.Tensor]) -> Any:
    tensor = tf.nest.pack_sequence_as(spec, components, expand_composites=True)
    if isinstance(tensor, tf.SparseTensor):
        tensor.set_shape(spec.shape)
    return tensor
