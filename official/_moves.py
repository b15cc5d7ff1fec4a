"""Keeps the import path of every module that has moved since it was released."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

MOVES = {
    "official.resnet.compression.litert": "official.utils.export.litert",
    "official.utils.export.predict": "official.utils.commands.predict",
    "official.utils.flags.program": "official.utils.run.program",
    "official.utils.training.driver": "official.utils.run.driver",
    "official.utils.training.estimator": "official.utils.run.estimator",
    "official.utils.training.experiment": "official.utils.run.experiment",
    "official.utils.training.history": "official.utils.run.history",
    "official.utils.training.recipe": "official.utils.run.recipe",
    "official.utils.training.run_folder": "official.utils.run.run_folder",
    "official.utils.training.schedule_report": "official.utils.run.schedule_report",
    "official.utils.tuning.command": "official.utils.commands.tune",
    "official.utils.tuning.trial": "official.utils.commands.tune_trial",
}
"""Each module's present name, by the name under which it was released."""


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers an old name with the moved module itself, so that patching either patches both."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVES[module.__name__])

    def get_code(self, name: str) -> CodeType:
        """Lets `python -m` run a module under its old name."""
        spec: Any = importlib.util.find_spec(MOVES[name])
        return spec.loader.get_code(spec.name)


def moved_attributes(package: str) -> Callable[[str], ModuleType]:
    """A `__getattr__` for a package, so that `package.module` finds a module that has left it."""

    def find(name: str) -> ModuleType:
        if f"{package}.{name}" not in MOVES:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return find
