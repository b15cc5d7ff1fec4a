"""Adds up gradients that may be sparse (tf.IndexedSlices), as an embedding's gradient is.

Sparse gradients are concatenated instead of summed, so the optimizer gets the same rows as on one
replica or in Keras's `fit`. That matters, since Keras's Adam squares each row of a repeated index
separately.
"""

from typing import Any, TypeAlias

import tensorflow as tf

from official import _internals as internals
from official.utils.training.devices.cluster import Cluster, compiled

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | tuple[()]
"""An empty tuple stands for no gradient, since a loop cannot carry None."""
Gradients: TypeAlias = list[list[Gradient]]
"""A list for each optimizer, with a gradient for each of its variables."""

_ROWS_IN_A_MESSAGE = 512


def scale(gradient: Any, factor: tf.Tensor) -> Any:
    factor = tf.cast(factor, gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values * factor, gradient.indices, gradient.dense_shape)
    return gradient * factor


def add(*parts: Any) -> Any:
    """Sums dense gradients, or concatenates the rows of sparse ones."""
    if not isinstance(parts[0], tf.IndexedSlices):
        return tf.add_n(parts)
    values, indices = zip(*((each.values, each.indices) for each in parts), strict=True)
    return tf.IndexedSlices(tf.concat(values, 0), tf.concat(indices, 0), parts[0].dense_shape)


def hide_row_count(value: Any) -> Any:
    """Hides how many rows a sparse gradient has, so that a loop may add more."""
    if not isinstance(value, tf.IndexedSlices):
        return value
    values, indices = (
        tf.raw_ops.PlaceholderWithDefault(input=each, shape=[None, *each.shape[1:]])
        for each in (value.values, value.indices)
    )
    return tf.IndexedSlices(values, indices, value.dense_shape)


def sum_duplicate_rows(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Returns an equal gradient in which no index occurs twice."""
    indices, places = tf.unique(gradient.indices, tf.int64)
    values = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(indices))
    return tf.IndexedSlices(values, indices, gradient.dense_shape)


def distinct_values(gradient: Any) -> tf.Tensor:
    """Returns a tensor with the gradient's norm. Only XLA makes a sparse one dense for that."""
    if isinstance(gradient, tf.IndexedSlices) and not internals.is_tracing_for_xla():
        return sum_duplicate_rows(gradient).values
    return tf.convert_to_tensor(gradient)


def gather_from_replicas(cluster: Cluster, values: Any) -> Any:
    """Replaces each sparse gradient in a structure with the rows of all replicas together."""

    def joined(value: Any) -> Any:
        parts = cluster.strategy.experimental_local_results(value)
        if not isinstance(parts[0], tf.IndexedSlices):
            return value
        return add(*parts) if cluster.size == 1 else _gather_from_workers(cluster, value)

    return values if cluster.replicas == 1 else tf.nest.map_structure(joined, values)


def _gather_from_workers(cluster: Cluster, gradient: Any) -> tf.IndexedSlices:
    """Sends the rows in messages of one size, since a collective op must keep its shape."""
    strategy = cluster.strategy
    first = strategy.experimental_local_results(gradient)[0]
    size = first.indices.shape[0] or _ROWS_IN_A_MESSAGE

    def gathered(function: Any, *arguments: Any) -> list[tf.Tensor]:
        def on_replica(*own: Any) -> list[tf.Tensor]:
            replica = tf.distribute.get_replica_context()
            return [replica.all_gather(tf.identity(each), 0) for each in function(*own)]

        return list(strategy.experimental_local_results(strategy.run(on_replica, arguments))[0])

    def message(own: tf.IndexedSlices, start: tf.Tensor) -> list[tf.Tensor]:
        """Pads the rows from `start` on to a message. Indices count from 1, and 0 is padding."""
        parts = (
            each[start : start + size] for each in (tf.cast(own.indices, tf.int64) + 1, own.values)
        )
        return [_padded(each, size) for each in parts]

    send = compiled(lambda start: gathered(message, gradient, start))

    def send_more(start: tf.Tensor, *so_far: tf.Tensor) -> Any:
        return start + size, *(tf.concat(both, 0) for both in zip(so_far, send(start), strict=True))

    indices, values = send(tf.constant(0, tf.int64))
    if not first.indices.shape[0]:
        (lengths,) = gathered(lambda own: [tf.shape(own.indices, tf.int64)], gradient)
        _, indices, values = tf.while_loop(
            lambda start, *_: start < tf.reduce_max(lengths),
            send_more,
            (tf.constant(size, tf.int64), indices, values),
            shape_invariants=tuple(map(tf.TensorShape, ([], [None], [None, *values.shape[1:]]))),
            parallel_iterations=1,
        )
    real = tf.where(indices > 0)[:, 0]
    return tf.IndexedSlices(
        tf.gather(values, real), tf.gather(indices, real) - 1, first.dense_shape
    )


def _padded(rows: tf.Tensor, size: int) -> tf.Tensor:
    padding = [[0, size - tf.shape(rows)[0]], *[[0, 0]] * (rows.shape.rank - 1)]
    return tf.ensure_shape(tf.pad(rows, padding), [size, *rows.shape[1:]])
