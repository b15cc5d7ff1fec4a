"""The files that a run ends with: the recipe's outputs, those about each class, and the export."""

import functools
import logging
import os

from official.utils import files
from official.utils.export import saved_model
from official.utils.logs import per_class
from official.utils.run.driving.context import RunContext
from official.utils.run.driving.evaluator import Evaluator
from official.utils.run.driving.result import accuracy_interval
from official.utils.run.records.history import Evaluation
from official.utils.run_record import EXPORT

_log = logging.getLogger(__name__)


def write(
    run: RunContext, evaluator: Evaluator, evaluation: Evaluation | None, checkpoint: str | None
) -> None:
    """Writes the outputs of the last weights, or of `checkpoint`."""
    if evaluation and (interval := accuracy_interval(run, evaluation)):
        shares = (100 * each for each in (evaluation["accuracy"], *interval))
        _log.info("Accuracy is %.1f%%, with a 95%% interval of %.1f%% to %.1f%%", *shares)
    outputs = dict(evaluator.given_outcome(run.experiment.outputs, evaluation, checkpoint))
    if outputs := outputs | _per_class(run, evaluator, evaluation, checkpoint):
        run.on_chief(lambda: run.folder.write_outputs(outputs))
        for name, copy in run.experiment.copies.items():
            run.on_chief(functools.partial(files.write_with_folders, copy, outputs[name]))
        _log.info("Wrote %s in %s", ", ".join(outputs), run.folder.path)


def export(run: RunContext, checkpoint: str | None) -> str:
    """Writes the SavedModel, and returns its path: that of the copy, if `export_dir` has one."""
    folder, base = run.folder.file(EXPORT), run.settings.export_dir
    path = run.estimator.export_saved_model(folder, None, checkpoint)
    if not run.settings.eval_only:
        run.on_chief(lambda: run.folder.keep_only_export(path))
    if base and os.path.abspath(base) != os.path.abspath(folder):
        path = run.on_chief(lambda: saved_model.copy(path, base))
    _log.info("The SavedModel is in %s", path)
    return path


def _per_class(
    run: RunContext, evaluator: Evaluator, evaluation: Evaluation | None, checkpoint: str | None
) -> dict[str, str]:
    """The files about each class. It repeats the evaluation if another has come since."""
    classes, input_fn = run.experiment.classes, run.experiment.eval_input_fn
    if not (classes and evaluation and input_fn):
        return {}
    about = per_class.subject(run.data.evaluation, evaluation)
    if evaluation is not evaluator.last:
        details = run.folder.file(per_class.DETAILS)
        if run.on_chief(lambda: per_class.is_about(details, about)):
            return {}
        run.estimator.evaluate(input_fn, run.settings.max_eval_steps, None, checkpoint)
    if not (records := run.estimator.evaluation_records):
        return {}
    if not run.settings.use_synthetic_data:
        per_class.warn_if_poor(classes.names, records)
    return per_class.outputs(classes, records, about)
