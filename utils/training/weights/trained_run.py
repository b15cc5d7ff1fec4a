"""The one way to open a trained run: for predict, export, warm starts, teachers and eval_only."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from official.utils import files, run_record, shipped_weights
from official.utils.errors import InputError
from official.utils.flags.settings import Settings
from official.utils.run_record import BEST, CHECKPOINTS, EXPORT, RESULT, RunRecord
from official.utils.training.weights import checkpoints
from official.utils.training.weights.checkpoints import Values

_log = logging.getLogger(__name__)

MODEL_CODE = "model_code.json"


@dataclass(frozen=True)
class TrainedRun:
    """A run folder, opened for reading. It needs nothing outside that folder."""

    path: str
    record: RunRecord
    named_checkpoint: str | None = None
    """The checkpoint, if the user named one inside the folder."""

    @classmethod
    def find(cls, source: str | None) -> "TrainedRun | None":
        """The run of a folder, a `zoo:` name, a checkpoint or an export. None for anything else."""
        path = shipped_weights.locate(source) if source else ""
        if not (path and (folder := run_record.folder_of(path))):
            return None
        is_export = EXPORT in path.removeprefix(folder).split("/")
        return cls(
            folder, run_record.require(folder), None if path == folder or is_export else path
        )

    @classmethod
    def open(cls, source: str, role: str = "", mains: Collection[str] = ()) -> "TrainedRun":
        """Like `find`, but there must be a run.

        Args:
            source: where the run is.
            role: the setting that names it, for messages.
            mains: for a caller that rebuilds the network from the run's settings, the modules of
                the recipes that it can do that for. A run of the user's own code is then refused.
        """
        name = f"{role} {source}".strip()
        if (run := cls.find(source)) is None:
            raise InputError(f"{name} is not a run folder")
        if mains:
            run.refuse_other_mains(role, *mains, even_own=True)
        if mains and run.own_functions:
            raise InputError(
                f"{name} was trained with your own {', '.join(run.own_functions)}, so its network "
                "cannot be rebuilt from its settings"
            )
        return run

    @classmethod
    def resumed_by(cls, settings: Settings) -> "TrainedRun | None":
        """The run in `model_dir` that these settings go on with or evaluate, if there is one."""
        folder = settings.model_dir
        record = (
            not settings.clean and run_record.has_checkpoint(folder) and run_record.read(folder)
        )
        return cls(folder, record) if record else None

    @property
    def settings(self) -> dict[str, Any]:
        """The run's settings as they are stored. `Settings.from_run` makes an object of them."""
        return self.record.settings

    @property
    def own_functions(self) -> list[str]:
        """The user's functions that took the place of ours in the model, if any did."""
        return list(self._read(MODEL_CODE).get("own_functions", ()))

    def refuse_other_mains(self, role: str, *mains: str, even_own: bool = False) -> None:
        """Refuses a run of any main but these. A user's own recipe passes, unless `even_own`."""
        is_ours = self.record.recipe in run_record.RECIPES
        if self.record.recipe not in mains and (is_ours or even_own):
            name, wanted = f"{role} {self.path}".strip(), " or ".join(mains)
            advice = (
                ". If it has that main's network, evaluate it there with "
                "--pretrained_model_checkpoint_path, --eval_only and a new --model_dir, and use "
                "that folder"
            )
            fault = f"{name} was written by {self.record.author}, and not by {wanted}"
            raise InputError(fault + advice * even_own)

    def file(self, name: str) -> str:
        return files.join(self.path, name)

    @property
    def stands_for_best(self) -> bool:
        """Whether the run's weights are those in best/, and not its last.

        That holds as `ends_with_best` says, and for a run that only evaluated others' weights.
        """
        if self._only_evaluated:
            return True
        has_best = bool(checkpoints.Checkpoints(self.file(BEST)).steps())
        return has_best and self.ends_with_best(
            self.settings, self._read(RESULT).get("stop_reason")
        )

    @staticmethod
    def ends_with_best(settings: Mapping[str, Any], stop_reason: str | None) -> bool:
        """Whether a run that has trained stands for its best weights."""
        return stop_reason == "patience" or bool(settings.get("keep_best"))

    @property
    def borrows_weights(self) -> bool:
        """Whether it only evaluated its initial weights, and has no copy of them."""
        return self._only_evaluated and not checkpoints.Checkpoints(self.file(BEST)).steps()

    @property
    def _only_evaluated(self) -> bool:
        return bool(self.settings.get("eval_only")) and not run_record.has_checkpoint(self.path)

    @property
    def checkpoint(self) -> str:
        """Where its weights are. These are the ones that it exports."""
        folder = self.file(BEST if self.stands_for_best else CHECKPOINTS)
        if not (self.named_checkpoint or checkpoints.Checkpoints(folder).steps()):
            raise InputError(f"{self.path} has no weights: {folder} holds no checkpoint")
        return self.named_checkpoint or folder

    def weights(self) -> Values:
        """Those weights, by "network/layer/weight"."""
        return checkpoints.inference_weights(checkpoints.load(self.checkpoint)[1])

    def saved_model(self) -> str:
        """The path of its newest export."""
        advice = "finish the run, or rerun it with --eval_only, to export its newest checkpoint"
        numbers = sorted(filter(str.isdecimal, files.list_dir(self.file(EXPORT))), key=int)
        paths = (files.join(self.file(EXPORT), each) for each in reversed(numbers))
        if not (newest := next(filter(is_saved_model, paths), None)):
            raise InputError(f"{self.path} has no exported model yet: {advice}")
        if "export" not in self._read(RESULT):
            _log.warning("%s has trained on since this export: %s", self.path, advice)
        return newest

    def _read(self, name: str) -> dict[str, Any]:
        return dict(files.read_json(self.file(name))) if files.exists(self.file(name)) else {}


def checkpoint_of(source: str) -> str:
    """What `checkpoints.load` is to read for a run. Any other source is returned as it is."""
    run = TrainedRun.find(source)
    return run.checkpoint if run else source


def is_saved_model(path: str) -> bool:
    return files.exists(files.join(path, "saved_model.pb"))
