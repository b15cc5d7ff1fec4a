"""Writes TensorBoard events: training's in the run folder, and evaluation's in its eval/."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorboard.plugins.hparams.summary_v2 import hparams

from official.utils import files
from official.utils.logs.logger import surviving_failure
from official.utils.training.hooks import Hook, Pace, RunInfo, StepReport


def flat_settings(settings: Mapping[str, Any]) -> dict[str, bool | float | str]:
    """The settings as numbers and texts, with no credentials. Lists and None become JSON."""

    def flat(value: Any) -> bool | float | str:
        if isinstance(value, bool | int | float | str):
            return files.without_credentials(value) if isinstance(value, str) else value
        try:
            return files.to_json(value, is_record=True)
        except TypeError:  # an Estimator's params may hold any object
            return type(value).__name__

    return {str(name): flat(value) for name, value in settings.items()}


class CurveHook(Hook):
    """Hands `write` the values of every so many steps, of the last step and of each evaluation."""

    def __init__(self, every_n_steps: int | None) -> None:
        self.every_n_steps = every_n_steps
        self._failed: set[str] = set()
        self._last_step, self._last_pace = 0, Pace()

    def after_step(self, report: StepReport) -> None:
        if not self.every_n_steps or report.step == self._last_step:
            return
        pace = report.pace
        rate = (pace - self._last_pace).examples_per_sec
        self._last_step, self._last_pace = report.step, pace
        self.write(
            "train", report.step, report.values | ({"examples_per_sec": rate} if rate else {})
        )

    def after_evaluation(self, results: Mapping[str, float]) -> None:
        scalars = {name: value for name, value in results.items() if name != "global_step"}
        self.write("eval", int(results["global_step"]), scalars)

    def end(self, report: StepReport | None) -> None:
        if report:
            self.after_step(report)

    def write(self, part: str, step: int, scalars: Mapping[str, float]) -> None:
        raise NotImplementedError


class SummaryHook(CurveHook):
    """Writes the curves for TensorBoard, and the settings for its table of hyperparameters."""

    def __init__(self, model_dir: str, every_n_steps: int | None) -> None:
        super().__init__(every_n_steps)
        self._model_dir = model_dir
        self._settings: Mapping[str, Any] = {}
        self._writers: dict[str, tf.summary.SummaryWriter] = {}

    def begin(self, run: RunInfo) -> None:
        self._settings = run.settings

    def end(self, report: StepReport | None) -> None:
        super().end(report)
        while self._writers:
            folder, writer = self._writers.popitem()
            with surviving_failure(folder, self._failed), files.writing(folder):
                writer.close()

    def write(self, part: str, step: int, scalars: Mapping[str, float]) -> None:
        folder = self._model_dir if part == "train" else files.join(self._model_dir, part)
        with surviving_failure(folder, self._failed), files.writing(folder):
            if is_new := folder not in self._writers:
                self._writers[folder] = tf.summary.create_file_writer(folder)
            with self._writers[folder].as_default(step):
                if is_new and part == "train" and self._settings:
                    hparams(flat_settings(self._settings), files.without_credentials(folder))
                for name, value in scalars.items():
                    tf.summary.scalar(name, value)
            self._writers[folder].flush()
