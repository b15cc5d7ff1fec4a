"""A run folder's files, which docs/run-folder.md lists, and the settings that it is bound to."""

import dataclasses
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from official.utils import files, hub_files, shipped_weights, stored_records
from official.utils.data import identity
from official.utils.errors import InputError
from official.utils.flags.settings import Scope, Settings
from official.utils.training import checkpoints

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SETTINGS = stored_records.RUN_RECORD
EVALUATIONS = "evaluations.json"
RESULT = "result.json"
EXPORT = "export"

_EVENTS = r"events\.out\.tfevents\..*"
_PICTURES = "eval/pictures"
_OWN_ENTRIES = {
    checkpoints.FOLDER: checkpoints.OWN_FILE.pattern,
    checkpoints.BEST_FOLDER: checkpoints.OWN_FILE.pattern,
    EXPORT: r"\d+(\.tmp)?",
    _PICTURES: _EVENTS,
    "eval": _EVENTS,
    "plugins/profile": r"[\d_]+",
    "plugins": "(?!)",
    "": rf"{_EVENTS}|(metric|benchmark_run)\.log|(evaluations|result)\.json(\.tmp)?",
}
_SOURCE = "pretrained_model_checkpoint_path"
_NOT_WORTH_MENTIONING = {"clean", "eval_only", "model_dir", "allow_changed_data", _SOURCE}


def folder_of(path: str) -> str | None:
    """The run folder that a folder or a checkpoint belongs to."""
    for _ in range(3):
        if stored_records.is_run_folder(path):
            return path
        path = os.path.dirname(path.rstrip("/"))
    return None


def settings_beside(path: str) -> dict[str, Any]:
    """The settings of that run; none if there is no run."""
    folder = folder_of(path)
    record = None if folder is None else RunFolder(folder).record()
    return dict(record["settings"]) if record else {}


def _place(path: str) -> str:
    return path.rstrip("/") if "://" in path else os.path.realpath(shipped_weights.locate(path))


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.checkpoints = checkpoints.Checkpoints(self.file(checkpoints.FOLDER))
        self.best = checkpoints.Checkpoints(self.file(checkpoints.BEST_FOLDER), keep=1)

    def file(self, name: str) -> str:
        return files.join(self.path, name)

    def record(self) -> dict[str, Any] | None:
        """settings.json: `format_version`, `dataset`, `settings`, `data`, `files` and `outputs`."""
        return stored_records.read_record(
            self.file(SETTINGS),
            newest_format=FORMAT_VERSION,
            writer="a run",
            fields={"settings": dict},
        )

    def data(self) -> dict[str, Any]:
        """What settings.json says of the run's data and pretrained weights, if anything."""
        return dict((self.record() or {}).get("data", {}))

    def update_data(self, **changes: Any) -> None:
        if (record := self.record()) and self.data() | changes != self.data():
            self.write(SETTINGS, record | {"data": self.data() | changes})

    def has_source(self, name: str, path: str) -> bool:
        """Whether `path` is the place that the run's setting `name` had, or has its content."""
        before = (self.record() or {}).get("settings", {}).get(name)
        if not before or _place(before) == _place(path):
            return bool(before)
        recorded = self.data().get("sources", {}).get(name)
        return recorded is not None and recorded == identity.of_source(path)

    def read(self, name: str) -> Any:
        return files.read_json(self.file(name)) if files.exists(self.file(name)) else None

    def write(self, name: str, value: Any) -> None:
        files.write_json(self.file(name), value)

    def evaluations(self, up_to_step: float) -> list[Any]:
        """Later ones belong to checkpoints that were lost, and will be made again."""
        try:
            return [e for e in self.read(EVALUATIONS) or [] if e["global_step"] <= up_to_step]
        except (KeyError, TypeError):
            raise InputError(f"{self.file(EVALUATIONS)} is not a list of evaluations") from None

    def has_trained(self) -> bool:
        """Whether a main has left a checkpoint here."""
        return bool(self.record() and self.checkpoints.steps())

    def stopped_on_patience(self) -> bool:
        return bool(self.record()) and (self.read(RESULT) or {}).get("stop_reason") == "patience"

    def stored_settings(self, cls: type[Settings], *scopes: Scope) -> dict[str, Any]:
        """The recorded values of those fields of `cls` that have one of these scopes."""
        record, described = self.record(), cls.describe()
        return {
            name: value
            for name, value in (record["settings"] if record else {}).items()
            if name in described and described[name].scope in scopes and name not in cls.refused
        }

    def as_started(self, settings: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """`defaults`, but with the values that a run in this folder has trained with, if any."""
        stored = (self.record() or {})["settings"] if self.has_trained() else {}
        if settings.clean or not stored:
            return dict(defaults)
        return {name: stored.get(name, getattr(type(settings), name)) for name in defaults}

    def require_same(self, settings: Settings, dataset: str | None, *, training: bool) -> None:
        """Refuses settings that would change what the checkpoints mean."""
        record = self.record()
        if record is None or not self.checkpoints.steps():
            return
        scopes = [Scope.MODEL, Scope.TRAINING] if training else [Scope.MODEL]
        differences = self._differences(settings, *scopes)
        # A main compares the training data itself, and says more about it than its size.
        if dataset and ("train" in self.data() or getattr(settings, "allow_changed_data", False)):
            differences = [
                each for each in differences if not each.startswith("num_train_examples ")
            ]
        # It may be left out, but new initial weights would be ignored in favour of the checkpoint.
        source, before = (each.get(_SOURCE) for each in (settings.as_dict(), record["settings"]))
        if source and not (self._is_newest(source) or self.has_source(_SOURCE, source)):
            differences.append(f"{_SOURCE} is {source}, was {before}")
        if dataset not in (None, record.get("dataset")):
            differences.insert(0, f"the dataset is {dataset}, was {record.get('dataset')}")
        if differences:
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(differences)}. "
                "Use another --model_dir, or --clean to start again"
            )

    def bind(self, settings: Settings, dataset: str, texts: Mapping[str, str] = {}) -> None:
        """`texts` are the recipe's own files. They are listed, so that a clean finds them."""
        if changes := self._differences(settings, Scope.FREE):
            _log.info("Changed since the last start: %s", "; ".join(changes))
        values, earlier = settings.as_dict(), self.record()
        paths = {k: values[k] for k in getattr(settings, "source_paths", ()) if values[k]}
        values |= {name: shipped_weights.name_of(path) for name, path in paths.items()}
        if earlier and self.checkpoints.steps():  # where the weights came from cannot change
            values[_SOURCE] = earlier["settings"].get(_SOURCE)
            self.write_record(values, dataset, texts)
        else:
            sources = {name: identity.of_source(path) for name, path in paths.items()}
            self.write_record(values, dataset, texts)
            self.update_data(sources=sources)
            if commits := hub_files.commits_of(paths.values()):
                self.update_data(hub_commits=commits)

    def write_record(
        self, values: Mapping[str, Any], dataset: str, texts: Mapping[str, str] = {}
    ) -> None:
        """Writes settings.json, and then the recipe's own files, which it lists."""
        record = {"format_version": FORMAT_VERSION, "dataset": dataset, "settings": values}
        listed = {key: names for key in ("files", "outputs") if (names := self._listed(key))}
        self.write(SETTINGS, record | listed | ({"data": self.data()} if self.data() else {}))
        self._write_listed("files", texts)

    def write_outputs(self, texts: Mapping[str, str | bytes]) -> None:
        self._write_listed("outputs", texts)

    def write_picture(self, stem: str, step: int, image: np.ndarray) -> None:
        self._write_listed("files", {f"{stem}_{step:05d}.png": tf.io.encode_png(image).numpy()})
        with files.writing(self.file(_PICTURES)):
            writer = tf.summary.create_file_writer(self.file(_PICTURES))
            with writer.as_default(step):
                tf.summary.image(stem, image[None])
            writer.close()

    def pictures(self, stem: str) -> list[str]:
        """The files that are named as `write_picture` names them."""
        folder = os.path.dirname(stem)
        names = (os.path.join(folder, name) for name in files.list_dir(self.file(folder)))
        return [name for name in names if re.fullmatch(rf"{re.escape(stem)}_\d+\.png", name)]

    def withdraw_result(self) -> None:
        """Once training goes on, result.json and the outputs no longer hold."""
        if self.record():
            for name in (RESULT, *self._listed("outputs")):
                files.remove(self.file(name))

    def require_ours(self, names: Iterable[str] = ()) -> None:
        """Refuses a folder in which a run, writing `names` too, would overwrite others' files."""
        known = {*self._listed("files"), *self._listed("outputs")}
        for name in (*names, *(() if self.record() else (RESULT, EVALUATIONS))):
            if name not in known and files.exists(self.file(name)):
                raise InputError(f"{self.file(name)} belongs to no run; use another folder")
        if self.record() is None:
            if exports := self._own_entries(EXPORT):
                raise InputError(f"{exports[0]} belongs to no run; use another folder")
            for store in (self.checkpoints, self.best):  # the Estimator writes no settings.json
                for path in map(store.path, store.steps()[:1]):
                    try:
                        checkpoints.read(path)
                    except InputError:
                        raise InputError(f"{path} belongs to no run; use another folder") from None

    def clean(self) -> None:
        """Removes what a run wrote. The settings go last, so that a clean can be repeated."""
        if not (self.record() or self.checkpoints.steps()):
            return  # any logs here are somebody else's
        with files.writing(self.path):
            for folder in _OWN_ENTRIES:
                for path in self._own_entries(folder):
                    files.remove(path)
                if folder and files.is_dir(path := self.file(folder)) and not files.list_dir(path):
                    files.remove(path)
            for name in (*self._listed("files"), *self._listed("outputs")):
                files.remove(self.file(name))
            files.remove(self.file(SETTINGS))

    def exports(self) -> list[str]:
        """The finished SavedModels, oldest first."""
        numbered = (path for path in self._own_entries(EXPORT) if path[-1].isdigit())
        return [path for path in numbered if files.exists(files.join(path, "saved_model.pb"))]

    def keep_only_export(self, kept: str) -> None:
        with files.writing(self.file(EXPORT)):
            for path in set(self._own_entries(EXPORT)) - {kept}:
                files.remove(path)

    def _listed(self, key: str) -> list[str]:
        """Plain names only, so that a record cannot have anything removed outside the folder."""
        names = (self.record() or {}).get(key, [])
        return [name for name in names if re.fullmatch(r"(\w+/)?\w[\w.-]*", name)]

    def _write_listed(self, key: str, texts: Mapping[str, str | bytes]) -> None:
        if texts:
            self.write(
                SETTINGS, (self.record() or {}) | {key: sorted({*self._listed(key), *texts})}
            )
        for name, text in texts.items():
            files.write_with_folders(self.file(name), text)

    def _is_newest(self, source: str) -> bool:
        """Whether initial weights from `source` are what this folder would resume from anyway."""
        newest = self.checkpoints.path(self.checkpoints.steps()[-1])
        own = (self.path, self.checkpoints.folder, newest, f"{newest}.index")
        return os.path.abspath(source) in map(os.path.abspath, own)

    def _own_entries(self, folder: str) -> list[str]:
        path = self.file(folder)
        names = (name for name in files.list_dir(path) if re.fullmatch(_OWN_ENTRIES[folder], name))
        return [files.join(path, name) for name in names]

    def _differences(self, settings: Settings, *scopes: Scope) -> list[str]:
        now = json.loads(files.to_json(settings.as_dict()))
        cls, record = type(settings), self.record()
        sources = getattr(cls, "source_paths", ())
        # A setting that is newer than the run was at its default, which is the old behaviour.
        newer = {
            name: json.loads(files.to_json(getattr(cls, name, None)))
            for name, about in cls.describe().items()
            if record and about.scope in scopes and about.flag and name not in record["settings"]
        }
        stored = self.stored_settings(cls, *scopes)
        # Likewise for a field of a setting that is a dataclass.
        nested = {
            k: v for k, v in stored.items() if v and dataclasses.is_dataclass(getattr(settings, k))
        }
        stored |= json.loads(files.to_json(cls.converted(nested)))
        return [
            f"{name} is {now[name]!s:.60}, was {before!s:.60}"
            for name, before in (stored | newer).items()
            if now[name] != before and name not in _NOT_WORTH_MENTIONING
            if not (name in sources and now[name] and self.has_source(name, now[name]))
        ]
