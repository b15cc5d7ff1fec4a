"""Takes apart a loss that was already reduced over the batch, to get a value for each example.

A replica sees only a part of the batch, which may be padded, so its mean or sum is not the batch's.
But the graph still holds the values that went into it. This follows sums, differences and constant
factors back to each `reduce_mean`, `reduce_sum` or Keras loss, and takes that op's input.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official import _internals as internals
from official.utils.training.contract import Term, Weighted
from official.utils.training.lineage import Lineage, Source

_KEEPING_THE_VALUE = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"}


class _Scale(NamedTuple):
    """What a part of the loss is multiplied and divided by."""

    factors: tuple[Any, ...] = ()
    divisors: tuple[Any, ...] = ()

    def times(self, factor: Any) -> "_Scale":
        return self._replace(factors=(*self.factors, factor))

    def over(self, divisor: Any) -> "_Scale":
        return self._replace(divisors=(*self.divisors, divisor))

    def of(self, values: Any) -> tf.Tensor:
        values = _as_float(values)
        for each in self.factors:
            values *= tf.reshape(_as_float(each), [])
        for each in self.divisors:
            values = tf.math.divide_no_nan(values, tf.reshape(_as_float(each), []))
        return values


class Unreducer:
    """Turns the terms of a loss on one part of a batch into terms that add up over all parts."""

    def __init__(self, lineage: Lineage, mask: tf.Tensor, examples: tf.Tensor, parts: int) -> None:
        """`mask` has an entry for each row of this part, and `examples` counts the whole batch."""
        self._lineage, self._mask, self._examples, self._parts = lineage, mask, examples, parts
        self.obstacles: list[str] = []
        """For each scalar that could not be taken apart for sure, what is done to it."""

    def terms(self, term: Term) -> list[Term]:
        if isinstance(term, tf.RaggedTensor):
            return [over_tokens(term)]
        is_scalar = self._lineage.is_here(term) and term.shape.rank == 0  # type: ignore[union-attr]
        return self._of(term, _Scale()) if is_scalar and self._is_of_batch(term) else [term]

    def _is_of_batch(self, tensor: Any) -> bool:
        return bool(self._lineage.of(tensor) & Source.BATCH)

    def _of(self, scalar: tf.Tensor, scale: _Scale) -> list[Term]:
        if not self._is_of_batch(scalar):
            return [tf.reshape(scale.of(scalar), [])]
        if reduction := internals.keras_reduction_behind(scalar):
            return self._of_keras_loss(reduction, scale)
        kind, inputs = scalar.op.type, list(scalar.op.inputs)
        first, last = (inputs[0], inputs[-1]) if inputs else (scalar, scalar)
        if kind in ("Add", "AddV2", "AddN"):
            return [term for each in inputs for term in self._of(each, scale)]
        if kind == "Sub":
            return self._of(first, scale) + self._of(last, scale.times(-1))
        if kind == "Neg":
            return self._of(first, scale.times(-1))
        if kind == "Mul" and not all(map(self._is_of_batch, inputs)):
            constant, varying = sorted(inputs, key=self._is_of_batch)
            return self._of(varying, scale.times(constant))
        if kind in ("RealDiv", "DivNoNan") and not self._is_of_batch(last):
            return self._of(first, scale.over(last))
        is_float = first.dtype.is_floating and scalar.dtype.is_floating
        if kind in {"Mean", "Sum", *_KEEPING_THE_VALUE} and is_float:
            if first.op.type == "Pack" and first.shape.rank == 1:  # a list of scalars
                scale = scale.over(first.shape[0]) if kind == "Mean" else scale
                return [term for each in first.op.inputs for term in self._of(each, scale)]
            if first.shape.rank == 0:
                return self._of(first, scale)
            if kind in ("Mean", "Sum") and self._runs_over_examples(first):
                return [(self._mean if kind == "Mean" else self._sum)(first, scale)]
        if kind == "L2Loss" and self._runs_over_examples(first):
            return [self._sum(tf.square(first) / 2, scale)]
        self.obstacles.append(f"goes through {kind}")
        return [tf.reshape(scale.of(scalar), [])]

    def _of_keras_loss(self, loss: internals.KerasReduction, scale: _Scale) -> list[Term]:
        if loss.weighted.shape.rank == 0:  # the loss function has reduced its values itself
            return self._of(loss.weighted, scale)
        if loss.is_sum:
            return [self._sum(loss.weighted, scale)]
        if loss.counts is None:
            return [self._mean(loss.weighted, scale)]
        counts = _as_float(loss.counts)
        return [Weighted(tf.math.divide_no_nan(scale.of(loss.weighted), counts), counts)]

    def _runs_over_examples(self, values: tf.Tensor) -> bool:
        length, rows = values.shape[0] if values.shape.rank else None, self._mask.shape[0]
        if length and rows:
            return bool(length % rows == 0)
        return length is None and not self._lineage.of(values) & Source.SELECTION

    def _mean(self, values: tf.Tensor, scale: _Scale) -> tf.Tensor:
        scale = scale.times(tf.size(self._mask)).over(tf.size(values))
        return scale.of(self._row_sums(values))

    def _sum(self, values: tf.Tensor, scale: _Scale) -> tf.Tensor:
        """Values whose mean is the sum over the whole batch, unless the sum was made a mean."""
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        if any(self._is_rows_times(replicas, each) for each in scale.divisors):
            count = tf.size(self._mask) * replicas  # as tf.nn.compute_average_loss divides
        else:
            count = tf.size(self._mask) if self._makes_a_mean(scale, values) else self._examples
        return scale.times(count).of(self._row_sums(values))

    def _is_rows_times(self, replicas: int, divisor: Any) -> bool:
        while self._lineage.is_here(divisor) and divisor.op.type in _KEEPING_THE_VALUE:
            divisor = divisor.op.inputs[0]
        is_product = self._lineage.of(divisor) & Source.SHAPE and divisor.op.type == "Mul"
        return bool(is_product) and replicas in map(_known_value, divisor.op.inputs)

    def _makes_a_mean(self, scale: _Scale, values: tf.Tensor) -> bool:
        """Whether it divides by the size of this part, which a static shape makes a constant."""
        if any(self._lineage.of(each) & Source.SHAPE for each in (*scale.factors, *scale.divisors)):
            return True
        factors, divisors = ([*map(_known_value, each)] for each in scale)
        rows = self._mask.shape[0]
        sizes = [each for each in (rows, values.shape.num_elements()) if each]
        if self._parts == 1 or not rows or rows in divisors:
            return rows in divisors
        ratio, whole = math.prod(divisors) / (math.prod(factors) or math.nan), rows * self._parts
        if whole not in divisors and set(sizes) & set(divisors):
            return True
        if is_ambiguous := any(math.isclose(ratio, each, rel_tol=1e-6) for each in sizes):
            self.obstacles.append(f"is divided by {ratio:g}, which may be one part's size or not")
        return is_ambiguous and whole not in divisors

    def _row_sums(self, values: tf.Tensor) -> tf.Tensor:
        """One sum for each example, also where the batch's axis was flattened with the next."""
        values = _as_float(values) if values.shape.rank else tf.reshape(_as_float(values), [-1])
        sums = tf.reduce_sum(values, list(range(1, values.shape.rank)))
        if sums.shape[0] and self._mask.shape[0]:
            return tf.reduce_sum(tf.reshape(sums, [self._mask.shape[0], -1]), axis=1)
        length, rows = tf.size(sums, tf.int64), tf.size(self._mask, tf.int64)
        return tf.math.unsorted_segment_sum(sums, tf.range(length) * rows // length, rows)


def over_tokens(values: tf.RaggedTensor) -> Weighted:
    """A ragged loss or metric, which is averaged over all of its values."""
    return Weighted(values.to_tensor(), tf.ones_like(values, tf.float32).to_tensor())


def _as_float(value: Any) -> tf.Tensor:
    return tf.cast(value, tf.float32)


def _known_value(scalar: Any) -> float:
    value = tf.get_static_value(scalar)
    return math.nan if value is None else float(np.ravel(value)[0])
