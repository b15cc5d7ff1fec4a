"""A run folder's files, which docs/run-folder.md lists, and the settings that it is bound to."""

import dataclasses
import json
import logging
import os
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

import official
from official.utils import files, hub_files, run_record, shipped_weights
from official.utils.data import identity
from official.utils.errors import InputError
from official.utils.flags.fields import Scope
from official.utils.flags.settings import Settings
from official.utils.run_record import BEST, CHECKPOINTS, EXPORT, RESULT, RUN_RECORD, RunRecord
from official.utils.training.weights import checkpoints

_log = logging.getLogger(__name__)

EVALUATIONS = "evaluations.json"

_EVENTS = r"events\.out\.tfevents\..*"
_SAMPLES, _EVAL_SETS = "eval/pictures", "eval/sets"
_OWN_ENTRIES = {
    CHECKPOINTS: checkpoints.OWN_FILE.pattern,
    BEST: checkpoints.OWN_FILE.pattern,
    EXPORT: r"\d+(\.tmp)?",
    _SAMPLES: _EVENTS,
    _EVAL_SETS: "(?!)",
    "eval": _EVENTS,
    "plugins/profile": r"[\d_]+",
    "plugins": "(?!)",
    "": rf"{_EVENTS}|(metric|benchmark_run)\.log"
    r"|(evaluations|result|model_code|trackers)\.json(\.tmp)?",
}
_SOURCE = "pretrained_model_checkpoint_path"
_NOT_WORTH_MENTIONING = {"clean", "eval_only", "model_dir", "allow_changed_data", _SOURCE}
_OF_LENGTH = (
    *("train_epochs", "train_steps", "epochs_between_evals", "steps_per_eval"),
    *("stop_threshold", "patience"),
)
"""These may change when a run resumes, but a later release's defaults must not change them."""


class RunFolder:
    """The folder that a run writes. To read a trained run's weights, use `TrainedRun`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.checkpoints = checkpoints.Checkpoints(self.file(CHECKPOINTS))
        self.best = checkpoints.Checkpoints(self.file(BEST), keep=1)

    def file(self, name: str) -> str:
        return files.join(self.path, name)

    def record(self) -> RunRecord | None:
        return run_record.read(self.path)

    def data(self) -> dict[str, Any]:
        """What settings.json says of the run's data and pretrained weights, if anything."""
        return record.data if (record := self.record()) else {}

    def update_data(self, **changes: Any) -> None:
        if (record := self.record()) and record.data | changes != record.data:
            dataclasses.replace(record, data=record.data | changes).write(self.path)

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

    def resumed_record(self) -> RunRecord | None:
        """The record, if a main has left a checkpoint here."""
        return self.record() if self.checkpoints.steps() else None

    def require_same(self, settings: Settings, dataset: str | None, *, training: bool) -> None:
        """Refuses settings that would change what the checkpoints mean.

        A main gives its `dataset`. It compares the training data itself, and not only its size.
        """
        if (record := self.resumed_record()) is None:
            return
        scopes = [Scope.MODEL, Scope.TRAINING] if training else [Scope.MODEL]
        differences = _differences(record, settings, *scopes)
        if dataset:
            differences.pop("num_train_examples", None)
        # It may be left out, but new initial weights would be ignored in favour of the checkpoint.
        source = settings.as_dict().get(_SOURCE)
        if source and not (self._is_newest(source) or has_source(record, _SOURCE, source)):
            differences[_SOURCE] = f"{_SOURCE} is {source}, was {record.settings.get(_SOURCE)}"
        if dataset not in (None, record.dataset):
            differences = {"": f"the dataset is {dataset}, was {record.dataset}"} | differences
        if differences:
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(differences.values())}. "
                "Use another --model_dir, or --clean to start again"
            )

    def bind(
        self,
        main: str,
        settings: Settings,
        dataset: str,
        texts: Mapping[str, str],
        replaced: Iterable[str] = (),
    ) -> None:
        """Records that the recipe in the module `main` runs here, and writes its own `texts`.

        `replaced` names the settings whose choice the user's code makes, unless they were given.
        """
        earlier, values = self.record(), settings.as_dict()
        if earlier and (changes := _differences(earlier, settings, Scope.FREE)):
            _log.info("Changed since the last start: %s", "; ".join(changes.values()))
        paths = {name: values[name] for name in settings.source_paths if values[name]}
        values |= {name: shipped_weights.name_of(path) for name, path in paths.items()}
        values |= dict.fromkeys(values.keys() & {*replaced} - settings.given, run_record.OWN_CODE)
        data: dict[str, Any] = {}
        if resumed := self.resumed_record():  # where the weights came from cannot change
            values[_SOURCE], defaults = resumed.settings.get(_SOURCE), resumed.defaults
        else:
            usual = settings.defaults() | settings.recipe_values(settings.recipe)
            defaults = {name: usual[name] for name in _OF_LENGTH}
            data = {"sources": {name: identity.of_source(path) for name, path in paths.items()}}
            if commits := hub_files.commits_of(paths.values()):
                data["hub_commits"] = commits
        RunRecord(
            recipe=main,
            version=official.__version__,
            dataset=dataset,
            settings=values,
            given=sorted(name for name in settings.given if settings.describe()[name].flag),
            defaults=defaults,
            data=self.data() | data,
            files=self._listed("files"),
            outputs=self._listed("outputs"),
        ).write(self.path)
        self.write_files(texts)

    def write_files(self, texts: Mapping[str, str | bytes]) -> None:
        """Writes a recipe's own files. The record lists them, so that a clean finds them."""
        self._write_listed("files", texts)

    def write_outputs(self, texts: Mapping[str, str | bytes]) -> None:
        self._write_listed("outputs", texts)

    def write_sample(self, stem: str, step: int, sample: np.ndarray | str) -> None:
        """Saves a picture or a text that was made at an evaluation, and gives it to TensorBoard."""
        if isinstance(sample, str):
            self.write_files({f"{stem}_{step:05d}.txt": sample})
            summarize, shown = tf.summary.text, textwrap.indent(sample, "    ")  # not as Markdown
        else:
            self.write_files({f"{stem}_{step:05d}.png": tf.io.encode_png(sample).numpy()})
            summarize, shown = tf.summary.image, tf.constant(sample[None])
        with files.writing(self.file(_SAMPLES)):
            writer = tf.summary.create_file_writer(self.file(_SAMPLES))
            with writer.as_default(step):
                summarize(stem, shown)
            writer.close()

    def samples(self, stem: str, extension: str) -> list[str]:
        """The files that are named as `write_sample` names them."""
        folder = os.path.dirname(stem)
        names = (os.path.join(folder, name) for name in files.list_dir(self.file(folder)))
        return [
            name for name in names if re.fullmatch(rf"{re.escape(stem)}_\d+\.{extension}", name)
        ]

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
            sets = [f"{_EVAL_SETS}/{name}" for name in files.list_dir(self.file(_EVAL_SETS))]
            for folder in (*sets, *_OWN_ENTRIES):
                for path in self._own_entries(folder):
                    files.remove(path)
                if folder and files.is_dir(path := self.file(folder)) and not files.list_dir(path):
                    files.remove(path)
            for name in (*self._listed("files"), *self._listed("outputs")):
                files.remove(self.file(name))
            files.remove(self.file(RUN_RECORD))

    def keep_only_export(self, kept: str) -> None:
        with files.writing(self.file(EXPORT)):
            for path in set(self._own_entries(EXPORT)) - {kept}:
                files.remove(path)

    def _listed(self, key: str) -> list[str]:
        """Plain names only, so that a record cannot have anything removed outside the folder."""
        names = getattr(record, key) if (record := self.record()) else []
        return [name for name in names if re.fullmatch(r"(\w+/)?\w[\w.-]*", name)]

    def _write_listed(self, key: str, texts: Mapping[str, str | bytes]) -> None:
        if texts and (record := self.record()):
            listed: Any = {key: sorted({*self._listed(key), *texts})}
            dataclasses.replace(record, **listed).write(self.path)
        for name, text in texts.items():
            files.write_with_folders(self.file(name), text)

    def _is_newest(self, source: str) -> bool:
        """Whether initial weights from `source` are what this folder would resume from anyway."""
        newest = self.checkpoints.path(self.checkpoints.steps()[-1])
        own = (self.path, self.checkpoints.folder, newest, f"{newest}.index")
        return os.path.abspath(source) in map(os.path.abspath, own)

    def _own_entries(self, folder: str) -> list[str]:
        path = self.file(folder)
        own = re.compile(f"{_OWN_ENTRIES.get(folder, _EVENTS)}|{files.TEMPORARY.pattern}")
        return [files.join(path, name) for name in files.list_dir(path) if own.fullmatch(name)]


def has_source(record: RunRecord, name: str, path: str) -> bool:
    """Whether `path` is the place that the run's setting `name` had, or has the same content."""
    before = record.settings.get(name)
    if not before or _place(before) == _place(path):
        return bool(before)
    recorded = record.data.get("sources", {}).get(name)
    return recorded is not None and recorded == identity.of_source(path)


def _place(path: str) -> str:
    if "://" in path:
        return files.without_credentials(path).rstrip("/")
    return os.path.realpath(shipped_weights.locate(path))


def _differences(record: RunRecord, settings: Settings, *scopes: Scope) -> dict[str, str]:
    """By its name, a description of each setting of these scopes that the run had otherwise."""
    stored, described = settings.stored_in(record, *scopes), settings.describe()
    # Converting a setting that is a dataclass gives the fields that it has gained their defaults.
    nested = {k: v for k, v in stored.items() if v and dataclasses.is_dataclass(settings[k])}
    now, before = json.loads(
        files.to_json([settings.as_dict(), stored | settings.converted(nested)], is_record=True)
    )
    return {
        name: f"{name} is {now[name]!s:.60}, was {value!s:.60}"
        for name, value in before.items()
        if now[name] != value and name not in _NOT_WORTH_MENTIONING
        if name in record.settings or described[name].flag  # a newer fact has no default to go by
        if not (name in settings.source_paths and now[name] and has_source(record, name, now[name]))
    }
