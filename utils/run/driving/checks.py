"""What the driver refuses before it changes the run folder."""

import os

from official.utils import files
from official.utils.errors import InputError
from official.utils.logs import per_class
from official.utils.misc.distribution_utils import divide_batch, per_device_batch_size
from official.utils.run.driving.context import RunContext
from official.utils.run.experiment import Experiment


def require_runnable(experiment: Experiment, replicas: int) -> None:
    """Refuses a batch that does not divide, and settings that need a score which is not there."""
    settings = experiment.params
    per_device_batch_size(settings.batch_size, replicas)
    if not settings.eval_only:
        parts = replicas * settings.gradient_accumulation_steps
        divide_batch(settings.batch_size, parts, f"{parts} accumulated parts")
    lack = "a score" if experiment.eval_input_fn else "evaluation data"
    needs_score = {"keep_best": (settings.keep_best and not settings.eval_only) or None}
    needs_score |= settings.values_of(("stop_threshold", "patience", "mlperf_log"))
    for name, value in needs_score.items():
        if value is not None and not (experiment.eval_input_fn and experiment.metric):
            raise InputError(f"{name} needs {lack}, and this run has none")
    if experiment.eval_sets and not experiment.eval_input_fn:
        raise InputError("eval_sets are scored beside eval_input_fn, so give one of them as that")
    if str(experiment.metric).partition("/")[0] in experiment.eval_sets:
        raise InputError(
            f"the metric {experiment.metric} is of eval_sets, which take part in no choice. Give "
            "that set as eval_input_fn"
        )


def require_usable_folders(run: RunContext) -> None:
    """Refuses folders that cannot be written, or in which others' files would be replaced."""
    experiment = run.experiment
    drawn = [name for stem in experiment.pictures for name in run.folder.samples(stem, "png")]
    drawn += [name for stem in experiment.texts for name in run.folder.samples(stem, "txt")]
    drawn += [per_class.TABLE, per_class.DETAILS] if experiment.classes else []
    run.folder.require_ours([*experiment.files, *experiment.output_names, *drawn])
    for hook in run.estimator.capture:
        hook.require_run(run.settings.model_dir)
    for name in ("model_dir", "export_dir", "benchmark_log_dir", "debug_dir"):
        path = getattr(run.settings, name)
        while path and not files.exists(path) and "://" not in path:
            path = os.path.dirname(path)
        if path and files.exists(path) and not files.is_dir(path):
            raise InputError(f"{name} cannot be a folder: {path} is a file")
        if path and os.path.isdir(path) and not os.access(path, os.W_OK):
            raise InputError(f"{name} cannot be written: no permission for {path}")
