"""The end of a training step: sums the gradients over the replicas, and applies them."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from official import _internals as internals
from official.utils.training.devices.cluster import compiled, sum_over_replicas
from official.utils.training.inspection import effects, mistakes
from official.utils.training.state.building import Update
from official.utils.training.state.train_state import TrainState
from official.utils.training.step import sparse_gradients
from official.utils.training.step.sparse_gradients import Gradients
from official.utils.training.step.step_runner import StepValues
from official.utils.training.step.totals import Totals, Transforms


class Updater:
    """Changes the weights, their averages and the counters of a run."""

    def __init__(self, state: TrainState, ema_decay: float | None) -> None:
        self._state, self._ema_decay = state, ema_decay
        self.needs_unique_rows: set[int] = set()
        """The ids of the variables whose sparse gradient has no repeated index on one replica."""

    def apply(
        self, updates: list[Update], transforms: Transforms, gradients: Gradients, totals: Totals
    ) -> tuple[StepValues, tf.Tensor]:
        """Runs on each replica. Returns the step's values, and whether loss scaling skipped it."""
        state = self._state
        replicas = tf.distribute.get_replica_context().num_replicas_in_sync
        statistics = state.per_replica_statistics if replicas > 1 else []
        gradients, totals, sums = sum_over_replicas(
            (gradients, totals, [each.value for each in statistics])
        )
        # Batch norm's moving statistics would drift apart, and only the first replica's are saved.
        for variable, total in zip(statistics, sums, strict=True):
            variable.assign(total / replicas)
        values, scales = totals.means(transforms) | self._rates(), _loss_scales(updates)
        # No variable may change while another optimizer's gradients are still being computed.
        with tf.control_dependencies(tf.nest.flatten(gradients, expand_composites=True)):
            squares = list(map(_squared_norm, gradients, scales))
            for update, own in zip(updates, gradients, strict=True):
                if tf.nest.flatten(own):
                    own = _clipped_with_others(own, update, updates, squares)
                    given = map(self._for_optimizer, own, update.variables)
                    update.optimizer.apply(list(given), update.variables)
        lowered = [new < old for new, old in zip(_loss_scales(updates), scales, strict=True)]
        is_skipped = tf.reduce_any(lowered)
        values |= self._norms(updates, squares, is_skipped)
        step = state.global_step + 1
        self._update_averages(step)
        first_fault = tf.equal(state.diverged_at, 0) & ~tf.math.is_finite(values["loss"])
        state.diverged_at.assign(tf.where(first_fault, step, state.diverged_at))
        state.examples.assign_add(tf.cast(totals.examples, tf.int64))
        state.global_step.assign(step)
        return values, is_skipped

    def follow(self, after_update: Callable[[], Any], is_skipped: tf.Tensor) -> None:
        """Runs the model_fn's `after_update` once for all replicas, outside of them."""

        def run() -> None:
            with mistakes.offering_global_step(self._state.global_step - 1):
                after_update()

        function = compiled(run)
        if not tf.executing_eagerly():
            effects.check_after_update(function)
        tf.cond(is_skipped, lambda: None, function)

    def _name(self, network: str, value: str) -> str:
        return f"{network}_{value}" if len(self._state.gradient_norms) > 1 else value

    def _rates(self) -> StepValues:
        """Returns `learning_rate`, and `learning_rate_2` and so on for further optimizers."""
        rates = {}
        for network in self._state.gradient_norms:
            outer = (each.optimizer for each in self._state.updates if each.name == network)
            optimizers = (inner for each in outer for inner in internals.inner_optimizers(each))
            for number, optimizer in enumerate(optimizers, 1):
                name = self._name(network, f"learning_rate_{number}".removesuffix("_1"))
                rates[name] = tf.cast(tf.identity(optimizer.learning_rate), tf.float32)
        return rates

    def _norms(
        self, updates: list[Update], squares: list[tf.Tensor], is_skipped: tf.Tensor
    ) -> StepValues:
        """Returns the norm of the last gradient that each network was updated with, unclipped."""
        norms = {}
        for network, last in self._state.gradient_norms.items():
            if own := [s for u, s in zip(updates, squares, strict=True) if u.name == network]:
                last.assign(tf.where(is_skipped, last, tf.sqrt(tf.add_n(own))))
            norms[self._name(network, "gradient_norm")] = tf.identity(last)
        return norms

    def _for_optimizer(self, gradient: sparse_gradients.Gradient, variable: keras.Variable) -> Any:
        if isinstance(gradient, tuple):
            return None
        if isinstance(gradient, tf.IndexedSlices) and id(variable) in self.needs_unique_rows:
            return sparse_gradients.sum_duplicate_rows(gradient)
        return gradient

    def _update_averages(self, step: tf.Tensor) -> None:
        """Updates the moving averages. The decay warms up, so the initial weights fade quickly."""
        if self._state.averages:
            count = tf.cast(step, tf.float32)
            rate = 1 - tf.minimum(self._ema_decay, (1 + count) / (10 + count))
            for name, average in self._state.averages.items():
                gap = self._state.weights[name].value - average
                average.assign_add(tf.cast(rate, gap.dtype) * gap)


def _loss_scales(updates: list[Update]) -> list[tf.Tensor]:
    return [update.optimizer.scale_loss(tf.ones([])) for update in updates]


def _squared_norm(gradients: list[sparse_gradients.Gradient], loss_scale: tf.Tensor) -> tf.Tensor:
    values = map(sparse_gradients.distinct_values, tf.nest.flatten(gradients))
    halves = [tf.cast(tf.nn.l2_loss(each), tf.float32) for each in values]
    return 2 * tf.reduce_sum(halves) / loss_scale**2


def _clipped_with_others(
    gradients: Any, update: Update, updates: list[Update], squares: list[tf.Tensor]
) -> Any:
    """Applies one `global_clipnorm` across a network's optimizers, each of which sees a part."""
    limit = update.global_clipnorm
    shared = [
        square
        for other, square in zip(updates, squares, strict=True)
        if (other.name, other.global_clipnorm) == (update.name, limit)
    ]
    if not limit or len(shared) == 1:
        return gradients
    factor = limit / tf.maximum(tf.sqrt(tf.add_n(shared)), limit)
    return tf.nest.map_structure(lambda each: sparse_gradients.scale(each, factor), gradients)
