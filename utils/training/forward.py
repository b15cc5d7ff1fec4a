"""How the steps call a model_fn: they look for its mistakes, and get a loss for each example."""

import dataclasses
import logging
import re
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from official import _internals as internals
from official.utils.errors import InputError
from official.utils.training import mistakes
from official.utils.training.contract import EstimatorSpec, ModeKeys
from official.utils.training.feed import Batch
from official.utils.training.lineage import Lineage
from official.utils.training.model_fn import ModelFn
from official.utils.training.reduced import Unreducer, over_tokens
from official.utils.training.state import TrainState

_log = logging.getLogger(__name__)

_PER_EXAMPLE = (
    ". Return a value for each example, or Weighted(values, weights) in place of "
    "sum(values * weights) / sum(weights)"
)


class Forward:
    def __init__(self, model_fn: ModelFn, params: Any, state: TrainState) -> None:
        self._model_fn, self._params, self._state = model_fn, params, state
        self._inspected: set[ModeKeys] = set()

    def __call__(
        self, mode: ModeKeys, batch: Batch, examples: tf.Tensor | None = None
    ) -> EstimatorSpec:
        """Traces the model_fn on one part of a batch that has `examples` in all."""
        state, (features, labels) = self._state, batch.arguments
        labels = None if mode == ModeKeys.PREDICT else labels
        is_first = mode not in self._inspected
        self._inspected.add(mode)
        try:
            mistakes.offer_global_step(state.global_step)
            with (
                mistakes.watching(state, self._warn) if is_first else nullcontext(),
                internals.keras_reductions_recorded(),
            ):
                spec = self._traced(features, labels, mode, batch.mask.shape[0])
            if mode == ModeKeys.PREDICT:
                return spec
            lineage = Lineage(batch)
            if is_first:
                mistakes.look_for_broadcasts(spec, lineage, batch.mask.shape[0], self._warn)
            if is_first and mode == ModeKeys.TRAIN:
                mistakes.look_for_lost_losses(spec, lineage, state, self._warn)
                self._look_at_parts(spec, lineage, batch.mask)
        except BaseException:
            self._inspected.discard(mode)  # so that a second try is refused too
            raise
        examples = tf.size(batch.mask) if examples is None else examples
        return self._per_example(spec, Unreducer(lineage, batch.mask, examples, state.parts))

    def _traced(self, features: Any, labels: Any, mode: ModeKeys, rows: int | None) -> Any:
        try:
            return self._model_fn(features, labels, mode, self._params, self._state.networks)
        except (TypeError, ValueError) as error:
            if rows is None and re.search("None|unknown rank", str(error)):
                error.add_note(
                    "The size of a batch is unknown while it is traced. Write tf.shape(x)[0] and "
                    "tf.squeeze(x, -1), or batch with drop_remainder=True."
                )
            raise

    def _look_at_parts(self, spec: EstimatorSpec, lineage: Lineage, mask: tf.Tensor) -> None:
        """Names what makes the result depend on how a batch is divided."""
        if self._state.parts == 1:
            return
        for name in spec.losses:
            if mistakes.pairs_examples(spec.terms(name), lineage, mask.shape[0]):
                self._report_parts(name, "pairs examples with each other", "")
        may_be_padded = tf.get_static_value(mask) is None and not mask.shape[0]
        if may_be_padded and any(each.synchronized for each in self._state.batch_norms):
            self._warn(
                "batch norm will count the repeats that fill up a batch which does not divide "
                "evenly. Batch the training data with drop_remainder=True"
            )

    def _per_example(self, spec: EstimatorSpec, unreducer: Unreducer) -> EstimatorSpec:
        losses = {}
        for name in spec.losses:
            losses[name] = [each for term in spec.terms(name) for each in unreducer.terms(term)]
            if unreducer.obstacles:
                fault = f"is already reduced over the batch, and then {unreducer.obstacles[0]}"
                self._report_parts(name, fault, _PER_EXAMPLE)
                unreducer.obstacles.clear()
        metrics = {
            name: over_tokens(term) if isinstance(term, tf.RaggedTensor) else term
            for name, term in spec.metrics.items()
        }
        return dataclasses.replace(spec, losses=losses, metrics=metrics)

    def _report_parts(self, name: str, fault: str, advice: str) -> None:
        consequence = (
            "So replicas and accumulated parts each get a loss of their own, and the result "
            "depends on their number"
        )
        if not self._model_fn.must_equal_fit:
            self._warn(f"losses[{name!r}] {fault}. {consequence}{advice}")
        elif self._state.parts > 1:
            raise InputError(
                f"the model's loss {fault}. {consequence}. Use one replica, without "
                "gradient_accumulation_steps"
            )

    def _warn(self, message: str) -> None:
        if message not in self._state.warnings:
            self._state.warnings.add(message)
            _log.warning("%s", message)
