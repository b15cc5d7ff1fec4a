"""The curves of our reference runs, which a run with the same data and settings is shown beside."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from official.utils import files, run_record
from official.utils.flags.fields import Scope
from official.utils.flags.settings import Settings
from official.utils.run.records.history import Evaluation
from official.utils.run.records.run_folder import RunFolder

FOLDER = Path(__file__).with_name("reference_runs")
_MAY_DIFFER = {"seed", "dtype", "loss_scale"}
"""These move a curve only by chance and by rounding."""
_ALSO_DECIDING = {"train_epochs", "train_steps", "pretrained_model_checkpoint_path"}
"""A run folder lets these change, but the schedule and the first weights follow them."""


@dataclass(frozen=True)
class Reference:
    """The evaluations of one of our runs, with all that decided them."""

    name: str
    seed: int
    dtype: str
    data: dict[str, Any]
    settings: dict[str, Any]
    evaluations: list[Evaluation]

    @classmethod
    def of_run(cls, name: str, folder: RunFolder, settings_class: type[Settings]) -> "Reference":
        """Takes the evaluations that a run folder has so far."""
        stored = settings_class.stored_in(run_record.require(folder.path))
        deciding = {key: stored[key] for key in deciding_settings(settings_class)}
        evaluations = folder.evaluations(float("inf"))
        return cls(name, stored["seed"], stored["dtype"], _data(folder), deciding, evaluations)

    def nearest(self, step: int) -> Evaluation | None:
        """The evaluation that is closest to `step`, or None if the curve ends before that."""
        if step > self.evaluations[-1]["global_step"]:
            return None
        return min(self.evaluations, key=lambda each: abs(each["global_step"] - step))

    def __str__(self) -> str:
        return f"{self.name} (seed {self.seed}, {self.dtype})"


def deciding_settings(settings_class: type[Settings]) -> list[str]:
    """The names of the settings that a run must share with a reference."""
    return [
        name
        for name, about in settings_class.describe().items()
        if about.scope != Scope.FREE or name in _ALSO_DECIDING
        if name not in _MAY_DIFFER and name not in settings_class.refused
    ]


def shipped() -> list[Reference]:
    """Every reference run of this release."""
    paths = sorted(FOLDER.glob("*.json"))
    return [Reference(**files.read_json(str(path))) for path in paths]


def matching(folder: RunFolder) -> Reference | None:
    """The reference that has a run's data and settings, if any has."""
    if folder.data().get("schedule_reshaped"):
        return None
    stored, data = run_record.require(folder.path).settings, _data(folder)
    for reference in shipped():
        if reference.data == data and reference.settings.items() <= stored.items():
            return reference
    return None


def _data(folder: RunFolder) -> dict[str, Any]:
    """The fingerprints of all that a run has trained on and of what it is scored on, and how."""
    data = folder.data()
    trained = [*data.get("earlier_train", ()), data.get("train") or {}]
    scored = data.get("evaluation") or {}
    return {
        "train": [each.get("digest") for each in trained],
        "evaluation": scored.get("digest"),
        "scoring": scored.get("settings"),
    }
