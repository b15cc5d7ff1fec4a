"""Chooses the kind of loaded model that suits a source."""

import contextlib
import os
from typing import Any

from official.utils import files, hub_files
from official.utils.commands import catalog
from official.utils.errors import InputError
from official.utils.loaded.images import ExportedModel, ImageModel
from official.utils.loaded.model import LoadedModel
from official.utils.loaded.rows import Row
from official.utils.loaded.texts import TextModel, with_files
from official.utils.training.weights.trained_run import TrainedRun, is_saved_model


def load(source: files.PathLike, main: str | None = None, **code: str) -> LoadedModel:
    """Loads a trained model, to apply it or to take its network.

    Args:
        source: a run folder, a `zoo:` name, a Hugging Face name or folder, or a SavedModel.
        main: for a run of your own recipe, its module or .py file.
        code: the run's settings that name your own code, such as `network="MODULE:FUNCTION"`.

    A run whose network cannot be rebuilt without those is applied through its SavedModel.
    """
    source = os.path.expanduser(source)
    run = TrainedRun.find(source)
    is_of_texts = run and catalog.RECIPES.get(str(run.record.recipe)) == "texts"
    may_use_export = not (main or code or is_of_texts or hub_files.is_hub_model(source))
    if may_use_export and (is_saved_model(source) or (run and run.borrows_weights)):
        return ExportedModel(source, "it is only a SavedModel")
    try:
        model = catalog.open_model(source, main, code)
    except InputError as error:
        if run and may_use_export:
            with contextlib.suppress(InputError):
                return ExportedModel(source, str(error))
        raise
    if model.text_reader:
        return TextModel(model.text_reader(model))
    takes_files = model.model_fn.serving_fn and model.serving.decode
    return ImageModel(model) if takes_files else LoadedModel(model)


def predict(
    run_dir: files.PathLike, inputs: Any, *, main: str | None = None, **options: Any
) -> list[Row]:
    """Loads a model and calls its `predict`. Unlike there, a text that names a file is opened."""
    model = load(run_dir, main)
    return model.predict(with_files(inputs) if isinstance(model, TextModel) else inputs, **options)
