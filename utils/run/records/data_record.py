"""Binds a run folder to its data, so that no score or checkpoint is taken for another set's."""

import dataclasses
import json
import logging
import os
from typing import Any

from official.utils import files
from official.utils.data.identity import DataIdentity
from official.utils.data.images.encoded import some_of
from official.utils.errors import InputError
from official.utils.run.experiment import Experiment
from official.utils.run.records.history import Evaluation
from official.utils.run.records.run_folder import EVALUATIONS, RunFolder
from official.utils.training.weights.trained_run import TrainedRun

_log = logging.getLogger(__name__)


class DataRecord:
    """Compares an experiment's data with the `data` in a folder's settings.json, and updates it.

    Only the chief calls its methods.
    """

    def __init__(self, experiment: Experiment, folder: RunFolder) -> None:
        settings, name = experiment.params, experiment.dataset_name
        self._folder, self._settings = folder, settings
        self._initial_weights = settings.pretrained_model_checkpoint_path
        self._refits = settings.keep_best or bool(experiment.stages and settings.fit_head)
        size, count = settings.num_train_examples or 0, experiment.eval_examples or 0
        self.train = experiment.train_data or DataIdentity.of(name, size, size)
        self.evaluation = experiment.eval_data or DataIdentity.of(
            name, count, count, experiment.raw_examples
        )
        names = ("max_eval_steps", *settings.evaluation_settings)
        scoring = {k: settings[k] for k in names if k not in (*settings.source_paths, "id_column")}
        self.scored = dataclasses.asdict(self.evaluation) | {
            "settings": json.loads(files.to_json(scoring, is_record=True))
        }
        """The evaluation data, with the settings that decide what is scored and how."""

    def stored(self, key: str) -> Any:
        return self._folder.data().get(key)

    def _training_change(self) -> str | None:
        """Says how the training data differs from what the folder's checkpoints have learned."""
        before = self.stored("train")
        if not (before and self._folder.checkpoints.steps()) or _is_same(before, self.train):
            return None
        same_size = before["examples"] == self.train.examples
        how = "as many examples and other content" if same_size else "another size"
        return (
            f"{self._folder.path} was trained on {_identity(before)}, but the training data is now "
            f"{self.train}, with {how}"
        )

    def _class_change(self) -> str | None:
        """Names the classes that the training data has gained and lost."""
        if not (self._training_change() and (record := self._folder.record())):
            return None
        before, now = (
            each.get("class_ids") or each.get("label_names") or ()
            for each in (record.settings, self._settings.as_dict())
        )
        changes = [
            f"{verb} the class{'es' * (len(names) > 1)} {some_of(sorted(names))}"
            for verb, names in (("gained", {*now} - {*before}), ("lost", {*before} - {*now}))
            if names
        ]
        said = f"since {self._folder.path} was trained, its data has {' and '.join(changes)}"
        return said if changes else None

    @property
    def _new_run(self) -> str:
        return (
            f"To start a new run from this one, give --pretrained_model_checkpoint_path "
            f"{self._folder.path} and another --model_dir"
        )

    def calls_for_restart(self) -> bool:
        """Whether the data has changed under a run that fitted its head or chose its weights by it.

        More steps would mend neither, so with `allow_changed_data` such a run starts again.
        """
        if not (self._refits and self._folder.checkpoints.steps()):
            return False
        change = self._class_change() or self._training_change()
        if not change and self._settings.keep_best and self.evaluation_changed():
            change = f"{self._folder.path} chose its weights by another evaluation than this one"
        if not change:
            return False
        source = TrainedRun.find(self._initial_weights)
        is_own = source and os.path.realpath(source.path) == os.path.realpath(self._folder.path)
        if is_own or not (self._initial_weights or self._was_built_pretrained()):
            raise InputError(f"{change}. {self._new_run}")
        if not self._settings.allow_changed_data:
            raise InputError(
                f"{change}. To fit the model again, with the same examples held out, repeat the "
                f"command with --allow_changed_data, which replaces this run. {self._new_run}"
            )
        _log.warning("%s. The model is fitted again, and replaces the old one", change)
        return True

    def _was_built_pretrained(self) -> bool:
        """Whether the run named no initial weights, since its network comes with some."""
        record = self._folder.record()
        return not (record and record.settings.get("pretrained_model_checkpoint_path"))

    def require_same_classes(self) -> None:
        if change := self._class_change():
            raise InputError(f"{change}. {self._new_run}")

    def require_same_training(self) -> None:
        """Refuses to resume on other training data, unless `allow_changed_data` is given."""
        if not (change := self._training_change()):
            return
        if not self._settings.allow_changed_data:
            cure = "Give --allow_changed_data to go on regardless, or use another --model_dir"
            raise InputError(f"{change}. {cure}")
        _log.warning("%s", change)

    def require_nothing_to_learn(self) -> None:
        """Refuses new training data for a run that has no step left in which to learn from it."""
        if self._training_change():
            raise InputError(
                f"{self._folder.path} has finished, and would learn nothing from the new data. "
                f"Make it longer, as with --train_epochs. {self._new_run}"
            )

    def evaluation_changed(self) -> bool:
        """Whether the stored evaluations are of other data, or were scored in another way."""
        before = self.stored("evaluation")
        return bool(before) and not (_is_same(before, self.evaluation) and not self._rescored())

    def _rescored(self) -> list[str]:
        """Describes each setting of the evaluation that differs from the stored one."""
        before, now = self.stored("evaluation").get("settings", {}), self.scored["settings"]
        return [f"{name} {value}" for name, value in before.items() if now.get(name) != value]

    def set_aside(self, evaluations: list[Evaluation]) -> None:
        """Moves evaluations of other data out of the way. A kill in between loses none."""
        before = self.stored("evaluation")
        _log.warning(
            "the earlier scores are of %s. This run is evaluated afresh on %s, and its best score "
            "and patience start again",
            ", with ".join([str(_identity(before)), *self._rescored()]),
            self.evaluation,
        )
        earlier = [*(self.stored("earlier_evaluations") or ())]
        earlier.append({"data": before, "evaluations": evaluations})
        self._folder.update_data(earlier_evaluations=earlier)
        self._folder.write(EVALUATIONS, [])

    def note_evaluation(self) -> None:
        self._folder.update_data(evaluation=self.scored)

    def note_training(self, step: int) -> None:
        """Records the data that training uses from `step` on, and keeps any that it replaces."""
        before, earlier = self.stored("train"), self.stored("earlier_train") or []
        if step and before and not _is_same(before, self.train):
            earlier = [*earlier, before | {"until_step": step}]
        self._folder.update_data(
            train=dataclasses.asdict(self.train), earlier_train=earlier if step else []
        )

    def for_result(self) -> dict[str, Any]:
        """result.json's `data`: what was trained on, and what its scores are about."""
        scored = self.stored("evaluation")
        return {"train": self.stored("train"), "evaluations": scored, "metrics": scored}


def _identity(stored: dict[str, Any]) -> DataIdentity:
    return DataIdentity(stored["origin"], stored["examples"], stored["digest"])


def _is_same(stored: dict[str, Any], now: DataIdentity) -> bool:
    """Compares the fingerprints, or whatever the record has in their place."""
    if stored["digest"]:
        return bool(stored["digest"] == now.digest)
    return stored["examples"] in (None, now.examples)
