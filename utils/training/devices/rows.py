"""Selects and joins the rows of a batch, whether its tensors are dense, ragged or sparse."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def each_tensor(function: Callable[[Any], Any], structure: Any) -> Any:
    """Maps `function` over a structure, in which None stands for an optional input."""
    return tf.nest.map_structure(lambda each: None if each is None else function(each), structure)


def by_name(structure: Any, separator: str = "_") -> dict[str, Any]:
    """Flattens nested dicts and lists. A tensor's name is its keys and indices, joined."""
    if not tf.nest.is_nested(structure):
        return {} if structure is None else {"": structure}
    keys = list(structure if isinstance(structure, Mapping) else range(len(structure)))
    return {
        f"{key}{separator}{inner}" if inner else str(key): each
        for key in keys
        for inner, each in by_name(structure[key], separator).items()
    }


def count(structure: Any) -> Any:
    """Returns the size of a batch: as an int if it is known while tracing, or else as a tensor."""
    first = next(each for each in tf.nest.flatten(structure) if each is not None)
    if first.shape[0]:
        return first.shape[0]
    return first.nrows(tf.int32) if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]


def take(tensor: Any, rows: tf.Tensor) -> Any:
    """Gathers rows as `tf.gather` does, from a sparse tensor too. `rows` is a vector or matrix."""
    if not isinstance(tensor, tf.SparseTensor):
        return tf.gather(tensor, rows)
    ordered, outer = tf.sparse.reorder(tensor), tf.shape(rows, tf.int64)
    entries = tf.RaggedTensor.from_value_rowids(
        tf.range(tf.size(ordered.values)), ordered.indices[:, 0], ordered.dense_shape[0]
    )
    chosen = tf.gather(entries, tf.reshape(rows, [-1]))
    place = chosen.value_rowids()[:, None]
    places = [place // outer[1], place % outer[1]] if rows.shape.rank == 2 else [place]
    taken = tf.SparseTensor(
        tf.concat([*places, tf.gather(ordered.indices, chosen.values)[:, 1:]], axis=1),
        tf.gather(ordered.values, chosen.values),
        tf.concat([outer, ordered.dense_shape[1:]], axis=0),
    )
    taken.set_shape([*rows.shape, *tensor.shape[1:]])
    return taken


def concat(*tensors: Any) -> Any:
    """Concatenates dense, ragged or sparse tensors along the first axis. None stays None."""
    if isinstance(tensors[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(tensors))
    return None if tensors[0] is None else tf.concat(tensors, 0)


def select(tensor: Any, row: int) -> Any:
    """Returns `tensor[row]`, for a sparse tensor too."""
    if not isinstance(tensor, tf.SparseTensor):
        return tensor[row]
    own = tf.sparse.retain(tensor, tensor.indices[:, 0] == row)
    taken = tf.SparseTensor(own.indices[:, 1:], own.values, own.dense_shape[1:])
    taken.set_shape(tensor.shape[1:])
    return taken


def of_any_batch_size(spec: Any) -> Any:
    """Returns the spec with an unknown batch size, or None for an optional input."""
    if not hasattr(spec, "shape"):
        return None
    shape = [None, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    kind = tf.SparseTensorSpec if isinstance(spec, tf.SparseTensorSpec) else tf.TensorSpec
    return kind(shape, spec.dtype)


def to_dense_or_ragged(tensor: Any) -> Any:
    """Makes a sparse tensor dense, or ragged if it holds lists as `VarLenFeature` parses them."""
    if not isinstance(tensor, tf.SparseTensor):
        return tensor
    tensor, holds_lists = tf.sparse.reorder(tensor), tensor.shape[1:].as_list() == [None]
    if not holds_lists:
        return tf.sparse.to_dense(tensor)
    row_of_each = tensor.indices[:, 0]
    return tf.RaggedTensor.from_value_rowids(tensor.values, row_of_each, tensor.dense_shape[0])


def to_array(values: np.ndarray, *row_splits: np.ndarray) -> np.ndarray:
    """Builds an array from a tensor's components. A ragged tensor gives an array of arrays."""
    for splits in reversed(row_splits):
        values = _array_of_arrays(np.split(values, splits[1:-1])[: len(splits) - 1])
    return values


def join_batches(batches: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates batches. If their rows differ in shape, the result is an array of arrays."""
    if len({each.shape[1:] for each in batches}) == 1:
        return np.concatenate(batches)
    return _array_of_arrays([row for each in batches for row in each])


def _array_of_arrays(rows: Sequence[np.ndarray]) -> np.ndarray:
    return np.fromiter(rows, object, len(rows))
