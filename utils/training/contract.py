"""The types that a model_fn and the training driver exchange.

There is one rule: `optimizers[k]` minimises `losses[k]` over `networks[k]`. A network without an
optimizer is frozen.
"""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from official.utils.errors import InputError


class ModeKeys(enum.StrEnum):
    """Tells a model_fn or an input_fn whether it is training, evaluating or predicting."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"


@dataclass(frozen=True)
class Weighted:
    """A loss or metric that is averaged as sum(values * weights) / sum(weights) per global batch.

    Both have the batch as their first axis: a loss for each token, say, and the tokens' mask.
    """

    values: tf.Tensor
    weights: tf.Tensor
    then: Callable[[tf.Tensor], tf.Tensor] | None = None
    """For a metric, a function of the mean over the whole set: `tf.exp` gives a perplexity."""


@dataclass(frozen=True)
class Subset:
    """Restricts an optimizer to those variables of its network for which `select` is true.

    Each trainable variable must be in exactly one Subset. Those of a network that have the same
    `global_clipnorm` are clipped together.
    """

    optimizer: keras.Optimizer
    select: Callable[[keras.Variable], bool]


@dataclass(frozen=True)
class Every:
    """Makes an optimizer update only in the first of every `steps` steps.

    Its schedule counts its own updates. In a step in which none of a network's optimizers acts,
    that network keeps its batch norm statistics too.
    """

    steps: int
    optimizer: keras.Optimizer | Subset


Term: TypeAlias = tf.Tensor | Weighted
"""A loss or metric with a value per example. A loss may also be a scalar, such as a penalty."""
Networks: TypeAlias = Mapping[str, keras.Layer]
Entry: TypeAlias = keras.Optimizer | Subset | Every
Optimizers: TypeAlias = Mapping[str, Entry | Sequence[Entry]]


def each_optimizer(optimizers: Optimizers) -> Iterator[tuple[str, Subset, int]]:
    """Yields (network name, optimizer as a Subset, steps between updates) for each optimizer."""
    for name, entries in optimizers.items():
        for entry in entries if isinstance(entries, Sequence) else [entries]:
            steps, inner = (
                (entry.steps, entry.optimizer) if isinstance(entry, Every) else (1, entry)
            )
            if not (isinstance(steps, int) and steps > 0):
                raise InputError(f"Every needs a positive number of steps; {name!r} has {steps!r}")
            yield name, inner if isinstance(inner, Subset) else Subset(inner, lambda _: True), steps


@dataclass(frozen=True)
class EstimatorSpec:
    """What a model_fn returns for one batch."""

    mode: ModeKeys
    predictions: Mapping[str, tf.Tensor] = field(default_factory=dict)
    losses: Mapping[str, Term | Sequence[Term]] = field(default_factory=dict)
    """The loss of each network, by its name. A loss of several terms is the sum of their means."""
    metrics: Mapping[str, Term] = field(default_factory=dict)
    networks: Networks = field(default_factory=dict)
    """The networks by name. @model fills this in."""
    optimizers: Optimizers = field(default_factory=dict)
    """The optimizers by network. @model fills this in when it builds new networks for training."""
    records: Mapping[str, tf.Tensor] = field(default_factory=dict)
    """Small per-example values that an evaluation keeps, such as the label and the prediction."""
    scalars: Mapping[str, Any] = field(default_factory=dict)
    """Single numbers that are logged beside the metrics, such as a temperature."""
    after_update: Callable[[], Any] | None = None
    """Runs once after the optimizers' step, unless loss scaling skipped that.

    It may assign any weight, as of a moving-average teacher. It may read the weights and the
    global step, but no tensor of the model_fn.
    """
    logits: tf.Tensor | None = None
    """A classifier's, for a function that adds to its loss. They are not predicted or exported."""

    def terms(self, name: str) -> Sequence[Term]:
        loss = self.losses[name]
        return loss if isinstance(loss, Sequence) else [loss]

    @property
    def distinct_terms(self) -> list[Term]:
        """The terms of all losses. One that several networks minimise counts once."""
        found: list[Term] = []
        for name in self.losses:
            earlier = set(map(term_key, found))
            found += [term for term in self.terms(name) if term_key(term) not in earlier]
        return found

    @property
    def loss(self) -> tf.Tensor | None:
        """The sum of all losses on this batch, as a scalar."""
        means = list(map(_mean, self.distinct_terms))
        return tf.add_n(means) if means else None

    @property
    def eval_metric_ops(self) -> dict[str, tf.Tensor]:
        """Each metric's mean on this batch."""
        return {name: _mean(term) for name, term in self.metrics.items()}


def term_key(term: Term) -> object:
    """Returns a key that is equal for terms of the very same tensors."""
    return (id(term.values), id(term.weights)) if isinstance(term, Weighted) else id(term)


def _mean(term: Term) -> tf.Tensor:
    if not isinstance(term, Weighted):
        return tf.reduce_mean(tf.cast(term, tf.float32))
    values = tf.cast(term.values, tf.float32)
    weights = tf.broadcast_to(tf.cast(term.weights, tf.float32), tf.shape(values))
    mean = tf.math.divide_no_nan(tf.reduce_sum(values * weights), tf.reduce_sum(weights))
    return term.then(mean) if term.then else mean
