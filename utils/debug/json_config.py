"""Reads the JSON file in which SageMaker Debugger configures its hook.

`SaveConfig`'s keys may start with `train.`, `eval.` or `predict.` for one mode, or with `global.`
for the remaining modes. The reductions `l1_norm` and `l2_norm` mean `l1` and `l2`. `S3OutputPath`,
`S3Path` and `DebugHookSpecification` are ignored, and other keys without effect give a warning.
"""

import logging
import os
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BeforeValidator

from official.utils import files
from official.utils.debug.config import ReductionConfig, SaveConfig, modes, unknown
from official.utils.errors import InputError
from official.utils.flags.fields import Listed

_log = logging.getLogger(__name__)

H = TypeVar("H")

CONFIG_VARIABLE = "SMDEBUG_CONFIG_FILE_PATH"
DEFAULT_CONFIG_PATH = "/opt/ml/input/config/debughookconfig.json"
DEFAULT_OUT_DIR = "/opt/ml/output/tensors"
MAX_CONFIG_BYTES = 2**20
_PREFIXES = {"train": modes.TRAIN, "eval": modes.EVAL, "predict": modes.PREDICT}
_STEP_KEYS = ("save_interval", "save_steps", "start_step", "end_step")
_IGNORED = {
    "export_tensorboard": "tensors are saved to the trace only",
    "tensorboard_dir": "tensors are saved to the trace only",
    "dry_run": "the tensors are saved all the same",
    "save_shape": "a tensor's shape is always saved, beside its values or reductions",
}

Words = Annotated[tuple[str, ...], Listed]


class _Parameters(pydantic.BaseModel):
    """The parameters of a hook or of a collection. SageMaker writes every value as a string."""

    save_interval: int | None = None
    save_steps: Annotated[tuple[int, ...], Listed] = ()
    start_step: int = 0
    end_step: int | None = None
    include_regex: Annotated[
        tuple[str, ...], BeforeValidator(lambda v: v.split(",") if isinstance(v, str) else v)
    ] = ()
    reductions: Words = ()
    save_raw_tensor: bool = False
    save_shape: bool = False


class _IgnoredOptions(pydantic.BaseModel):
    """smdebug's options that have no effect here. They may be top-level or in HookParameters."""

    export_tensorboard: bool | None = None
    tensorboard_dir: str | None = None
    dry_run: bool | None = None


class _HookParameters(_Parameters, _IgnoredOptions):
    save_all: bool = False
    include_collections: Words = ()
    include_workers: Literal["one", "all"] = "one"
    rules: Words = ()
    action: Literal["warn", "stop"] = "warn"


class _Collection(pydantic.BaseModel, extra="forbid"):
    CollectionName: str
    CollectionParameters: dict[str, Any] | None = None


class _File(_IgnoredOptions, extra="forbid"):
    LocalPath: str = DEFAULT_OUT_DIR
    S3OutputPath: str | None = None
    """SageMaker itself uploads LocalPath there."""
    S3Path: str | None = None
    DebugHookSpecification: Any = None
    HookParameters: dict[str, Any] | None = None
    CollectionConfigurations: list[_Collection] | None = None


def build_hook(cls: Callable[..., H], path: files.PathLike | None = None) -> H:
    """Creates a hook of class `cls` from a JSON file; by default the one SageMaker provides."""
    path = os.fspath(path or os.environ.get(CONFIG_VARIABLE) or DEFAULT_CONFIG_PATH)
    content = files.read_json(path, limit=MAX_CONFIG_BYTES)
    try:
        return _build(cls, _File.model_validate(content))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the top level"
        raise InputError(f"{path}: {where}: {fault['msg']}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _build(cls: Callable[..., Any], file: _File) -> Any:
    _warn_of_ignored(file)
    shared = file.HookParameters or {}
    given = _parsed(_HookParameters, shared)
    hook = cls(
        file.LocalPath,
        given.save_all,
        _save_config(shared),
        given.include_collections,
        given.include_regex,
        _reduction_config(given),
        given.include_workers,
        rules=given.rules,
        action=given.action,
    )
    for each in file.CollectionConfigurations or ():
        values = each.CollectionParameters or {}
        own = _parsed(_Parameters, values)
        name = "metrics" if each.CollectionName == "sm_metrics" else each.CollectionName
        collection = hook.get_collection(name)
        collection.include(own.include_regex)
        collection.reduction_config = _reduction_config(own)
        if any(key.rpartition(".")[2] in _STEP_KEYS for key in values):
            collection.save_config = _save_config(shared, values)
    hook.require_known_collections()
    return hook


def _parsed(cls: Any, values: dict[str, Any]) -> Any:
    prefixes = (*_PREFIXES, "global")
    known = [*cls.model_fields, *(f"{mode}.{key}" for mode in prefixes for key in _STEP_KEYS)]
    for key in values.keys() - set(known):
        raise unknown("parameter", key, known)
    return _warn_of_ignored(cls.model_validate(values))


def _warn_of_ignored(given: H) -> H:
    for name, reason in _IGNORED.items():
        if getattr(given, name, None):
            _log.warning("%s has no effect: %s", name, reason)
    return given


def _save_config(*sources: dict[str, Any]) -> SaveConfig:
    """Merges the hook's parameters with a collection's, which override them.

    Within each, a key such as `train.save_interval` overrides `global.save_interval`, which
    overrides `save_interval`. Giving `save_steps` or `save_interval` drops both earlier values.
    """

    def of_mode(prefix: str) -> SaveConfig:
        merged: dict[str, Any] = {}
        for values in sources:
            own = {
                key.removeprefix(start): value
                for start in ("global.", prefix)
                for key, value in values.items()
                if key.startswith(start)
            }
            if (values | own).keys() & {"save_steps", "save_interval"}:
                merged |= {"save_steps": (), "save_interval": None}
            merged |= values | own
        given = _Parameters.model_validate(merged)
        return SaveConfig(**{key: getattr(given, key) for key in _STEP_KEYS})

    return SaveConfig({mode: of_mode(f"{prefix}.") for prefix, mode in _PREFIXES.items()})


def _reduction_config(given: _Parameters) -> ReductionConfig | None:
    if not (given.reductions or given.save_raw_tensor):
        return None
    names = tuple(re.sub(r"(l[12])_norm$", r"\1", name) for name in given.reductions)
    return ReductionConfig(names, save_raw_tensor=given.save_raw_tensor)
