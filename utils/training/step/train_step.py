"""Defines a training step, which computes gradients, sums them over replicas and applies them."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official import _internals as internals
from official.utils.errors import InputError, first_line
from official.utils.training.contract import ModeKeys
from official.utils.training.devices import rows
from official.utils.training.devices.cluster import Cluster, compiled, sum_over_replicas
from official.utils.training.devices.feed import Batch
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.inspection.dataflow import Dataflow, Source
from official.utils.training.inspection.probe import (
    ProbeRequest,
    ProbeResult,
    ReplicaOutputs,
    capture_outputs,
)
from official.utils.training.model_fn import ModelFn
from official.utils.training.state.building import (
    Update,
    require_one_optimizer_each,
    require_tied_weights_to_train_once,
)
from official.utils.training.state.train_state import TrainState
from official.utils.training.step import sparse_gradients
from official.utils.training.step.forward import ForwardPass
from official.utils.training.step.sparse_gradients import Gradients
from official.utils.training.step.step_runner import StepRunner, StepValues
from official.utils.training.step.summaries import Summaries
from official.utils.training.step.totals import (
    LossWeights,
    Totals,
    loss_weights,
    share_of_loss,
    totals_of,
    transforms_of,
)
from official.utils.training.step.updating import Updater

_log = logging.getLogger(__name__)


class TrainStep(StepRunner):
    """Defines what one step computes. `StepRunner` compiles it and runs it on an input."""

    def __init__(
        self, model_fn: ModelFn, params: Any, config: RunConfig, cluster: Cluster, state: TrainState
    ) -> None:
        super().__init__(cluster, state, config)
        self._pass = ForwardPass(model_fn, params, state)
        self._forward = partial(self._pass, ModeKeys.TRAIN)
        self._reseed = partial(self._pass.reseed, config.seed, state.global_step)
        self._updater = Updater(state, config.ema_decay)
        writes = cluster.is_chief and config.save_summary_steps
        self._summaries = Summaries(config.model_dir if writes else None, self._pass.warn)
        self._strategy = cluster.strategy
        self._keeps_sparse = not cluster.devices[0].startswith("TPU")
        self._is_applying_sparse = False

    def _trace(self, function: Callable[[Batch], Any], input_kind: tuple[Any, ...]) -> Any:
        require_one_optimizer_each(self._state.networks, self._state.updates)
        try:
            return super()._trace(function, input_kind)
        except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
            if not self._is_applying_sparse:
                raise
            _log.warning(
                "gradients are made dense, since the optimizer needs that: %s", first_line(error)
            )
            self._keeps_sparse = self._is_applying_sparse = False
            return super()._trace(function, input_kind)

    def step(self, batch: Batch) -> StepValues:
        if tf.executing_eagerly() and self._state.parts > 1:
            self._pass.warn(
                "the steps run eagerly, so a loss that is a scalar is taken as a mean over its "
                "part of the batch. Return a loss for each example, to be sure of the traced result"
            )
        periods = sorted({update.every for update in self._state.updates} - {1})
        return self._branch(batch, periods, due={1})

    def _branch(self, batch: Batch, periods: list[int], due: set[int]) -> StepValues:
        """Traces a branch for each set of optimizers that can be due, to skip unused gradients."""
        if not periods:
            updates = [each for each in self._state.updates if each.every in due]
            return self._step_with(updates, batch)
        period, *others = periods
        branch = partial(self._branch, batch, others)
        when_due, otherwise = (compiled(partial(branch, each)) for each in (due | {period}, due))
        return tf.cond(tf.equal(self._state.global_step % period, 0), when_due, otherwise)

    def _step_with(self, updates: list[Update], batch: Batch) -> StepValues:
        strategy, state = self._strategy, self._state
        moving = {id(each) for each in state.statistics_of(updates)}
        with self._restoring([each for each in state.statistics if id(each) not in moving]):
            gradients, totals = self._run_passes(updates, batch)
        local = strategy.experimental_local_results(gradients)
        self._is_applying_sparse = tf.IndexedSlices in map(type, tf.nest.flatten(local))
        spec = self._pass.last_spec
        apply = partial(self._updater.apply, updates, transforms_of(spec))
        with internals.gradients_already_summed([update.optimizer for update in updates]):
            results = strategy.run(apply, (gradients, totals))
        self._is_applying_sparse = False
        values, is_skipped = strategy.experimental_local_results(results)[0]
        if spec.after_update and updates:
            with strategy.scope():
                self._updater.follow(spec.after_update, is_skipped)
        return values

    def _run_passes(
        self, updates: list[Update], batch: Batch, *, is_probe: bool = False
    ) -> tuple[Gradients, Totals]:
        """Returns each replica's gradients and totals. Sparse gradients are already gathered."""
        self._strategy.run(lambda: self._reseed())
        examples, weights = self._denominators(batch)
        # Only this part is compiled: XLA cannot reduce across devices or update their variables.
        gradients_fn: Callable[..., Any] = partial(self._gradients, updates, is_probe)
        if self._config.xla:
            gradients_fn = compiled(gradients_fn, jit_compile=True)
        gradients, totals = self._sum_over_parts(gradients_fn, batch, examples, weights)
        return sparse_gradients.gather_from_replicas(self._cluster, gradients), totals

    def probe(self, request: ProbeRequest, batch: Batch) -> ProbeResult:
        strategy, state = self._strategy, self._state
        variables = [*state.weights.values(), *state.seeds]
        names = {id(variable): name for name, variable in state.weights.items()}

        def forward(own: Batch) -> ReplicaOutputs:
            self._reseed()
            return capture_outputs(lambda: self._forward(own), state.networks, request.layers)

        def unscaled(gradients: Gradients) -> dict[str, tf.Tensor]:
            return {
                names[id(variable)]: _dense(gradient, variable)
                / update.optimizer.scale_loss(tf.ones([], variable.dtype))
                for update, own in zip(state.updates, sum_over_replicas(gradients), strict=True)
                for variable, gradient in zip(update.variables, own, strict=True)
            }

        gradients = {}
        if request.gradients:
            with self._restoring(variables):
                scaled, _ = self._run_passes(state.updates, batch, is_probe=True)
                summed = strategy.run(unscaled, (scaled,))
            gradients = strategy.experimental_local_results(summed)[0]
        with self._restoring(variables):
            outputs = strategy.run(lambda own: forward(own), (batch,))
        return ProbeResult(list(strategy.experimental_local_results(outputs)), gradients)

    def _batch_statistics(self, layers: list[keras.Layer], batch: Batch) -> Any:
        """Returns the batch's size, and the mean and variance that each layer finds in it.

        It changes no variable.
        """
        strategy, state = self._strategy, self._state

        def of_part(index: tf.Tensor, part: Batch) -> Any:
            self._forward(part)
            found = [v.value for each in layers for v in (each.moving_mean, each.moving_variance)]
            return tf.reduce_sum(part.mask), [each / state.parts for each in found]

        with _without_momentum(layers), self._restoring(state.set_in_forward_pass + state.seeds):
            strategy.run(lambda: self._reseed())
            sums = strategy.run(sum_over_replicas, (self._sum_over_parts(of_part, batch),))
        return strategy.experimental_local_results(sums)[0]

    def recompute_batch_norm(self, open_input: Callable[[], Iterator[Batch]], limit: int) -> None:
        """Gives the weights that evaluation uses the statistics of `limit` training examples.

        It reads no more batches than training has. The result does not depend on the moving
        statistics, and training does not read them, so a run stays exact whenever this is called.
        """
        state = self._state
        if not (layers := state.trained_batch_norms):
            return
        self._traced_statistics = self._traced_statistics or self._trace(
            partial(self._batch_statistics, layers), self._input_kind
        )
        examples, found = 0, []
        with state.averaged():
            for batch in itertools.islice(open_input(), state.step):
                size, statistics = self._traced_statistics(batch)
                found.append([each.numpy() for each in statistics])
                if (examples := examples + int(size)) >= limit:
                    break
        variables = (v for each in layers for v in (each.moving_mean, each.moving_variance))
        for variable, values in zip(variables, zip(*found, strict=True), strict=False):
            state.evaluated(variable).assign(np.mean(values, 0, np.float64).astype(variable.dtype))

    @contextmanager
    def _restoring(self, variables: list[keras.Variable]) -> Iterator[None]:
        """Restores `variables` to their earlier values when the block ends."""
        shared = [each for each in variables if each.aggregation != "none"]
        own = [each for each in variables if each.aggregation == "none"]
        before = self._strategy.run(lambda: [tf.identity(each.value) for each in own])
        shared_before = [tf.identity(each.value) for each in shared]
        yield
        self._strategy.run(lambda values: _assign(own, values), (before,))
        with self._strategy.scope():  # in a replica, assigning would add up the replicas' values
            _assign(shared, shared_before)

    def _denominators(self, batch: Batch) -> tuple[Any, Any]:
        """Returns the global batch's size, and the total weight of each `Weighted` loss term.

        Each part of the batch needs them before its backward pass. The weights take an extra pass
        through the model_fn, from which TensorFlow prunes every op that they do not depend on.
        """
        strategy = self._strategy
        if self._state.parts == 1:
            return tf.reduce_sum(batch.mask), None

        def weights_of(index: tf.Tensor, part: Batch) -> LossWeights:
            return loss_weights(self._forward(part), part.mask)

        weigh = compiled(lambda: self._sum_over_parts(weights_of, batch))
        weights = {}
        if tf.executing_eagerly() or weigh.get_concrete_function().structured_outputs:
            with self._restoring(self._state.set_in_forward_pass + self._state.seeds):
                weights = weigh()
        masks = list(map(tf.get_static_value, strategy.experimental_local_results(batch.mask)))
        if not weights and all(mask is not None for mask in masks):
            return tf.constant(masks[0].sum() * strategy.num_replicas_in_sync), weights
        return strategy.run(
            lambda mask, weights: sum_over_replicas((tf.reduce_sum(mask), weights)),
            (batch.mask, weights),
        )

    def _sum_over_parts(self, function: Callable[..., Any], batch: Batch, *shared: Any) -> Any:
        """Accumulates gradients: each replica adds up `function(index, part)` over its batch.

        With batch norm, each of n parts takes every n-th example. A part then holds the same
        examples of the global batch, however that batch is divided among replicas and workers.
        """
        strategy, parts = self._strategy, self._config.gradient_accumulation_steps
        if parts == 1:
            return strategy.run(lambda *args: function(0, *args), (batch, *shared))

        def on_part(index: tf.Tensor, batch: Batch, *shared: Any) -> Any:
            length = rows.count(batch.mask) // parts
            counted = tf.range(length, dtype=tf.int64)
            start = index * tf.cast(length, tf.int64)
            places = index + parts * counted if self._state.batch_norms else start + counted
            part = rows.each_tensor(lambda each: rows.take(each, places), batch)
            result = function(index, part, *shared)
            return tf.nest.map_structure(sparse_gradients.hide_row_count, result)

        # The loop is outside the replicas, since synchronized batch norm cannot run in one inside.
        run = compiled(lambda i: strategy.run(on_part, (i, batch, *shared)))

        def body(index: tf.Tensor, total: Any) -> Any:
            added = strategy.run(
                lambda *both: tf.nest.map_structure(sparse_gradients.add, *both),
                (total, run(index)),
            )
            return index + 1, added

        start = (tf.constant(1, tf.int64), run(tf.constant(0, tf.int64)))
        return tf.while_loop(lambda i, _: i < parts, body, start, parallel_iterations=1)[1]

    def _gradients(
        self,
        updates: list[Update],
        is_probe: bool,
        index: tf.Tensor,
        batch: Batch,
        examples: tf.Tensor,
        weights: LossWeights | None,
    ) -> tuple[Gradients, Totals]:
        """Returns this part's share of the gradients. `weights` is None for an unsplit batch."""
        grouped = {each.name: [u for u in updates if u.name == each.name] for each in updates}
        step = self._state.global_step + 1

        def is_due() -> tf.Tensor:
            on_time = tf.equal(step, 1) | tf.equal(step % self._config.save_summary_steps, 0)
            return on_time & tf.equal(index, 0) & (not is_probe)

        with tf.GradientTape(persistent=len(grouped) > 1, watch_accessed_variables=False) as tape:
            tape.watch([variable.value for update in updates for variable in update.variables])
            with self._summaries.recording(step, is_due):
                spec = self._forward(batch, examples)
            totals = totals_of(spec, batch.mask)
            weights = loss_weights(spec, batch.mask) if weights is None else weights
            if missing := [name for name in grouped if name not in spec.losses]:
                raise InputError(f"the model_fn returns no losses[{missing[0]!r}] to minimise")
            require_tied_weights_to_train_once(spec, updates)
            losses = {name: share_of_loss(totals, name, examples, weights) for name in grouped}
        passes = (_backward(tape, losses[name], own) for name, own in grouped.items())
        found, dataflow = [gradients for each in passes for gradients in each], Dataflow(batch)
        convert = partial(self._sparse_or_dense, dataflow)
        return [
            list(map(partial(convert, update), own, update.variables))
            for own, update in zip(found, updates, strict=True)
        ], totals

    def _sparse_or_dense(
        self, dataflow: Dataflow, update: Update, gradient: Any, variable: keras.Variable
    ) -> sparse_gradients.Gradient:
        """Keeps a gradient sparse only if concatenating the parts gives an unsplit batch's rows."""
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        sources = dataflow.sources(gradient.indices)
        is_same_in_all_parts = self._state.parts > 1 and not sources & (Source.BATCH | Source.TILED)
        optimizers = internals.inner_optimizers(update.optimizer)
        is_ours = isinstance(optimizers[0], internals.Optimizer)  # Our fused ops need dense input.
        if is_ours or is_same_in_all_parts or not self._keeps_sparse:
            return tf.convert_to_tensor(gradient)
        if sources & Source.UNIQUE and self._state.parts > 1:
            self._updater.needs_unique_rows.add(id(variable))
        return gradient


@contextmanager
def _without_momentum(layers: list[keras.Layer]) -> Iterator[None]:
    """A pass that is traced inside leaves each batch's own statistics in these batch norms."""
    momenta = [layer.momentum for layer in layers]
    try:
        for layer in layers:
            layer.momentum = 0.0
        yield
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum


def _backward(tape: tf.GradientTape, loss: tf.Tensor, updates: list[Update]) -> Gradients:
    """Runs one backward pass for a network, and gives each optimizer its own loss scale.

    The pass uses the smallest scale, so that any optimizer that sees an overflow can lower it.
    """
    one = tf.ones([], loss.dtype)
    scales = [update.optimizer.scale_loss(one) for update in updates]
    are_same = all(scale is scales[0] for scale in scales)
    least = scales[0] if are_same else reduce(tf.minimum, scales)
    found = tape.gradient(loss, [[v.value for v in each.variables] for each in updates], least)
    gradients = list(map(_mark_missing, found, updates))
    if are_same:
        return gradients
    return [
        tf.nest.map_structure(partial(sparse_gradients.scale, factor=scale / least), own)
        for own, scale in zip(gradients, scales, strict=True)
    ]


def _mark_missing(gradients: list[Any], update: Update) -> list[sparse_gradients.Gradient]:
    pairs = zip(gradients, update.variables, strict=True)
    if unreached := [variable.path for gradient, variable in pairs if gradient is None]:
        _log.warning("losses[%r] does not depend on %s", update.name, ", ".join(unreached))
    return [() if gradient is None else gradient for gradient in gradients]


def _dense(gradient: sparse_gradients.Gradient, variable: keras.Variable) -> tf.Tensor:
    if isinstance(gradient, tuple):
        return tf.zeros(variable.shape, variable.dtype)
    return tf.convert_to_tensor(gradient)


def _assign(variables: list[keras.Variable], values: list[tf.Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
