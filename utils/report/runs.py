"""Reads what a report shows from a run folder, finished or not."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from official.utils import files, run_record
from official.utils.logs import per_class
from official.utils.run import references
from official.utils.run.records.history import Evaluation, metrics_of
from official.utils.run.records.run_folder import RunFolder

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


def read_run(path: str) -> Run:
    folder, record = RunFolder(path), run_record.require(path)
    result = folder.read(run_record.RESULT) or {}
    evaluation = evaluation_curves(folder.evaluations(math.inf) or result.get("evaluations", []))
    dataset, reference = record.dataset, references.matching(folder)
    curves, classes = _training_curves(path), folder.read(per_class.DETAILS) or {}
    return Run(path, dataset, record.settings, result, curves, evaluation, classes, reference)


def evaluation_curves(evaluations: Iterable[Evaluation]) -> Curves:
    curves: Curves = defaultdict(dict)
    for each in evaluations:
        for name in sorted(metrics_of(each)):
            curves[name][each["global_step"]] = math.nan if each[name] is None else each[name]
    return dict(curves)


def _training_curves(path: str) -> Curves:
    """Where a resumed run went over steps again, the later file wins."""
    curves: Curves = defaultdict(dict)
    for name in files.list_dir(path):
        if name.startswith("events.out.tfevents."):
            with contextlib.suppress(tf.errors.DataLossError):  # cut short by a kill
                for record in tf.data.TFRecordDataset(files.join(path, name)):
                    event = tf.compat.v1.Event.FromString(record.numpy())
                    for value in event.summary.value:
                        if value.metadata.plugin_data.plugin_name == "scalars":
                            curves[value.tag][event.step] = float(tf.make_ndarray(value.tensor))
    return dict(curves)
