"""One compiled training step: gradients, their sum over replicas, and the updates."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from typing import Any

import keras
import tensorflow as tf

from official.utils.errors import InputError
from official.utils.training.cluster import Cluster
from official.utils.training.contract import EstimatorSpec, ModeKeys
from official.utils.training.feed import Batch
from official.utils.training.model_fn import ModelFn
from official.utils.training.probe import Probed, Seen, StepView, Wish, seen_in
from official.utils.training.run_config import RunConfig
from official.utils.training.state import TrainState, Update
from official.utils.training.totals import Totals, loss_weights, share_of_loss, totals_of

_log = logging.getLogger(__name__)

Gradients = list[list[tf.Tensor]]
"""For each update, for each of its variables."""
StepValues = dict[str, tf.Tensor]


class TrainStep:
    def __init__(
        self,
        model_fn: ModelFn,
        params: Any,
        config: RunConfig,
        cluster: Cluster,
        state: TrainState,
    ) -> None:
        self._model_fn = model_fn
        self._params = params
        self._config = config
        self._cluster = cluster
        self._strategy = cluster.strategy
        self._state = state
        self._one = tf.function(lambda batch: self.step(self._placed(batch)), autograph=False)
        self._prober = cache(lambda wish: tf.function(partial(self._probe, wish), autograph=False))
        self._many = tf.function(self._loop, autograph=False)
        self._spec: Any = None
        self._traced: Any = None
        self.waited = 0.0
        """The seconds that the last call spent waiting for its input."""

    def run(self, iterator: Any, count: int) -> tuple[int, StepValues]:
        """Takes `count` steps, or fewer if the input ends. Returns how many, and the last values.

        A single step does not wait for the device.
        """
        if self._config.iterations_per_loop == 1:
            batch = self.next_batch(iterator)
            return (0, {}) if batch is None else (1, self.run_on(batch))
        self._trace_for(iterator)
        done, values, waited = self._many(iterator, tf.constant(count))
        self.waited = float(waited)
        return int(done), values

    def next_batch(self, iterator: Any) -> Batch | None:
        self._trace_for(iterator)
        start = time.monotonic()
        batch = next(iterator, None)
        self.waited = time.monotonic() - start
        return batch

    def run_on(self, batch: Batch) -> StepValues:
        return self._traced(batch)

    def view(self, batch: Batch, step: int) -> StepView:
        """Of the step that is about to run on `batch`."""

        def probe(wish: Wish) -> Probed:
            return self._prober(wish).get_concrete_function(self._spec)(batch)

        def batches() -> tuple[Batch, ...]:
            return self._strategy.experimental_local_results(self._placed(batch))

        return StepView(ModeKeys.TRAIN, step, self._state, self._cluster, batches, probe)

    def _trace_for(self, iterator: Any) -> None:
        if iterator.element_spec is not self._spec:
            self._spec = iterator.element_spec
            self._traced = self._one.get_concrete_function(self._spec)

    def _placed(self, batch: Batch) -> Any:
        return self._cluster.unstack(batch) if self._cluster.on_cpu else batch

    def _loop(self, iterator: Any, count: tf.Tensor) -> tuple[tf.Tensor, StepValues, tf.Tensor]:
        def body(done: tf.Tensor, _: tf.Tensor, values: StepValues, waited: tf.Tensor) -> Any:
            with tf.control_dependencies([done]):
                start = tf.timestamp()
            with tf.control_dependencies([start]):
                batch = iterator.get_next_as_optional()
            with tf.control_dependencies([more := batch.has_value()]):
                waited += tf.timestamp() - start
            with tf.control_dependencies([waited]):
                return tf.cond(
                    more,
                    lambda: (done + 1, True, self._traced(batch.get_value()), waited),
                    lambda: (done, False, values, waited),
                )

        zeros = {name: tf.zeros([]) for name in self._traced.structured_outputs}
        done, _, values, waited = tf.while_loop(
            lambda done, more, *_: more & (done < count),
            body,
            (0, True, zeros, tf.zeros([], tf.float64)),
            parallel_iterations=1,
        )
        return done, values, waited

    def step(self, batch: Batch) -> StepValues:
        periods = sorted({update.every for update in self._state.updates} - {1})
        return self._branch(batch, periods, due={1})

    def _branch(self, batch: Batch, periods: list[int], due: set[int]) -> StepValues:
        """Each set of optimizers that can be due has its own step, so none computes in vain."""
        if not periods:
            return self._step_of([each for each in self._state.updates if each.every in due], batch)
        period, *others = periods
        acts, rests = (
            tf.function(partial(self._branch, batch, others, each), autograph=False)
            for each in (due | {period}, due)
        )
        return tf.cond(tf.equal(self._state.global_step % period, 0), acts, rests)

    def _step_of(self, updates: list[Update], batch: Batch) -> StepValues:
        strategy, state = self._strategy, self._state
        moving = {id(each) for each in state.statistics_of(updates)}
        with self._unchanged([each for each in state.statistics if id(each) not in moving]):
            gradients, totals = self._passes(updates, batch)
        values = strategy.run(partial(self._apply, updates), (gradients, totals))
        return strategy.experimental_local_results(values)[0]

    def _passes(self, updates: list[Update], batch: Batch) -> tuple[Gradients, Totals]:
        """Forward and backward, on each replica."""
        self._strategy.run(self._reseed)
        examples, weights = self._denominators(batch)
        # XLA gets only this: it can neither reduce across devices nor update their variables.
        gradients_fn: Callable[..., Any] = partial(self._gradients, updates)
        if self._config.xla:
            gradients_fn = tf.function(gradients_fn, jit_compile=True, autograph=False)
        return self._sum_over_parts(gradients_fn, batch, examples, weights)

    def _probe(self, wish: Wish, batch: Batch) -> Probed:
        strategy, state = self._strategy, self._state
        batch, variables = self._placed(batch), [*state.weights.values(), *state.seeds]
        names = {id(variable): name for name, variable in state.weights.items()}

        def forward(own: Batch) -> Seen:
            self._reseed()
            return seen_in(lambda: self._forward(own), state.networks, wish.layers)[1]

        def unscaled(gradients: Gradients) -> dict[str, tf.Tensor]:
            return {
                names[id(variable)]: gradient / update.optimizer.scale_loss(tf.ones([]))
                for update, own in zip(state.updates, _sum_over_replicas(gradients), strict=True)
                for variable, gradient in zip(update.variables, own, strict=True)
            }

        gradients = {}
        if wish.gradients:
            with self._unchanged(variables):
                summed = strategy.run(unscaled, (self._passes(state.updates, batch)[0],))
            gradients = strategy.experimental_local_results(summed)[0]
        with self._unchanged(variables):
            seen = strategy.run(lambda own: forward(own), (batch,))
        return Probed(list(strategy.experimental_local_results(seen)), gradients)

    @contextmanager
    def _unchanged(self, variables: list[keras.Variable]) -> Iterator[None]:
        """Takes back what the ops inside do to these."""
        before = self._strategy.run(lambda: [tf.identity(each.value) for each in variables])
        yield
        self._strategy.run(lambda values: _assign(variables, values), (before,))

    def _forward(self, batch: Batch) -> EstimatorSpec:
        return self._model_fn(*batch.arguments, ModeKeys.TRAIN, self._params, self._state.networks)

    def _reseed(self) -> None:
        """Keras would give all replicas the same dropout mask, and lose its place on resuming."""
        if not self._state.seeds:
            return
        replica = tf.distribute.get_replica_context()
        stream = self._state.global_step * replica.num_replicas_in_sync
        stream += tf.cast(replica.replica_id_in_sync_group, tf.int64)
        key = tf.stack([tf.constant(-1 - self._config.seed, tf.int64), stream])
        shape = (len(self._state.seeds), 2)
        states = tf.random.stateless_uniform(shape, key, 0, 2**30, tf.int32)
        for variable, state in zip(self._state.seeds, tf.unstack(states), strict=True):
            variable.assign(state)

    def _denominators(self, batch: Batch) -> tuple[Any, Any]:
        """The global batch's example count, and the total weight of each `Weighted` loss term.

        Each part of the batch needs them before its backward pass. The weights take a pass of
        their own through the model_fn, from which TensorFlow prunes all that they do not need.
        """
        strategy = self._strategy
        if strategy.num_replicas_in_sync * self._config.gradient_accumulation_steps == 1:
            return tf.reduce_sum(batch.mask), None

        def weights_of(part: Batch) -> dict[str, tf.Tensor]:
            return loss_weights(self._forward(part), part.mask)

        weigh = tf.function(lambda: self._sum_over_parts(weights_of, batch), autograph=False)
        weights = {}
        if weigh.get_concrete_function().structured_outputs:
            with self._unchanged(self._state.statistics + self._state.seeds):
                weights = weigh()
        return strategy.run(
            lambda mask, weights: _sum_over_replicas((tf.reduce_sum(mask), weights)),
            (batch.mask, weights),
        )

    def _sum_over_parts(self, function: Callable[..., Any], batch: Batch, *shared: Any) -> Any:
        """Gradient accumulation: each replica adds up `function` over the parts of its batch."""
        strategy, parts = self._strategy, self._config.gradient_accumulation_steps
        if parts == 1:
            return strategy.run(lambda *args: function(*args), (batch, *shared))

        def on_part(index: tf.Tensor, batch: Batch, *shared: Any) -> Any:
            def part(tensor: tf.Tensor) -> tf.Tensor:
                length = (tensor.shape[0] or tf.shape(tensor)[0]) // parts
                return tf.gather(tensor, index * length + tf.range(length))

            return function(tf.nest.map_structure(part, batch), *shared)

        # The loop is outside the replicas, since synchronized batch norm cannot run in one inside.
        run = tf.function(lambda i: strategy.run(on_part, (i, batch, *shared)), autograph=False)

        def body(index: tf.Tensor, total: Any) -> Any:
            added = strategy.run(
                lambda *both: tf.nest.map_structure(tf.add, *both), (total, run(index))
            )
            return index + 1, added

        start = (tf.constant(1), run(tf.constant(0)))
        return tf.while_loop(lambda i, _: i < parts, body, start, parallel_iterations=1)[1]

    def _gradients(
        self,
        updates: list[Update],
        batch: Batch,
        examples: tf.Tensor,
        weights: dict[str, tf.Tensor] | None,
    ) -> tuple[Gradients, Totals]:
        """This batch's share of the global batch's gradients. No `weights`: it is that batch."""
        sharing = {each.name: [u for u in updates if u.name == each.name] for each in updates}
        with tf.GradientTape(persistent=len(sharing) > 1, watch_accessed_variables=False) as tape:
            tape.watch([variable.value for update in updates for variable in update.variables])
            spec = self._forward(batch)
            totals = totals_of(spec, batch.mask)
            weights = loss_weights(spec, batch.mask) if weights is None else weights
            if missing := [name for name in sharing if name not in spec.losses]:
                raise InputError(f"the model_fn returns no losses[{missing[0]!r}] to minimise")
            losses = {name: share_of_loss(totals, name, examples, weights) for name in sharing}
        passes = (_backward(tape, losses[name], own) for name, own in sharing.items())
        return [gradients for each in passes for gradients in each], totals

    def _apply(self, updates: list[Update], gradients: Gradients, totals: Totals) -> StepValues:
        state = self._state
        totals = _sum_over_replicas(totals)
        values = totals.means()
        for update in reversed(state.updates):  # a network's first optimizer speaks for it
            several = any(other.name != update.name for other in state.updates)
            name = f"{update.name}_learning_rate" if several else "learning_rate"
            values[name] = tf.cast(tf.identity(update.optimizer.learning_rate), tf.float32)
        # No variable may change while another optimizer's gradients are still being computed.
        with tf.control_dependencies(tf.nest.flatten(gradients)):
            for update, own in zip(updates, gradients, strict=True):
                update.optimizer.apply(_ready_for(update.optimizer, own), update.variables)
        self._average_statistics()
        step = state.global_step + 1
        self._update_averages(step)
        first_fault = tf.equal(state.diverged_at, 0) & ~tf.math.is_finite(values["loss"])
        state.diverged_at.assign(tf.where(first_fault, step, state.diverged_at))
        state.examples.assign_add(tf.cast(totals.examples, tf.int64))
        state.global_step.assign(step)
        return values

    def _average_statistics(self) -> None:
        """Otherwise they drift apart, and a checkpoint holds only those of the first replica."""
        replicas, statistics = self._strategy.num_replicas_in_sync, self._state.statistics
        if replicas > 1 and statistics:
            sums = _sum_over_replicas([tf.identity(each.value) for each in statistics])
            _assign(statistics, [total / replicas for total in sums])

    def _update_averages(self, step: tf.Tensor) -> None:
        """The decay warms up, so that the initial weights soon leave the average."""
        if self._state.averages:
            count = tf.cast(step, tf.float32)
            rate = 1 - tf.minimum(self._config.ema_decay, (1 + count) / (10 + count))
            for name, average in self._state.averages.items():
                average.assign_add(rate * (self._state.weights[name].value - average))


def _backward(tape: tf.GradientTape, loss: tf.Tensor, updates: list[Update]) -> Gradients:
    """One pass for all the optimizers of a network. Each gets gradients under its own loss scale.

    The pass takes the smallest scale, so that whichever optimizer overflows can bring it down.
    """
    one = tf.ones([], loss.dtype)
    scales = [update.optimizer.scale_loss(one) for update in updates]
    are_same = all(scale is scales[0] for scale in scales)
    least = scales[0] if are_same else reduce(tf.minimum, scales)
    found = tape.gradient(loss, [[v.value for v in each.variables] for each in updates], least)
    gradients = list(map(_dense, found, updates))
    if are_same:
        return gradients
    return [
        [g * (scale / least) for g in own] for own, scale in zip(gradients, scales, strict=True)
    ]


def _ready_for(optimizer: keras.Optimizer, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    """Works around the order in which a Keras optimizer clips, tests for overflow and sums.

    It sums over the replicas last, so it would clip each share alone and miss an overflow on any
    replica but the first. So sum first, and give the whole to the first replica and zeros to the
    rest. Multiplying by zero keeps an overflow visible on each worker.
    """
    replica = tf.distribute.get_replica_context()
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if replica.num_replicas_in_sync == 1 or not (clips or scales):
        return gradients
    is_first = tf.cast(tf.equal(replica.replica_id_in_sync_group, 0), tf.float32)
    return [gradient * is_first for gradient in _sum_over_replicas(gradients)]


def _dense(gradients: list[Any], update: Update) -> list[tf.Tensor]:
    pairs = list(zip(gradients, update.variables, strict=True))
    if unreached := [variable.path for gradient, variable in pairs if gradient is None]:
        _log.warning("losses[%r] does not depend on %s", update.name, ", ".join(unreached))
    return [
        tf.zeros(variable.shape) if gradient is None else tf.convert_to_tensor(gradient)
        for gradient, variable in pairs
    ]


def _sum_over_replicas(values: Any) -> Any:
    replica = tf.distribute.get_replica_context()
    return values if replica.num_replicas_in_sync == 1 else replica.all_reduce("SUM", values)


def _assign(variables: list[keras.Variable], values: list[tf.Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
