"""Evaluation and prediction.

Their steps hold no collective, so workers need not keep pace, and their shards may differ in
length. The workers meet once, at the end.
"""

import io
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from official.utils.errors import InputError
from official.utils.training.cluster import Cluster, compiled
from official.utils.training.contract import EstimatorSpec, ModeKeys
from official.utils.training.feed import Batch
from official.utils.training.hooks import Hooks
from official.utils.training.model_fn import ModelFn
from official.utils.training.probe import Probed, Seen, StepView, Wish, seen_in
from official.utils.training.state import TrainState
from official.utils.training.totals import Totals, totals_of


class Inference:
    def __init__(
        self, model_fn: ModelFn, params: Any, cluster: Cluster, state: TrainState, *, xla: bool
    ) -> None:
        self._model_fn = model_fn
        self._params = params
        self._cluster = cluster
        self._state = state
        self._xla = xla
        self.scored_predictions: dict[str, np.ndarray] | None = None
        """What the last evaluation gave to the `score_fn`."""
        self._evaluate = self._on_each_replica(self._evaluate_batch)
        self._predict = self._on_each_replica(self._predict_batch)
        self._prober = cache(lambda *key: self._on_each_replica(partial(self._probe_batch, *key)))

    def evaluate(
        self, batches: tf.data.Dataset, hooks: Hooks, interrupted: Callable[[], bool]
    ) -> dict[str, Any] | None:
        """The metrics and `eval_examples`, or None if a worker was interrupted."""
        step = self._evaluate.get_concrete_function(batches.element_spec)
        totals_spec, rows_spec = step.structured_outputs[0]
        sums = np.zeros(len(tf.nest.flatten(totals_spec)), np.float64)
        chunks = []
        for batch in batches.prefetch(2):
            if interrupted():
                break
            with hooks.watch(view := self._view(ModeKeys.EVAL, batch, batches.element_spec)):
                parts = step(batch)
                view.values = partial(_means, [totals for totals, _ in parts])
            for (totals, rows), mask in zip(parts, batch.mask.numpy(), strict=True):
                sums += tf.stack(tf.nest.flatten(totals)).numpy()
                chunks.append([row.numpy()[mask > 0] for row in tf.nest.flatten(rows)])
        if self._cluster.any(interrupted())[0]:
            return None
        columns = [np.concatenate(column) for column in zip(*chunks, strict=True)]
        shards = self._from_all_workers([sums, *columns])
        totals = tf.nest.pack_sequence_as(
            totals_spec, list(np.sum([each[0] for each in shards], 0))
        )
        if not totals.examples:
            raise InputError("the evaluation data holds no examples")
        results: dict[str, Any] = {name: float(mean) for name, mean in totals.means().items()}
        if self._model_fn.score_fn:
            parts = zip(*(shard[1:] for shard in shards if len(shard) > 1), strict=True)
            columns = [np.concatenate(part) for part in parts]
            predictions, labels = tf.nest.pack_sequence_as(rows_spec, columns)
            self.scored_predictions = predictions
            scores = self._model_fn.score_fn(predictions, labels, self._params)
            results |= {name: float(score) for name, score in scores.items()}
        count = results.pop("eval_examples", totals.examples)
        return results | {"eval_examples": round(count)}

    def predict(self, batches: tf.data.Dataset, hooks: Hooks) -> Iterator[dict[str, np.ndarray]]:
        """Batches of predictions, in the order of the input."""
        step = self._predict.get_concrete_function(batches.element_spec)
        for batch in batches.prefetch(2):
            with hooks.watch(self._view(ModeKeys.PREDICT, batch, batches.element_spec)):
                parts, real = step(batch), batch.mask.numpy().reshape(-1) > 0
            yield {name: np.concatenate([part[name] for part in parts])[real] for name in parts[0]}

    def _view(self, mode: ModeKeys, batch: Batch, spec: Any) -> StepView:
        cluster = self._cluster

        def probe(wish: Wish) -> Probed:
            return Probed(list(self._prober(mode, wish).get_concrete_function(spec)(batch)), {})

        def batches() -> tuple[Batch, ...]:
            return cluster.strategy.experimental_local_results(cluster.unstack(batch))

        return StepView(mode, self._state.step, self._state, cluster, batches, probe)

    def _forward(self, mode: ModeKeys, batch: Batch) -> EstimatorSpec:
        features, labels = batch.arguments
        labels = None if mode == ModeKeys.PREDICT else labels
        return self._model_fn(features, labels, mode, self._params, self._state.networks)

    def _probe_batch(self, mode: ModeKeys, wish: Wish, batch: Batch) -> Seen:
        return seen_in(lambda: self._forward(mode, batch), self._state.networks, wish.layers)[1]

    def _evaluate_batch(self, batch: Batch) -> Any:
        spec = self._forward(ModeKeys.EVAL, batch)
        rows = (dict(spec.predictions), batch.labels) if self._model_fn.score_fn else ()
        return totals_of(spec, batch.mask), rows

    def _predict_batch(self, batch: Batch) -> dict[str, tf.Tensor]:
        spec = self._forward(ModeKeys.PREDICT, batch)
        if not spec.predictions:
            raise InputError("the model_fn returns no predictions")
        return dict(spec.predictions)

    def _on_each_replica(self, function: Callable[[Batch], Any]) -> Any:
        strategy = self._cluster.strategy
        if self._xla:
            function = compiled(function, jit_compile=True)

        def run(stacked: Batch) -> Any:
            batch = self._cluster.unstack(stacked)
            return strategy.experimental_local_results(
                strategy.run(lambda own: function(own), (batch,))
            )

        return compiled(run)

    def _from_all_workers(self, arrays: list[np.ndarray]) -> list[list[np.ndarray]]:
        if self._cluster.size == 1:
            return [arrays]
        buffer = io.BytesIO()
        # Strings come as objects, which NumPy would have to pickle.
        np.savez(buffer, *(each.astype(bytes) if each.dtype == object else each for each in arrays))
        messages = self._cluster.gather(buffer.getvalue())
        return [list(np.load(io.BytesIO(message)).values()) for message in messages]


def _means(parts: list[Totals]) -> dict[str, tf.Tensor]:
    return tf.nest.map_structure(lambda *each: tf.add_n(each), *parts).means()
