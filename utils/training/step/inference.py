"""Runs evaluation and prediction.

These steps contain no collective op, so workers need not wait for each other, and their shards may
differ in length. The workers exchange their results once, at the end.

Random numbers follow from the seed and the number of the batch, so two passes give one result.
"""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from official.utils import files
from official.utils.errors import InputError
from official.utils.training.contract import ModeKeys
from official.utils.training.devices import rows
from official.utils.training.devices.cluster import Cluster, compiled
from official.utils.training.devices.feed import Batch, WeightedLabels
from official.utils.training.devices.progress import PROGRESS
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.hooks import Hooks
from official.utils.training.inspection.probe import (
    ProbeRequest,
    ProbeResult,
    StepView,
    capture_outputs,
)
from official.utils.training.model_fn import ModelFn
from official.utils.training.state.train_state import TrainState
from official.utils.training.step.forward import ForwardPass
from official.utils.training.step.step_runner import eagerly, is_eager
from official.utils.training.step.summaries import Summaries
from official.utils.training.step.totals import Totals, totals_of, transforms_of

_BATCH_NUMBER = tf.TensorSpec([], tf.int64)


class Inference:
    """Compiles a model's evaluation and prediction steps, and runs them over a dataset."""

    def __init__(
        self, model_fn: ModelFn, params: Any, config: RunConfig, cluster: Cluster, state: TrainState
    ) -> None:
        self._model_fn = model_fn
        self._params = params
        self._cluster = cluster
        self._state = state
        self._config = config
        self._forward = ForwardPass(model_fn, params, state)
        self.scored_predictions: dict[str, np.ndarray] | None = None
        """The predictions that the last evaluation gave to the `score_fn`."""
        self.records: dict[str, np.ndarray] = {}
        """The model_fn's `records` in the last evaluation, with their indices under `example`."""
        self._evaluation_of = cache(self._compile_evaluation)
        self._predict = compiled(self._on_each_replica(self._predict_batch))
        self._probe_for = cache(self._compile_probe)

    def evaluate(
        self,
        batches: tf.data.Dataset,
        hooks: Hooks,
        interrupted: Callable[[], bool],
        name: str = "",
    ) -> dict[str, Any] | None:
        """Returns the metrics and `eval_examples`, or None if a worker was interrupted.

        A set with a `name` has its summaries in a folder of that name, apart from the others'.
        """
        evaluation = self._evaluation_of(name)
        step, parts = self._prepared(evaluation, batches.element_spec), None
        sums = np.zeros((), np.float64)
        scored: list[np.ndarray] = []
        self._model_fn.reset_metrics(self._state.networks)
        for number, batch in enumerate(PROGRESS.counted(batches.prefetch(2))):
            if interrupted():
                break
            with hooks.watch(view := self._view(ModeKeys.EVAL, batch, number, batches)):
                parts = step(batch, tf.constant(number, tf.int64))
                view.values = partial(self._means, [totals for totals, _ in parts])
            for (totals, own), mask in zip(parts, batch.mask.numpy(), strict=True):
                sums = sums + np.asarray(tf.stack(tf.nest.flatten(totals)), np.float64)
                scored += [mask, *_components(own)] if tf.nest.flatten(own) else []
        if self._cluster.any(interrupted())[0]:
            return None
        if parts is None:  # this worker has no batch, and needs the structure of the others'
            traced = evaluation.get_concrete_function(batches.element_spec, _BATCH_NUMBER)
            parts = traced.structured_outputs
        totals_spec, scored_spec = parts[0]
        sums = np.broadcast_to(sums, len(tf.nest.flatten(totals_spec)))
        shards = self._gather_from_workers([sums, *scored])
        sum_of_workers = np.sum([shard.pop(0) for shard in shards], 0)
        totals = tf.nest.pack_sequence_as(totals_spec, list(sum_of_workers))
        if not totals.examples:
            raise InputError("the evaluation data holds no examples")
        results: dict[str, Any] = {
            name: float(mean) for name, mean in self._means([totals]).items()
        }
        stateful = self._model_fn.metric_results(self._state.networks)
        results |= rows.by_name(rows.each_tensor(lambda each: np.asarray(each).tolist(), stateful))
        for_scores, self.records = _join_batches(scored_spec, itertools.chain(*shards))
        if self.records:
            self.records["example"] = _example_indices(shards, scored_spec)
        if self._model_fn.score_fn:
            predictions, labels = for_scores
            self.scored_predictions = predictions
            scores = self._model_fn.score_fn(predictions, labels, self._params)
            results |= {name: float(score) for name, score in scores.items()}
        count = results.pop("eval_examples", totals.examples)
        return results | {"eval_examples": round(count)}

    def rehearse(self, batches: tf.data.Dataset) -> None:
        """Runs the evaluation step on the first batch, and drops the result."""
        step = self._prepared(self._evaluation_of(""), batches.element_spec)
        step(next(iter(batches)), tf.constant(1, tf.int64))  # only batch 0 writes summaries

    def predict(self, batches: tf.data.Dataset, hooks: Hooks) -> Iterator[dict[str, np.ndarray]]:
        """Yields batches of predictions, in the order of the input."""
        step = self._prepared(self._predict, batches.element_spec)
        for number, batch in enumerate(batches.prefetch(2)):
            with hooks.watch(self._view(ModeKeys.PREDICT, batch, number, batches)):
                parts = step(batch, tf.constant(number, tf.int64))
            pairs = zip(batch.mask.numpy(), parts, strict=True)
            arrays = [each for mask, own in pairs for each in (mask, *_components(own))]
            yield _join_batches(parts[0], arrays)

    def _prepared(self, step: Any, spec: Any) -> Any:
        """Returns a compiled function of a batch and its number, ready for batches of `spec`."""
        if is_eager(self._config):
            return eagerly(step)
        return step.get_concrete_function(spec, _BATCH_NUMBER)

    def _means(self, parts: list[Totals]) -> dict[str, tf.Tensor]:
        totals = tf.nest.map_structure(lambda *each: tf.add_n(each), *parts)
        return totals.means(transforms_of(self._forward.last_spec))

    def _view(self, mode: ModeKeys, batch: Batch, number: int, source: Any) -> StepView:
        cluster = self._cluster

        def probe(request: ProbeRequest) -> ProbeResult:
            step = self._prepared(self._probe_for(mode, request), source.element_spec)
            return ProbeResult(list(step(batch, tf.constant(number, tf.int64))), gradients={})

        def batches() -> tuple[Batch, ...]:
            return cluster.strategy.experimental_local_results(cluster.unstack(batch))

        return StepView(mode, self._state.step, self._state, cluster, batches, probe)

    def _compile_probe(self, mode: ModeKeys, request: ProbeRequest) -> Any:
        def outputs(batch: Batch, examples: tf.Tensor, number: tf.Tensor) -> Any:
            forward = partial(self._forward, mode, batch, examples)
            return capture_outputs(forward, self._state.networks, request.layers)

        return compiled(self._on_each_replica(outputs))

    def _compile_evaluation(self, name: str) -> Any:
        inside = ("eval", "sets", name.replace("/", "_")) if name else ("eval",)
        folder = self._config.model_dir and files.join(self._config.model_dir, *inside)
        summaries = Summaries(folder if self._cluster.is_chief else None, self._forward.warn)
        on_replicas = self._on_each_replica(partial(self._evaluate_batch, summaries))
        return compiled(partial(self._evaluate_all, on_replicas))

    def _evaluate_batch(
        self, summaries: Summaries, batch: Batch, examples: tf.Tensor, number: tf.Tensor
    ) -> Any:
        with summaries.recording(self._state.global_step + 0, lambda: tf.equal(number, 0)):
            spec = self._forward(ModeKeys.EVAL, batch, examples)
        labels = batch.labels.labels if isinstance(batch.labels, WeightedLabels) else batch.labels
        scored = (dict(spec.predictions), labels) if self._model_fn.score_fn else ()
        return (
            totals_of(spec, batch.mask),
            (rows.each_tensor(rows.to_dense_or_ragged, scored), dict(spec.records)),
            self._model_fn.rows_for_metrics(spec, batch),
        )

    def _evaluate_all(self, on_replicas: Any, stacked: Batch, number: tf.Tensor) -> Any:
        """Returns each replica's totals and per-example values, and updates stateful metrics."""
        parts = on_replicas(stacked, number)
        if tf.nest.flatten(parts[0][2]):
            real = tf.where(tf.reshape(stacked.mask, [-1]) > 0)[:, 0]
            whole = tf.nest.map_structure(rows.concat, *(each[2] for each in parts))
            given = rows.each_tensor(lambda each: rows.take(each, real), whole)

            def update(is_first: bool) -> None:
                if is_first:
                    self._model_fn.update_metrics(self._state.networks, given)

            self._cluster.strategy.run(update, (self._cluster.per_replica(lambda n: n == 0),))
        return [each[:2] for each in parts]

    def _predict_batch(self, batch: Batch, examples: tf.Tensor, number: tf.Tensor) -> Any:
        spec = self._forward(ModeKeys.PREDICT, batch)
        if not spec.predictions:
            raise InputError("the model_fn returns no predictions")
        return dict(rows.each_tensor(rows.to_dense_or_ragged, dict(spec.predictions)))

    def _on_each_replica(self, function: Callable[[Batch, tf.Tensor, tf.Tensor], Any]) -> Any:
        """Runs `function(replica's batch, global batch's size, its number)` on each replica."""
        strategy = self._cluster.strategy
        if self._config.xla:
            function = compiled(function, jit_compile=True)

        def run(stacked: Batch, number: tf.Tensor) -> Any:
            # Training counts its batches up from 0, and these count down.
            strategy.run(lambda: self._forward.reseed(self._config.seed, -1 - number))
            # Workers do not communicate here, so each assumes that all batches are of its size.
            examples = tf.reduce_sum(stacked.mask) * self._cluster.size
            batch = self._cluster.unstack(stacked)
            return strategy.experimental_local_results(
                strategy.run(lambda *own: function(*own), (batch, examples, number))
            )

        return run

    def _gather_from_workers(self, arrays: list[np.ndarray]) -> list[list[np.ndarray]]:
        if self._cluster.size == 1:
            return [arrays]
        buffer = io.BytesIO()
        # Strings come as objects, which NumPy would have to pickle.
        np.savez(buffer, *(each.astype(bytes) if each.dtype == object else each for each in arrays))
        messages = self._cluster.gather(buffer.getvalue())
        shards = (np.load(io.BytesIO(message)).values() for message in messages)
        return [[a.astype(object) if a.dtype.kind == "S" else a for a in each] for each in shards]


def _components(structure: Any) -> list[np.ndarray]:
    """Flattens tensors into arrays. A ragged tensor gives its values and then its row splits."""
    return [each.numpy() for each in tf.nest.flatten(structure, expand_composites=True)]


def _join_batches(structure: Any, arrays: Iterable[np.ndarray]) -> Any:
    """Joins batches without their padding. `arrays` has each batch's mask and `_components`."""
    widths = [
        len(tf.nest.flatten(each, expand_composites=True)) for each in tf.nest.flatten(structure)
    ]
    columns: list[list[np.ndarray]] = [[] for _ in widths]
    rest = iter(arrays)
    for mask in rest:
        for column, width in zip(columns, widths, strict=True):
            column.append(rows.to_array(*itertools.islice(rest, width))[mask > 0])
    return tf.nest.pack_sequence_as(structure, list(map(rows.join_batches, columns)))


def _example_indices(shards: list[list[np.ndarray]], structure: Any) -> np.ndarray:
    """Returns each row's index in the whole input, whose examples go to the workers in turn."""
    period = 1 + len(tf.nest.flatten(structure, expand_composites=True))
    counts = [sum(np.count_nonzero(mask) for mask in own[::period]) for own in shards]
    return np.concatenate([n + len(shards) * np.arange(count) for n, count in enumerate(counts)])
