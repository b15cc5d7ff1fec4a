"""What a run tells its user on the console: each stage, each score, and the next command."""

import logging
from collections.abc import Mapping
from typing import Any

from official.utils.logs.progress import format_score
from official.utils.run.experiment import Experiment
from official.utils.run.records.history import Evaluation, History, metrics_of
from official.utils.training.devices.cluster import Cluster
from official.utils.training.loop import TrainLoop

_log = logging.getLogger(__name__)


def scores(evaluation: Evaluation) -> str:
    """An evaluation's metrics as text, as in "loss 0.41, accuracy 0.87"."""
    metrics = metrics_of(evaluation).items()
    return ", ".join(f"{name} {format_score(value)}" for name, value in metrics)


def training_starts(experiment: Experiment, cluster: Cluster, start: int, end: int) -> None:
    name = experiment.dataset_name
    if experiment.fits_head and end == 1:
        return  # the fit has done the work, and this step only makes a checkpoint of it
    if start:
        task = f"Resuming {name} from step {start} to {end}"
    else:
        has_stages = experiment.has_two_stages
        what = "Stage 2 of 2: training all layers" if has_stages else f"Training {name}"
        task = f"{what} for {end} step{'s' * (end > 1)}"
    replicas = f"{cluster.replicas} replica{'s' * (cluster.replicas > 1)}"
    batch, devices = experiment.params.batch_size, ", ".join(cluster.devices)
    _log.info("%s, batch %d, on %s (%s)", task, batch, replicas, devices)


def already_finished(loop: TrainLoop) -> None:
    _log.info("This run already finished at step %d; nothing to train.", loop.step)
    if loop.stopped_by:
        _log.info(
            "%s stopped it. To go on, leave that hook out or change the length", loop.stopped_by
        )


def evaluated(experiment: Experiment, origin: str, evaluation: Evaluation) -> None:
    step, count = evaluation["global_step"], evaluation["eval_examples"]
    when = "of the fitted last layer" if experiment.fits_head and step <= 1 else f"at step {step}"
    _log.info("Evaluation %s on %d examples of %s: %s", when, count, origin, scores(evaluation))


def best_is_kept(experiment: Experiment, history: History) -> None:
    """Names the weights that won, beside the first and the last."""

    def weights_of(evaluation: Evaluation) -> str:
        step = evaluation["global_step"]
        if experiment.has_two_stages:
            return f"all layers at step {step}" if step else "the fitted last layer"
        return f"the weights of step {step}" if step else "the initial weights"

    best, metric = history.best or {}, str(experiment.metric)
    compared = dict.fromkeys(
        f"{format_score(each[metric] or 0)} for {weights_of(each)}"
        for each in (history.evaluations[0], best, history.evaluations[-1])
    )
    _log.info("Keeping %s. The %s is %s", weights_of(best), metric, ", ".join(compared))
    if experiment.has_two_stages and not best["global_step"]:
        _log.info("Training all layers brought no gain beyond what chance would explain")
    if not experiment.test_input_fn:
        _log.info("The score is optimistic, since these examples made that choice")


def stopped(experiment: Experiment, result: Mapping[str, Any]) -> None:
    path, metric = experiment.params.model_dir, experiment.metric or ""
    score = result["metrics"].get(metric)
    with_score = f", with {metric} {format_score(score)}" if score is not None else ""
    _log.info("Stopped: %s%s. Results are in %s", result["stop_reason"], with_score, path)
    command = f"predict {path} NEW_DATA" if experiment.stages else f"report {path}"
    _log.info("Next: python -m official %s", command)
