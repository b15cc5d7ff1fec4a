"""The content of result.json, whose keys docs/run-folder.md explains."""

from typing import Any

from official.utils.run.driving.context import RunContext
from official.utils.run.records.history import Evaluation, History, metrics_of
from official.utils.training.classification import wilson_interval
from official.utils.training.loop import TrainLoop

Result = dict[str, Any]

# Keys that only a process that evaluated, trained or exported can fill, and a later one keeps.
SCORE_KEYS = ("metrics", "eval_examples", "accuracy_interval")
STORY_KEYS = ("stop_reason", "evaluations", "best", "selection", "test")
WORK_KEYS = (
    *("examples_per_sec", "train_seconds", "checkpoint_seconds", "train_devices"),
    *("time", "mlperf", "export"),
)


def of_run(run: RunContext, stop_reason: str, history: History) -> Result:
    """The keys that every result has."""
    estimator, overlap = run.estimator, run.experiment.overlap
    is_current = stop_reason != "completed" or history.covers(estimator.state.step)
    last = history.evaluations[-1] if history.evaluations and is_current else {}
    return {
        "stop_reason": stop_reason,
        "global_step": estimator.state.step,
        "replicas": estimator.cluster.replicas,
        "devices": estimator.cluster.devices,
        **of_weights(run, last),
        "evaluations": history.evaluations,
        "best": history.best,
        "data": run.on_chief(run.data.for_result),
        "examples_per_sec": None,
        **({"overlap_examples": overlap.count} if overlap else {}),
        **({"code_changed": True} if estimator.code_changed else {}),
    }


def of_weights(run: RunContext, evaluation: Evaluation) -> Result:
    """The keys that describe the weights that the Estimator holds now."""
    return {
        "metrics": metrics_of(evaluation),
        "eval_examples": evaluation.get("eval_examples", 0),
        "accuracy_interval": accuracy_interval(run, evaluation),
        "weights_sha256": run.estimator.state.weights_sha256(),
    }


def of_speed(loop: TrainLoop) -> Result:
    """The keys of a process that has trained."""
    return {
        "examples_per_sec": loop.pace().examples_per_sec,
        "train_seconds": loop.pace().seconds,
        "checkpoint_seconds": loop.saver.seconds,
        "train_devices": loop.cluster.devices,
    }


def selection(run: RunContext, history: History) -> Result:
    """Says which weights won, and what the evaluation data was used for besides the score."""
    step = (history.best or {})["global_step"]
    uses = ["choice of weights", *["calibration"] * bool(run.calibrator)]
    found = {"global_step": step, "data": run.data.scored, "data_used_for": uses}
    stage = {"stage": "all_layers" if step else "head"}
    return found | stage if run.experiment.has_two_stages else found


def accuracy_interval(run: RunContext, evaluation: Evaluation) -> list[float] | None:
    accuracy, count = evaluation.get("accuracy"), evaluation.get("eval_examples")
    if accuracy is None or not (count and 0 <= accuracy <= 1):
        return None
    return wilson_interval(accuracy, min(count, run.experiment.accuracy_examples or count))


def pick(values: Result, keys: tuple[str, ...]) -> Result:
    return {key: values[key] for key in keys if key in values}
