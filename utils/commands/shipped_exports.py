"""Exports shipped weights when a command needs their SavedModel.

None is shipped, since a SavedModel need not load in an older TensorFlow than the one that wrote it.
"""

import atexit
import functools
import shutil
import tempfile

from official.utils import shipped_weights
from official.utils.commands import catalog
from official.utils.export import saved_model
from official.utils.run.finished import FinishedModel
from official.utils.run.run_folder import RunFolder


def with_export(source: str) -> str:
    """For shipped weights, a SavedModel that lasts until the process ends. Otherwise `source`."""
    folder = shipped_weights.locate(source)
    return _export(folder) if shipped_weights.is_shipped(folder) else source


@functools.cache
def _export(run_dir: str) -> str:
    recipe = catalog.recipe_of(run_dir)
    assert recipe and recipe.model_fn and recipe.model_fn.serving_fn
    model = FinishedModel(recipe.model_fn, run_dir)
    serving = recipe.model_fn.serving_fn(model.params)
    step = RunFolder(run_dir).checkpoints.steps()[-1]
    folder = tempfile.mkdtemp(prefix="reference-zoo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return saved_model.write(folder, recipe.model_fn, model.params, model.networks, serving, step)
