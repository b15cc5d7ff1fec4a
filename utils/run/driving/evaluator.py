"""A run's evaluations, and the samples that it shows at each."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from official.utils.errors import InputError
from official.utils.run import story
from official.utils.run.driving.context import RunContext
from official.utils.run.experiment import Outcome
from official.utils.run.records.history import Evaluation, metrics_of

_log = logging.getLogger(__name__)


class Evaluator:
    """Every worker makes the same calls. A `checkpoint` of None means the newest weights."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self.last: Evaluation | None = None
        """The evaluation whose records and predictions the Estimator still holds."""

    def evaluate(
        self, hooks: list[Any] | None = None, checkpoint: str | None = None
    ) -> Evaluation | None:
        """Scores the evaluation data and any further sets. None if the run has no such data."""
        run, experiment = self._run, self._run.experiment
        if experiment.eval_input_fn is None:
            return None
        steps = run.settings.max_eval_steps
        self.last = results = run.estimator.evaluate(
            experiment.eval_input_fn, steps, hooks, checkpoint, experiment.eval_sets
        )
        results |= self._score_without_overlap()
        story.evaluated(experiment, run.data.evaluation.origin, results)
        return results

    def _score_without_overlap(self) -> dict[str, float]:
        """The run's score in the last evaluation, without the repeats of training examples."""
        experiment, estimator = self._run.experiment, self._run.estimator
        if not ((overlap := experiment.overlap) and overlap.count):
            return {}
        score_fn: Any = experiment.model_fn.score_fn
        kept = estimator.evaluation_records, estimator.scored_predictions or {}
        return overlap.score_without(
            str(experiment.metric), *kept, lambda rows: score_fn(rows, None, experiment.params)
        )

    def show_samples(self, evaluation: Evaluation, checkpoint: str | None = None) -> None:
        """Makes and saves the experiment's pictures and texts."""
        run, step = self._run, evaluation["global_step"]
        texts: list[tuple[str, Callable[[Outcome], Any]]] = [
            (stem, functools.partial(_text, stem, f)) for stem, f in run.experiment.texts.items()
        ]
        for stem, make in [*run.experiment.pictures.items(), *texts]:
            sample = self.given_outcome(make, evaluation, checkpoint)
            run.on_chief(functools.partial(run.folder.write_sample, stem, step, sample))
            if isinstance(sample, str):
                _log.info("%s at step %d:\n%s", stem, step, sample)

    def given_outcome(
        self,
        function: Callable[[Outcome], Any],
        evaluation: Evaluation | None,
        checkpoint: str | None,
    ) -> Any:
        """Calls a function of the experiment's with the model that had this evaluation."""
        estimator, data = self._run.estimator, self._run.data.evaluation
        predict = functools.partial(estimator.predict, checkpoint_path=checkpoint)
        is_fresh = evaluation is not None and evaluation is self.last
        predictions = estimator.scored_predictions if is_fresh else None
        with estimator.state.averaged():
            return function(Outcome(evaluation, predict, predictions, data, estimator.networks))

    def test(self, checkpoint: str | None) -> dict[str, Any]:
        """result.json's `test`, if the experiment has test data."""
        input_fn, data = self._run.experiment.test_input_fn, self._run.experiment.test_data
        if not (input_fn and data):
            return {}
        results = self._run.estimator.evaluate(input_fn, None, None, checkpoint)
        _log.info("Test on %s, which had no part in any choice: %s", data, story.scores(results))
        return {"test": {"metrics": metrics_of(results), "data": dataclasses.asdict(data)}}


def _text(name: str, function: Callable[[Outcome], Any], outcome: Outcome) -> str:
    """Calls one of an experiment's `texts`, and gives each string that it returns a line."""
    sample = function(outcome)
    parts = tf.nest.flatten(sample) if isinstance(sample, list | tuple) else [sample]
    lines = [line for part in parts for line in np.asarray(part, object).flat]
    if not all(isinstance(line, str | bytes) for line in lines):
        raise InputError(f"texts[{name!r}] must return strings; got {sample!r:.80}")
    return "\n".join(x.decode(errors="replace") if isinstance(x, bytes) else x for x in lines)
