"""Finds and loads the SavedModel of a run, for `predict` and `export`."""

import atexit
import contextlib
import functools
import importlib
import shutil
import tempfile
from typing import Any

import tensorflow as tf

from official.utils import files, shipped_weights
from official.utils.commands import catalog
from official.utils.errors import InputError, first_line
from official.utils.export import saved_model
from official.utils.run.finished import FinishedModel
from official.utils.training.weights.trained_run import TrainedRun, is_saved_model


def locate(source: str) -> str:
    """The path of the SavedModel of whatever `catalog.open_model` takes. `source` may be one."""
    if is_saved_model(source):
        return source
    run = TrainedRun.find(source)
    is_exported = run and not shipped_weights.is_shipped(run.path)
    return run.saved_model() if run and is_exported else _export_now(run.path if run else source)


def load(source: str) -> Any:
    """Loads the SavedModel that `locate` finds."""
    path = locate(source)
    if files.exists(files.join(path, "vocab.txt")):  # then it may have the ops of the extra `text`
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorflow_text")
    try:
        return tf.saved_model.load(path)
    except (OSError, ValueError, IndexError, RuntimeError, tf.errors.OpError) as error:
        raise InputError(f"{path} cannot be loaded: {first_line(error)}") from None


def picture_spec(model: Any) -> tf.TensorSpec | None:
    """The spec of a loaded model's raw input, if that is a batch of 8-bit grey or RGB images."""
    specs = model.predict.input_signature
    return tf.nest.flatten(specs)[0] if is_of_pictures(specs) else None


def is_of_pictures(specs: Any) -> bool:
    """Whether these specs are of one batch of 8-bit grey or RGB images."""
    spec, *others = tf.nest.flatten(specs)
    is_image = not others and spec.dtype == tf.uint8 and spec.shape.rank == 4
    return is_image and spec.shape[3] in (1, 3)


@functools.cache
def _export_now(source: str) -> str:
    """No SavedModel is shipped, since one need not load in an older TensorFlow than wrote it."""
    return write_temporary(catalog.open_model(source))


def write_temporary(model: FinishedModel) -> str:
    """Writes a SavedModel that lasts until the process ends, and returns its path."""
    folder = tempfile.mkdtemp(prefix="reference-zoo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    parts = model.model_fn, model.params, model.networks, model.serving
    return saved_model.write(folder, *parts, model.step)
