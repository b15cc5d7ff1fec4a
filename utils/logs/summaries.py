"""Writes TensorBoard events: training's in the run folder, and evaluation's in its eval/."""

from collections.abc import Mapping

import tensorflow as tf

from official.utils import files
from official.utils.logs.logger import surviving_failure
from official.utils.training.hooks import Hook, Pace, StepReport


class SummaryHook(Hook):
    def __init__(self, model_dir: str, every_n_steps: int | None) -> None:
        self.every_n_steps = every_n_steps
        self._model_dir = model_dir
        self._failed: set[str] = set()
        self._writers: dict[str, tf.summary.SummaryWriter] = {}
        self._last_step, self._last_pace = 0, Pace()

    def after_step(self, report: StepReport) -> None:
        if not self.every_n_steps or report.step == self._last_step:
            return
        pace = report.pace
        rate = (pace - self._last_pace).examples_per_sec
        self._last_step, self._last_pace = report.step, pace
        scalars = report.values | ({"examples_per_sec": rate} if rate else {})
        self._write(self._model_dir, report.step, scalars)

    def after_evaluation(self, results: Mapping[str, float]) -> None:
        scalars = {name: value for name, value in results.items() if name != "global_step"}
        self._write(files.join(self._model_dir, "eval"), int(results["global_step"]), scalars)

    def end(self, report: StepReport | None) -> None:
        if report:
            self.after_step(report)
        while self._writers:
            folder, writer = self._writers.popitem()
            with surviving_failure(folder, self._failed), files.writing(folder):
                writer.close()

    def _write(self, folder: str, step: int, scalars: Mapping[str, float]) -> None:
        with surviving_failure(folder, self._failed), files.writing(folder):
            if folder not in self._writers:
                self._writers[folder] = tf.summary.create_file_writer(folder)
            with self._writers[folder].as_default(step):
                for name, value in scalars.items():
                    tf.summary.scalar(name, value)
            self._writers[folder].flush()
