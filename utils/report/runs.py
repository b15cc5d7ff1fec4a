"""Reads what a report shows from a run folder, finished or not."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorboard.plugins.hparams import metadata as hparams

from official.utils import files, run_record
from official.utils.logs import per_class
from official.utils.run import references
from official.utils.run.records.history import Evaluation, metrics_of
from official.utils.run.records.run_folder import RunFolder
from official.utils.sweep import jobs

Curves = dict[str, dict[int, float]]
"""Maps a metric's name to its value at each step."""


@dataclass(frozen=True)
class Run:
    name: str
    dataset: str
    settings: dict[str, Any]
    result: dict[str, Any]
    """The content of result.json. It is empty while the run goes on, or if it was killed."""
    training: Curves
    evaluation: Curves
    per_class: dict[str, Any] = field(default_factory=dict)
    """The content of per_class.json, for a classifier that has finished."""
    reference: references.Reference | None = None
    """Our own run with the same data and settings, if there is one."""

    def scored_on(self, key: str) -> str:
        """The data that result.json's `metrics`, or its `evaluations`, are about, if it says."""
        if data := self.result.get("data", {}).get(key):
            return f"{data['origin']} ({data['digest'][:8]})"
        later = self.result.get("eval_only", {}) if key == "metrics" else {}
        return str(later.get("data_dir") or "")


def of_sweep(path: str) -> list[str]:
    """Returns the folders of a sweep's runs that have begun. Any other folder has none."""
    groups = [files.join(path, name) for name in files.list_dir(path)]
    folders = [files.join(group, name) for group in groups for name in files.list_dir(group)]
    planned = [each for each in folders if files.exists(files.join(each, jobs.RECORD))]
    return [each for each in planned if RunFolder(each).record()]


def read_run(path: str) -> Run:
    folder = RunFolder(path)
    if folder.record() is None and folder.checkpoints.steps():
        return _estimators_run(folder)
    record = run_record.require(path)
    result = folder.read(run_record.RESULT) or {}
    evaluation = evaluation_curves(folder.evaluations(math.inf) or result.get("evaluations", []))
    dataset, reference = record.dataset, references.matching(folder)
    curves, classes = _read_events(path)[0], folder.read(per_class.DETAILS) or {}
    return Run(path, dataset, record.settings, result, curves, evaluation, classes, reference)


def evaluation_curves(evaluations: Iterable[Evaluation]) -> Curves:
    curves: Curves = defaultdict(dict)
    for each in evaluations:
        for name in sorted(metrics_of(each)):
            curves[name][each["global_step"]] = math.nan if each[name] is None else each[name]
    return dict(curves)


def _estimators_run(folder: RunFolder) -> Run:
    """An Estimator writes no settings.json or result.json, so its TensorBoard events serve."""
    training, settings = _read_events(folder.path)
    evaluation, step = _read_events(folder.file("eval"))[0], folder.checkpoints.steps()[-1]
    last = {name: curve[step] for name, curve in evaluation.items() if step in curve}
    result = {"stop_reason": "by an Estimator", "global_step": step, "metrics": metrics_of(last)}
    result["eval_examples"] = round(last.get("eval_examples", 0))
    curves: Any = metrics_of(evaluation)
    return Run(folder.path, "", settings, result, training, curves)


def _read_events(path: str) -> tuple[Curves, dict[str, Any]]:
    """Returns the curves and the settings. Where a resumed run repeats either, the later wins."""
    curves: Curves = defaultdict(dict)
    settings: dict[str, Any] = {}
    for name in files.list_dir(path):
        if name.startswith("events.out.tfevents."):
            with contextlib.suppress(tf.errors.DataLossError):  # cut short by a kill
                for record in tf.data.TFRecordDataset(files.join(path, name)):
                    event = tf.compat.v1.Event.FromString(record.numpy())
                    for value in event.summary.value:
                        plugin = value.metadata.plugin_data
                        if plugin.plugin_name == "scalars":
                            curves[value.tag][event.step] = float(tf.make_ndarray(value.tensor))
                        elif value.tag == hparams.SESSION_START_INFO_TAG:
                            stored = hparams.parse_session_start_info_plugin_data(plugin.content)
                            settings = {k: _setting(v) for k, v in stored.hparams.items()}
    return dict(curves), settings


def _setting(stored: Any) -> Any:
    """Undoes `flat_settings`, and TensorBoard's storing of whole numbers as floats."""
    value = getattr(stored, stored.WhichOneof("kind"))
    if isinstance(value, str) and value.startswith(("[", "{", "null")):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
