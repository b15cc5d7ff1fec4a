"""Fingerprints a model's code, so that a run folder can tell when that code has changed.

A fingerprint covers the model_fn and its builders, and every function, class and constant that they
refer to. It is taken from the bytecode that runs, so comments and layout do not count.
"""

import dataclasses
import dis
import functools
import importlib
import inspect
import logging
import os
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import keras

import official
from official.utils import files
from official.utils.data import identity
from official.utils.errors import InputError
from official.utils.flags.settings import Settings
from official.utils.training.model_fn import ModelFn
from official.utils.training.weights.trained_run import MODEL_CODE

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelCode:
    """The content of model_code.json."""

    fingerprint: str | None
    """That of the user's own code in the model. None if the model has none."""
    own_functions: list[str]
    """The user's functions that serve as the model_fn or build its networks."""
    git_commit: str | None
    """The commit that the user's code was at, with `-dirty` if files had been edited since."""
    package_fingerprint: str
    """That of our own recipes and networks, which a user may edit in a clone."""
    version: str
    python: str
    augmentation: str | None = None
    """That of the user's functions that the training input was given. None if that is unknown."""

    @classmethod
    def of(cls, model_fn: ModelFn, params: Any, train_input_fn: Any = None) -> "ModelCode":
        function, networks_fn, optimizers_fn = model_fn.parts
        walk = _Walk()
        roots = [walk.describe((function, networks_fn))]
        own_functions = sorted(each.__name__ for each in walk.outermost)
        named = params.values_of(params.names_of_code) if isinstance(params, Settings) else {}
        for module, _, name in (str(each).rpartition(":") for each in named.values()):
            roots += [walk.describe(getattr(import_given(module), name))] if module else []
        roots.append(walk.describe(optimizers_fn))
        return cls(
            fingerprint=identity.digest(roots, sorted(walk.own)) if walk.own else None,
            own_functions=own_functions,
            git_commit=_git_commit(_file_of(walk.outermost[0])) if walk.outermost else None,
            package_fingerprint=identity.digest(sorted(walk.ours)),
            version=official.__version__,
            python=sys.implementation.cache_tag,
            augmentation=train_input_fn and _fingerprint_of_arguments(train_input_fn),
        )

    @classmethod
    def read(cls, folder: str) -> "ModelCode | None":
        """The code that a folder was last trained with, if it says."""
        path = files.join(folder, MODEL_CODE)
        try:
            return cls(**files.read_json(path)) if files.exists(path) else None
        except TypeError:
            raise InputError(f"{path} was not written by a run; use another folder") from None

    def write(self, folder: str) -> None:
        files.write_json(files.join(folder, MODEL_CODE), dataclasses.asdict(self))

    def require_own_functions_of(self, folder: str) -> None:
        """Refuses to stand for a run that had the user's own model, if this is our stock one."""
        before = self.read(folder)
        if before and before.own_functions and not self.own_functions:
            raise InputError(
                f"{folder} was trained with your own {', '.join(before.own_functions)}, and this "
                "model is without. Open it with the program that made it"
            )

    def compare_with(self, folder: str) -> bool:
        """Warns if the run in `folder` had other code, and returns whether it had."""
        self.require_own_functions_of(folder)
        if (before := self.read(folder)) is None:
            return False
        changed = self.fingerprint != before.fingerprint or (
            self.version == before.version
            and self.package_fingerprint != before.package_fingerprint
        )
        if self.augmentation and before.augmentation:
            changed |= self.augmentation != before.augmentation
        if changed and self.python != before.python:  # whose bytecode differs in any case
            if self.fingerprint:
                _log.warning("%s was trained in another Python, so edits cannot be seen", folder)
            return False
        if changed:
            _log.warning(
                "the model's code has changed since %s was trained%s. Its weights and earlier "
                "scores come from the old code. Restore that code, or train the new code from the "
                "start in another model_dir",
                *(folder, f" at commit {before.git_commit}" if before.git_commit else ""),
            )
        return changed


class _Walk:
    """Collects a description of each function and class that is the user's or a recipe's."""

    def __init__(self) -> None:
        self.own: list[str] = []
        self.ours: list[str] = []
        self.outermost: list[Any] = []
        """The user's functions that are reached through none of the user's others."""
        self._seen: dict[int, Any] = {}
        self._depth = 0

    def describe(self, value: Any) -> str:
        """A text that changes when `value` does. Of a function or a class, that is its name."""
        if isinstance(value, str | bytes | int | float | None):
            return repr(value)
        if isinstance(value, frozenset | set):
            return str(sorted(map(self.describe, value)))
        if isinstance(value, tuple):
            return str([*map(self.describe, value)])
        if isinstance(value, CodeType):
            return self.describe(tuple((i.opname, i.argval) for i in dis.get_instructions(value)))
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, *value.keywords.items()))
        if isinstance(value, ModelFn):
            return self.describe(value.parts)
        if isinstance(value, MethodType):
            held = filter(inspect.isfunction, getattr(value.__self__, "__dict__", {}).values())
            return self.describe((value.__func__, *held))
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            if isinstance(value, list | dict):
                return self.describe(tuple(value.items() if isinstance(value, dict) else value))
            if isinstance(value, FunctionType | type):
                self._collect(value)
        return value.__name__ if isinstance(value, FunctionType | type) else type(value).__name__

    def _collect(self, code: Any) -> None:
        module = module_of(code)
        is_ours = module.partition(".")[0] == "official"
        if module.startswith("official.utils.") or (not is_ours and _is_installed(code)):
            self.describe(_enclosed_by(code))  # a wrapper may hold a function of the user's
            return
        self.outermost += [code] if not (is_ours or self._depth) else []
        self._depth += not is_ours
        text = self.describe(_members_of(code) if isinstance(code, type) else _parts_of(code))
        self._depth -= not is_ours
        (self.ours if is_ours else self.own).append(text)


def _fingerprint_of_arguments(input_fn: Any) -> str:
    """The input_fn itself is left out, since it may hold paths, and the data has its own digest."""
    walk = _Walk()
    for value in getattr(input_fn, "keywords", {}).values():
        if isinstance(value, FunctionType | functools.partial):
            walk.own.append(walk.describe(value))
    return identity.digest(sorted(walk.own))


def _members_of(cls: type) -> tuple[Any, ...]:
    """A class's bases, the methods that its body defines, and its numbers."""
    members = {
        name: getattr(each, "fget", getattr(each, "__func__", each))
        for name, each in vars(cls).items()
    }
    # Keras changes the base of a functional model's class when the first one is built.
    bases = tuple(keras.Model if each.__name__ == "Functional" else each for each in cls.__bases__)
    return bases, *(
        (name, each)
        for name, each in members.items()
        if (inspect.isfunction(each) and each.__module__ == cls.__module__)
        or (isinstance(each, int | float | str | tuple) and not name.startswith("_"))
    )


def _parts_of(function: FunctionType) -> tuple[Any, ...]:
    """A function's code, its defaults, and the values that it takes from outside itself."""
    names = _names_in(function.__code__)
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [vars(each) for each in used if isinstance(each, ModuleType)]
    used += [each[name] for each in modules for name in names if callable(each.get(name))]
    defaults = function.__defaults__, function.__kwdefaults__
    return function.__code__, defaults, _enclosed_by(function), *used


def _names_in(code: CodeType) -> list[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return sorted(name for name in set(code.co_names).union(*inner) if not name.startswith("__"))


def _enclosed_by(function: Any) -> tuple[Any, ...]:
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # a variable that has no value yet
            values.append(cell.cell_contents)
    return tuple(values)


def _file_of(code: Any) -> str | None:
    return getattr(sys.modules.get(code.__module__), "__file__", None)


def _is_installed(code: Any) -> bool:
    """Whether it belongs to Python or to a library, as opposed to the user's own files."""
    package = str(code.__module__).partition(".")[0]
    libraries = {"keras", "tensorflow", "numpy", *sys.stdlib_module_names}
    return package in libraries or (_file_of(code) or "").startswith(sysconfig.get_path("purelib"))


def _git_commit(path: str | None) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):  # no git, or no repository
        options: Any = {"stderr": subprocess.DEVNULL, "text": True, "timeout": 10}
        return path and subprocess.check_output(command, cwd=Path(path).parent, **options).strip()
    return None


def module_of(code: Any) -> str:
    """The name under which a function's module is imported, also when it runs as a program."""
    while isinstance(code, functools.partial):
        code = code.func
    if code.__module__ != "__main__" or not (file := _file_of(code)):
        return str(code.__module__)
    path = Path(os.path.abspath(file))
    names = [path.stem]
    while ((path := path.parent) / "__init__.py").exists():
        names.insert(0, path.name)
    return ".".join(names)


def import_given(module: str) -> ModuleType:
    """Imports a module that the user has named, by its name or as a .py file."""
    name = module
    if module.endswith(".py"):
        folder, name = os.path.split(os.path.abspath(module.removesuffix(".py")))
        if sys.path[:1] != [folder]:
            sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"{module} cannot be imported: {error}") from None
