"""Recovers a value for each example from a loss that was already reduced over the batch.

A replica sees only a part of the batch, which may be padded, so its mean or sum differs from the
whole batch's. But the graph still holds the values that were reduced. This module follows sums,
differences and constant factors back to each `reduce_mean`, `reduce_sum` or Keras loss, and takes
that op's input.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official import _internals as internals
from official.utils.training.contract import Term, Weighted
from official.utils.training.inspection.dataflow import Dataflow, Source

_VALUE_PRESERVING_OPS = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"}


class _Scale(NamedTuple):
    """What a part of the loss is multiplied and divided by."""

    factors: tuple[Any, ...] = ()
    divisors: tuple[Any, ...] = ()

    def times(self, factor: Any) -> "_Scale":
        return self._replace(factors=(*self.factors, factor))

    def over(self, divisor: Any) -> "_Scale":
        return self._replace(divisors=(*self.divisors, divisor))

    def apply(self, values: Any) -> tf.Tensor:
        values = _as_float(values)
        for each in self.factors:
            values *= tf.reshape(_as_float(each), [])
        for each in self.divisors:
            values = tf.math.divide_no_nan(values, tf.reshape(_as_float(each), []))
        return values


@dataclass
class LossSplitter:
    """Splits scalar loss terms into per-example terms, which add up over the parts of a batch."""

    dataflow: Dataflow
    mask: tf.Tensor
    """This part's mask, with an entry for each of its rows."""
    examples: tf.Tensor
    """The size of the global batch."""
    parts: int
    problems: list[str] = field(default_factory=list)
    """Describes each operation that kept a scalar from being split reliably."""

    def terms(self, term: Term) -> list[Term]:
        if isinstance(term, tf.RaggedTensor):
            return [ragged_to_weighted(term)]
        is_reduced = self.dataflow.depends_on_batch(term) and term.shape.rank == 0  # type: ignore[union-attr]
        return self._split(term, _Scale()) if is_reduced else [term]

    def _split(self, scalar: tf.Tensor, scale: _Scale) -> list[Term]:
        depends_on_batch = self.dataflow.depends_on_batch
        if not depends_on_batch(scalar):
            return [tf.reshape(scale.apply(scalar), [])]
        if reduction := internals.keras_reduction_behind(scalar):
            return self._split_keras_loss(reduction, scale)
        kind, inputs = scalar.op.type, list(scalar.op.inputs)
        first, last = (inputs[0], inputs[-1]) if inputs else (scalar, scalar)
        if kind in ("Add", "AddV2", "AddN"):
            return [term for each in inputs for term in self._split(each, scale)]
        if kind == "Sub":
            return self._split(first, scale) + self._split(last, scale.times(-1))
        if kind == "Neg":
            return self._split(first, scale.times(-1))
        if kind == "Mul" and not all(map(depends_on_batch, inputs)):
            constant, varying = sorted(inputs, key=depends_on_batch)
            return self._split(varying, scale.times(constant))
        if kind in ("RealDiv", "DivNoNan") and not depends_on_batch(last):
            return self._split(first, scale.over(last))
        is_float = first.dtype.is_floating and scalar.dtype.is_floating
        if kind in {"Mean", "Sum", *_VALUE_PRESERVING_OPS} and is_float:
            if first.op.type == "Pack" and first.shape.rank == 1:  # a list of scalars
                scale = scale.over(first.shape[0]) if kind == "Mean" else scale
                return [term for each in first.op.inputs for term in self._split(each, scale)]
            if first.shape.rank == 0:
                return self._split(first, scale)
            if kind in ("Mean", "Sum") and self._runs_over_examples(first):
                return [(self._mean if kind == "Mean" else self._sum)(first, scale)]
        if kind == "L2Loss" and self._runs_over_examples(first):
            return [self._sum(tf.square(first) / 2, scale)]
        self.problems.append(f"goes through {kind}")
        return [tf.reshape(scale.apply(scalar), [])]

    def _split_keras_loss(self, loss: internals.KerasReduction, scale: _Scale) -> list[Term]:
        if loss.weighted.shape.rank == 0:  # the loss function has reduced its values itself
            return self._split(loss.weighted, scale)
        if loss.is_sum:
            return [self._sum(loss.weighted, scale)]
        if loss.counts is None:
            return [self._mean(loss.weighted, scale)]
        counts = _as_float(loss.counts)
        return [Weighted(tf.math.divide_no_nan(scale.apply(loss.weighted), counts), counts)]

    def _runs_over_examples(self, values: tf.Tensor) -> bool:
        length, rows = values.shape[0] if values.shape.rank else None, self.mask.shape[0]
        if length and rows:
            return bool(length % rows == 0)
        return length is None and not self.dataflow.sources(values) & Source.SELECTION

    def _mean(self, values: tf.Tensor, scale: _Scale) -> tf.Tensor:
        scale = scale.times(tf.size(self.mask)).over(tf.size(values))
        return scale.apply(self._row_sums(values))

    def _sum(self, values: tf.Tensor, scale: _Scale) -> tf.Tensor:
        """Returns values whose mean is the global batch's sum, unless `scale` makes it a mean."""
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        if any(self._is_size_times(replicas, each) for each in scale.divisors):
            count = tf.size(self.mask) * replicas  # as tf.nn.compute_average_loss divides
        elif self._divides_by_part_size(scale, values):
            count = tf.size(self.mask)
        else:
            count = self.examples
        return scale.times(count).apply(self._row_sums(values))

    def _is_size_times(self, replicas: int, divisor: Any) -> bool:
        while self.dataflow.is_in_graph(divisor) and divisor.op.type in _VALUE_PRESERVING_OPS:
            divisor = divisor.op.inputs[0]
        is_product = self.dataflow.sources(divisor) & Source.SHAPE and divisor.op.type == "Mul"
        return bool(is_product) and replicas in map(_static_value, divisor.op.inputs)

    def _divides_by_part_size(self, scale: _Scale, values: tf.Tensor) -> bool:
        """Whether `scale` divides by this part's size, which is a constant if it is static."""
        operands = (*scale.factors, *scale.divisors)
        if any(self.dataflow.sources(each) & Source.SHAPE for each in operands):
            return True
        factors, divisors = ([*map(_static_value, each)] for each in scale)
        rows = self.mask.shape[0]
        sizes = [each for each in (rows, values.shape.num_elements()) if each]
        if self.parts == 1 or not rows or rows in divisors:
            return rows in divisors
        ratio, whole = math.prod(divisors) / (math.prod(factors) or math.nan), rows * self.parts
        if whole not in divisors and set(sizes) & set(divisors):
            return True
        if is_ambiguous := any(math.isclose(ratio, each, rel_tol=1e-6) for each in sizes):
            self.problems.append(f"is divided by {ratio:g}, which may be a part's batch size")
        return is_ambiguous and whole not in divisors

    def _row_sums(self, values: tf.Tensor) -> tf.Tensor:
        """Returns each example's sum, even if the batch axis was flattened with the next one."""
        values = _as_float(values) if values.shape.rank else tf.reshape(_as_float(values), [-1])
        sums = tf.reduce_sum(values, list(range(1, values.shape.rank)))
        if sums.shape[0] and self.mask.shape[0]:
            return tf.reduce_sum(tf.reshape(sums, [self.mask.shape[0], -1]), axis=1)
        length, rows = tf.size(sums, tf.int64), tf.size(self.mask, tf.int64)
        return tf.math.unsorted_segment_sum(sums, tf.range(length) * rows // length, rows)


def ragged_to_weighted(values: tf.RaggedTensor) -> Weighted:
    """Converts a ragged loss or metric into one that is averaged over all of its values."""
    return Weighted(values.to_tensor(), tf.ones_like(values, tf.float32).to_tensor())


def _as_float(value: Any) -> tf.Tensor:
    return tf.cast(value, tf.float32)


def _static_value(scalar: Any) -> float:
    value = tf.get_static_value(scalar)
    return math.nan if value is None else float(np.ravel(value)[0])
