"""Attaches the hook with no change to the code: by settings, or by SageMaker Debugger's JSON."""

import os
from typing import Any

from official.utils import files
from official.utils.debug.config import SaveConfig
from official.utils.debug.hook import EstimatorHook
from official.utils.debug.json_config import (
    CONFIG_VARIABLE,
    DEFAULT_CONFIG_PATH,
)
from official.utils.errors import InputError
from official.utils.flags.run_settings import RunSettings


def get_hook(
    hook_type: str | None = None,
    json_config_path: files.PathLike | None = None,
    create_if_not_exists: bool = False,
) -> EstimatorHook | None:
    """Returns the newest hook, or None if there is none.

    With `create_if_not_exists`, a missing hook is created from the JSON file, if there is a file.
    """
    if hook_type not in (None, "estimator", "session"):
        raise InputError(f"hook_type must be estimator or session; got {hook_type!r}")
    if EstimatorHook.latest is None and create_if_not_exists:
        named = json_config_path or os.environ.get(CONFIG_VARIABLE)
        return from_json_file(named) if named or files.exists(DEFAULT_CONFIG_PATH) else None
    return EstimatorHook.latest


def del_hook() -> None:
    """Forgets the hook that `get_hook` returns."""
    EstimatorHook.latest = None


def hooks_for(params: Any) -> list[EstimatorHook]:
    """Returns the hook that `debug_dir`, or else $SMDEBUG_CONFIG_FILE_PATH, asks for, if any."""
    if isinstance(params, RunSettings) and params.debug_dir:
        hook = EstimatorHook(
            params.debug_dir,
            save_config=SaveConfig(save_interval=params.debug_save_interval),
            include_collections=params.debug_collections,
            rules=params.debug_rules,
            action=params.debug_action,
        )
    elif os.environ.get(CONFIG_VARIABLE):
        hook = from_json_file()
    else:
        return []
    hook.require_known_collections()
    return [hook]


def from_json_file(path: files.PathLike | None = None) -> EstimatorHook:
    """Creates the hook that a JSON file describes; by default the file that SageMaker provides."""
    return EstimatorHook.create_from_json_file(path)
