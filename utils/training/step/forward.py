"""Calls a model_fn for a step, checks it for mistakes, and gets a loss for each example."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from official import _internals as internals
from official.utils.errors import InputError
from official.utils.training.contract import EstimatorSpec, ModeKeys, Term, term_key
from official.utils.training.devices.feed import Batch
from official.utils.training.inspection import effects, mistakes
from official.utils.training.inspection.dataflow import Dataflow
from official.utils.training.inspection.loss_splitting import LossSplitter, ragged_to_weighted
from official.utils.training.model_fn import ModelFn
from official.utils.training.state.train_state import TrainState

_log = logging.getLogger(__name__)

_PER_EXAMPLE = (
    ". Return a value for each example, or Weighted(values, weights) in place of "
    "sum(values * weights) / sum(weights)"
)


class ForwardPass:
    """Calls the model_fn on the run's networks. The first call in each mode is checked."""

    def __init__(self, model_fn: ModelFn, params: Any, state: TrainState) -> None:
        self._model_fn, self._params, self._state = model_fn, params, state
        self._checked: set[ModeKeys] = set()
        self.last_spec = EstimatorSpec(ModeKeys.TRAIN)
        """What the last call with losses returned, for its functions. Its tensors are gone."""

    def __call__(
        self, mode: ModeKeys, batch: Batch, examples: tf.Tensor | None = None
    ) -> EstimatorSpec:
        """Traces the model_fn on one part of a global batch, whose size is `examples`."""
        state, (features, labels) = self._state, batch.arguments
        labels = None if mode == ModeKeys.PREDICT else labels
        is_first = mode not in self._checked and not tf.executing_eagerly()
        self._checked |= {mode} if is_first else set()
        try:
            with (
                mistakes.offering_global_step(state.global_step),
                self._checking_effects(mode) if is_first else nullcontext(),
                internals.keras_reductions_recorded(),
                internals.default_seed_generator(state.seed_generator),
            ):
                spec = self._call_model_fn(features, labels, mode, batch.mask.shape[0])
            if mode == ModeKeys.PREDICT:
                return spec
            dataflow = Dataflow(batch)
            if is_first:
                mistakes.check_broadcasts(spec, dataflow, batch.mask.shape[0], self.warn)
            if is_first and mode == ModeKeys.TRAIN:
                mistakes.check_unused_losses(spec, dataflow, state, self.warn)
                self._check_split_batch(spec, dataflow, batch.mask)
        except BaseException:
            self._checked.discard(mode)  # so that a second call is checked again
            raise
        self.last_spec = spec
        examples = tf.size(batch.mask) if examples is None else examples
        return self._per_example(spec, LossSplitter(dataflow, batch.mask, examples, state.parts))

    def reseed(self, seed: int, number: Any) -> None:
        """Seeds the random generators for the batch with this number, differently on each replica.

        Keras would give all replicas the same dropout mask, and lose its place on resuming.
        """
        replica, seeds = tf.distribute.get_replica_context(), self._state.seeds
        stream = number * replica.num_replicas_in_sync
        stream += tf.cast(replica.replica_id_in_sync_group, tf.int64)
        key = tf.stack([tf.constant(-1 - seed, tf.int64), stream])
        states = tf.random.stateless_uniform((len(seeds), 2), key, 0, 2**30, tf.int32)
        for variable, state in zip(seeds, tf.unstack(states), strict=True):
            variable.assign(state)

    @contextmanager
    def _checking_effects(self, mode: ModeKeys) -> Iterator[None]:
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        with mistakes.checking_variables(self._state, self.warn):
            yield
        ops = graph.get_operations()[start:]
        self._state.assigned_in[mode] = effects.check(ops, self._state, self._report_effect)

    def _report_effect(self, message: str) -> None:
        """Refuses a model_fn. A Keras model trains whatever `fit` trains, with a warning."""
        if not self._model_fn.must_equal_fit:
            raise InputError(message)
        self.warn(message)

    def _call_model_fn(self, features: Any, labels: Any, mode: ModeKeys, rows: int | None) -> Any:
        try:
            return self._model_fn(features, labels, mode, self._params, self._state.networks)
        except RuntimeError as error:
            if "`merge_call` called while defining a new graph" not in str(error):
                raise
            raise InputError(
                "the model_fn exchanges values among replicas, as all_gather does. That cannot be "
                "done with xla, or inside tf.function, tf.cond or tf.while_loop"
            ) from None
        except (TypeError, ValueError) as error:
            if rows is None and re.search("None|unknown rank", str(error)):
                error.add_note(
                    "The size of a batch is unknown while it is traced. Write tf.shape(x)[0] and "
                    "tf.squeeze(x, -1), or batch with drop_remainder=True."
                )
            raise

    def _check_split_batch(self, spec: EstimatorSpec, dataflow: Dataflow, mask: tf.Tensor) -> None:
        """Reports what would make the result depend on how the batch is split."""
        if self._state.parts == 1:
            return
        accumulates = self._state.parts > tf.distribute.get_strategy().num_replicas_in_sync
        for name in spec.losses:
            if not accumulates and mistakes.gathers_replicas(spec.terms(name), dataflow):
                continue
            if mistakes.compares_examples(spec.terms(name), dataflow, mask.shape[0]):
                self._report_dependence(name, "pairs examples with each other", "")
        may_be_padded = tf.get_static_value(mask) is None and not mask.shape[0]
        if may_be_padded and any(each.synchronized for each in self._state.batch_norms):
            self.warn(
                "a batch that does not divide evenly is padded with repeated examples, which "
                "batch norm will count. Batch the training data with drop_remainder=True"
            )

    def _per_example(self, spec: EstimatorSpec, splitter: LossSplitter) -> EstimatorSpec:
        losses = {}
        split: dict[object, list[Term]] = {}  # so that a shared term stays the same object
        for name in spec.losses:
            for term in spec.terms(name):
                if getattr(term, "then", None):
                    raise InputError(f"losses[{name!r}] has a `then`, which is only for a metric")
                split[term_key(term)] = split.get(term_key(term)) or splitter.terms(term)
            losses[name] = [each for term in spec.terms(name) for each in split[term_key(term)]]
            if splitter.problems:
                fault = f"is already reduced over the batch, and then {splitter.problems[0]}"
                self._report_dependence(name, fault, _PER_EXAMPLE)
                splitter.problems.clear()
        metrics = {
            name: ragged_to_weighted(term) if isinstance(term, tf.RaggedTensor) else term
            for name, term in spec.metrics.items()
        }
        return dataclasses.replace(spec, losses=losses, metrics=metrics)

    def _report_dependence(self, name: str, fault: str, advice: str) -> None:
        consequence = (
            "It is computed separately on each replica and in each accumulation step, so the "
            "result depends on how many there are"
        )
        if not self._model_fn.must_equal_fit:
            self.warn(f"losses[{name!r}] {fault}. {consequence}{advice}")
        elif self._state.parts > 1:
            raise InputError(
                f"the model's loss {fault}. {consequence}. Use one replica, without "
                "gradient_accumulation_steps"
            )

    def warn(self, message: str) -> None:
        """Logs a warning about the model_fn, once in a run."""
        if message not in self._state.warnings:
            self._state.warnings.add(message)
            _log.warning("%s", message)
