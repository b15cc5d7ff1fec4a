"""Keeps losses and metrics as sums and weights, which add up over replicas and batches.

Means would not do: a mean is NaN on an empty replica, and wrong over batches of unequal size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from official.utils.errors import InputError
from official.utils.training.contract import EstimatorSpec, Term, Weighted, term_key

LossWeights = dict[tuple[str, int], tf.Tensor]
"""The total weight of a loss term, by the name of its network and its index."""
Transforms = dict[str, Callable[[tf.Tensor], tf.Tensor]]
"""The `then` of each metric that has one."""


class Total(NamedTuple):
    sum: Any
    weight: Any

    @property
    def mean(self) -> tf.Tensor:
        return tf.math.divide_no_nan(self.sum, self.weight)


class Totals(NamedTuple):
    examples: Any
    losses: dict[str, tuple[Total, ...]]
    distinct_terms: tuple[Total, ...]
    metrics: dict[str, Total]

    def means(self, transforms: Transforms) -> dict[str, tf.Tensor]:
        """Returns the means: `loss`, `NAME_loss` per network if there are several, and metrics."""
        losses = {"loss": self.distinct_terms} if self.losses else {}
        if len(self.losses) > 1:
            losses |= {f"{name}_loss": terms for name, terms in self.losses.items()}
        means = {name: tf.add_n([term.mean for term in terms]) for name, terms in losses.items()}
        means |= {name: total.mean for name, total in self.metrics.items()}
        return means | {name: function(means[name]) for name, function in transforms.items()}


def totals_of(spec: EstimatorSpec, mask: tf.Tensor) -> Totals:
    """Sums the losses and metrics over the rows where `mask` is 1. The other rows are padding."""
    for name, term in spec.metrics.items():
        if not isinstance(term, Weighted) and tf.convert_to_tensor(term).shape.rank == 0:
            raise InputError(
                f"metric {name!r} is a scalar; return a value for each example, or else "
                f"EstimatorSpec(..., scalars={{{name!r}: VALUE}})"
            )
    scalars = {name: tf.convert_to_tensor(value) for name, value in spec.scalars.items()}
    for name, value in scalars.items():
        if name == "loss" or name in spec.metrics:
            raise InputError(f"scalars[{name!r}] has the name of a loss or a metric; rename it")
        if value.shape.rank and value.shape.num_elements() != 1:
            raise InputError(
                f"scalars[{name!r}] has the shape {value.shape}. Give one number, or return a "
                f"value for each example as metrics[{name!r}]"
            )
    metrics = {**spec.metrics, **{name: tf.reshape(each, []) for name, each in scalars.items()}}
    terms = {term_key(term): _total(term, mask) for term in spec.distinct_terms}
    return Totals(
        examples=tf.reduce_sum(mask),
        losses={
            name: tuple(terms[term_key(term)] for term in spec.terms(name)) for name in spec.losses
        },
        distinct_terms=tuple(terms[term_key(term)] for term in spec.distinct_terms),
        metrics={name: _total(term, mask) for name, term in metrics.items()},
    )


def transforms_of(spec: EstimatorSpec) -> Transforms:
    weighted = {name: term for name, term in spec.metrics.items() if isinstance(term, Weighted)}
    return {name: term.then for name, term in weighted.items() if term.then}


def loss_weights(spec: EstimatorSpec, mask: tf.Tensor) -> LossWeights:
    """Returns the total weight of each `Weighted` loss term. Others use the example count."""
    return {
        (name, index): _total(term, mask).weight
        for name in spec.losses
        for index, term in enumerate(spec.terms(name))
        if isinstance(term, Weighted)
    }


def share_of_loss(totals: Totals, name: str, examples: Any, weights: LossWeights) -> tf.Tensor:
    """Returns the part of network `name`'s loss on a global batch that `totals` contribute.

    `examples` and `weights` are the example count and `loss_weights` of the whole global batch.
    """
    shares = [
        tf.math.divide_no_nan(term.sum, weights.get((name, index), examples))
        for index, term in enumerate(totals.losses[name])
    ]
    return tf.add_n(shares)


def _total(term: Term, mask: tf.Tensor) -> Total:
    values = tf.cast(term.values if isinstance(term, Weighted) else term, tf.float32)
    inner_axes = list(range(1, values.shape.rank))
    if isinstance(term, Weighted):
        weights = tf.broadcast_to(tf.cast(term.weights, tf.float32), tf.shape(values))
        sums, weights = (tf.reduce_sum(each, inner_axes) for each in (values * weights, weights))
        return Total(tf.reduce_sum(sums * mask), tf.reduce_sum(weights * mask))
    # A scalar stands for the same value at every example, so its mean is itself.
    return Total(tf.reduce_sum(tf.reduce_mean(values, inner_axes) * mask), tf.reduce_sum(mask))
