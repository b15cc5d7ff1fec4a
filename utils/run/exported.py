"""Finds and loads the SavedModel that a run has exported."""

import contextlib
import importlib
import logging
from typing import Any

import tensorflow as tf

from official.utils import files
from official.utils.errors import InputError, first_line
from official.utils.export.named_tensors import INPUT_NAME
from official.utils.export.saved_model import FEATURE_SIGNATURE
from official.utils.run.run_folder import RESULT, RunFolder

_log = logging.getLogger(__name__)


def newest(run_dir: str) -> str:
    """The path of a run folder's newest export, or `run_dir` itself if that is a SavedModel."""
    if files.exists(files.join(run_dir, "saved_model.pb")):
        return run_dir
    folder = RunFolder(run_dir)
    if folder.record() is None:
        raise InputError(f"{run_dir} is not a run folder")
    advice = "finish the run, or rerun it with --eval_only, to export its newest checkpoint"
    exports = folder.exports()
    if not exports:
        raise InputError(f"{run_dir} has no exported model yet: {advice}")
    if "export" not in (folder.read(RESULT) or {}):
        _log.warning("%s has trained on since this export: %s", run_dir, advice)
    return exports[-1]


def load(run_dir: str) -> Any:
    """Loads the newest export of a run folder, or the SavedModel that is `run_dir` itself."""
    path = newest(run_dir)
    if files.exists(files.join(path, "vocab.txt")):  # then it may have the ops of the extra `text`
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorflow_text")
    try:
        return tf.saved_model.load(path)
    except (OSError, ValueError, IndexError, RuntimeError, tf.errors.OpError) as error:
        raise InputError(f"{path} cannot be loaded: {first_line(error)}") from None


def takes_pictures(model: Any) -> bool:
    """Whether its raw input is 8-bit grey or RGB. Any other model gets its files as they are."""
    if FEATURE_SIGNATURE not in model.signatures:
        return True
    spec = model.signatures[FEATURE_SIGNATURE].structured_input_signature[1].get(INPUT_NAME)
    is_image = spec is not None and spec.dtype == tf.uint8 and spec.shape.rank == 4
    return is_image and spec.shape[3] in (1, 3)
