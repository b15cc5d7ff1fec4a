"""How the steps call a model_fn: they look for its mistakes, and get a loss for each example."""

import dataclasses
import logging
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
                spec = self._model_fn(features, labels, mode, self._params, state.networks)
            if mode == ModeKeys.PREDICT:
                return spec
            lineage = Lineage(batch)
            if is_first:
                mistakes.look_for_broadcasts(spec, lineage, batch.mask.shape[0], self._warn)
            if is_first and mode == ModeKeys.TRAIN:
                mistakes.look_for_lost_losses(spec, lineage, state, self._warn)
        except BaseException:
            self._inspected.discard(mode)  # so that a second try is refused too
            raise
        examples = tf.size(batch.mask) if examples is None else examples
        return self._per_example(spec, Unreducer(lineage, batch.mask, examples))

    def _per_example(self, spec: EstimatorSpec, unreducer: Unreducer) -> EstimatorSpec:
        losses = {}
        for name in spec.losses:
            losses[name] = [each for term in spec.terms(name) for each in unreducer.terms(term)]
            if unreducer.obstacles:
                self._report_reduced(name, unreducer.obstacles.pop())
                unreducer.obstacles.clear()
        metrics = {
            name: over_tokens(term) if isinstance(term, tf.RaggedTensor) else term
            for name, term in spec.metrics.items()
        }
        return dataclasses.replace(spec, losses=losses, metrics=metrics)

    def _report_reduced(self, name: str, op_type: str) -> None:
        message = (
            f"losses[{name!r}] is already reduced over the batch, and then goes through {op_type}. "
            "So replicas and accumulated parts each get a loss of their own, and the result "
            "depends on their number. Return a value for each example, or "
            "Weighted(values, weights) in place of sum(values * weights) / sum(weights)"
        )
        if self._model_fn.must_equal_fit and self._state.parts > 1:
            raise InputError(message)
        self._warn(message)

    def _warn(self, message: str) -> None:
        if message not in self._state.warnings:
            self._state.warnings.add(message)
            _log.warning("%s", message)
