"""settings.json, in which a run folder says what made it. docs/run-folder.md has the format."""

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Any

from official.utils import files, run_migration, shipped_weights, stored_records
from official.utils.errors import InputError

FORMAT_VERSION = 2
RUN_RECORD = "settings.json"
RESULT, EXPORT = "result.json", "export"
CHECKPOINTS, BEST = "checkpoints", "best"
OWN_CODE = "(own code)"
"""Stands in settings.json for a choice, such as the optimizer, that the user's code made."""
CHECKPOINT_FILE = re.compile(r"ckpt-(\d+)\.(index|data-\d+-of-\d+)")
RECIPES = {
    "official.resnet.imagenet_main": "images",
    "official.resnet.cifar10_main": "images",
    "official.resnet.digits_main": "images",
    "official.mnist.mnist_main": "images",
    "official.bert.run_classifier": "texts",
    "official.bert.run_squad": "texts",
    "official.bert.run_pretraining": "texts",
    "official.qanet.qanet_main": "texts",
    "official.gan.dcgan_main": "images",
}
"""The module of each of our mains, with the kind of data that it is for."""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The content of settings.json, in the newest format."""

    recipe: str | None
    """The module of the recipe that made the run. It is only ever compared, and never imported."""
    version: str | None
    """The package's version. None if format 1 was migrated, whose `recipe` had to be inferred."""
    dataset: str
    settings: dict[str, Any]
    given: list[str] = field(default_factory=list)
    """The names of the settings that the user gave."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The defaults for the run's length and its stopping, as they were when it started."""
    data: dict[str, Any] = field(default_factory=dict)
    """The fingerprints of its data and of its pretrained weights."""
    files: list[str] = field(default_factory=list)
    """The recipe's own files in the folder, such as a vocabulary."""
    outputs: list[str] = field(default_factory=list)
    """The files that the run ended with, which are removed if training goes on."""

    def write(self, folder: str) -> None:
        content = {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)
        files.write_json(files.join(folder, RUN_RECORD), content)

    @property
    def author(self) -> str:
        """What messages call the recipe."""
        return self.recipe or "a recipe of your own"

    def require_made_by(self, main: str, folder: str) -> None:
        """Refuses a run that another recipe made than the one in the module `main`."""
        # A user's recipe may have had the settings from which one of ours was inferred.
        is_unknown = self.version is None and main not in run_migration.MAINS
        if self.recipe != main and not is_unknown:
            raise InputError(
                f"{folder} was written by {self.author}, and this is {main}. Open it with that "
                "recipe, or use another folder"
            )


def read(folder: str) -> RunRecord | None:
    """The record of a run folder of any released format, or None if the folder has none."""
    path, fields = files.join(folder, RUN_RECORD), {"settings": dict}
    content = stored_records.read_record(
        path, newest_format=FORMAT_VERSION, writer="a run", fields=fields
    )
    if content is None:
        return None
    if content.pop("format_version") == 1:
        content = run_migration.from_format_1(content, folder)
    try:
        return RunRecord(**content)
    except TypeError:
        raise InputError(f"{path} was not written by a run; use another folder") from None


def require(source: str) -> RunRecord:
    """The record of a run folder or of a `zoo:` name."""
    if (record := read(shipped_weights.locate(source))) is None:
        raise InputError(f"{source} is not a run folder: it has no {RUN_RECORD}")
    return record


def is_run_folder(path: str) -> bool:
    record = files.join(path, RUN_RECORD)
    return files.exists(record) and b"format_version" in files.read_bytes(record)


def folder_of(path: str) -> str | None:
    """The run folder that `path` is, or whose checkpoint or export it names."""
    outer = re.sub(rf"(^|/)({CHECKPOINTS}|{BEST}|{EXPORT})(/[^/]+)?/*$", "", path) or "."
    return next(filter(is_run_folder, (path, outer)), None)


def has_checkpoint(folder: str) -> bool:
    return any(map(CHECKPOINT_FILE.fullmatch, files.list_dir(files.join(folder, CHECKPOINTS))))
