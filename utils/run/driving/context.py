"""What the parts of the driver share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from official.utils.flags.run_settings import RunSettings
from official.utils.run.estimator import Estimator
from official.utils.run.experiment import Experiment
from official.utils.run.records import run_folder
from official.utils.run.records.data_record import DataRecord
from official.utils.training.transfer import Stages


@dataclass
class RunContext:
    """An experiment, with the Estimator that runs it and the folder that it writes."""

    experiment: Experiment
    estimator: Estimator
    folder: run_folder.RunFolder
    data: DataRecord

    @property
    def settings(self) -> RunSettings:
        return self.experiment.params

    @property
    def calibrator(self) -> Stages | None:
        """What calibrates the best weights' probabilities, if the run does that."""
        stages = self.experiment.stages
        return stages if stages and self.settings.calibrate else None

    def on_chief(self, function: Callable[[], Any]) -> Any:
        return self.estimator.cluster.on_chief(function)
