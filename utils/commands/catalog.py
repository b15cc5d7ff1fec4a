"""Lists the recipes, with the networks and the pretrained weights that each has been tested on."""

import importlib
import inspect
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from official import _arguments
from official.utils import hub_files, shipped_weights
from official.utils.errors import InputError
from official.utils.run.finished import FinishedModel
from official.utils.run.recipe import Recipe, load_recipe
from official.utils.run_record import RECIPES
from official.utils.training.weights.trained_run import TrainedRun

PUBLISHED = {"images": "official.resnet.published", "texts": "official.bert.serving.published"}
"""The module that opens a model in the Hugging Face format, for each kind of data."""


def recipe_of(run: TrainedRun, main: str | None = None) -> Recipe[Any]:
    """The recipe that wrote a run. One that is not ours is imported only if `main` names it."""
    if not (main or run.record.recipe in RECIPES):
        raise InputError(
            f"{run.path} was written by {run.record.author}, and its model must be rebuilt. A run "
            "folder is not trusted to name code, so give that recipe's module or file as --main"
        )
    recipe = load_recipe(main or str(run.record.recipe))
    run.record.require_made_by(recipe.module, run.path)
    return recipe


def open_model(
    source: str, main: str | None = None, given: Mapping[str, Any] = {}
) -> FinishedModel:
    """Builds the model of a run folder, a `zoo:` name, or a Hugging Face name or folder.

    `main` names the user's own recipe, and `given` has the settings that name the user's own code.
    """
    if run := TrainedRun.find(source):
        recipe = recipe_of(run, main)
        if recipe.model_fn is None:
            raise InputError(f"the Recipe in {recipe.module} has no `model_fn` to rebuild {source}")
        return FinishedModel.of_run(recipe.model_fn, run, given, recipe.text_reader)
    if not hub_files.is_hub_model(source):
        raise InputError(f"{source} is not a run folder, a zoo: name or a Hugging Face owner/name")
    if main or given:
        raise InputError(f"{'main' if main else min(given)} is for a run folder; {source} is none")
    kind = "texts" if "vocab_size" in hub_files.read_json(source, "config.json") else "images"
    return importlib.import_module(PUBLISHED[kind]).open_model(source)


def main(arguments: Sequence[str]) -> None:
    _arguments.parse("list", arguments)
    for name in RECIPES:
        recipe = load_recipe(name)
        about = (inspect.getdoc(inspect.getmodule(recipe.plan)) or "").partition("\n")[0]
        print(f"python -m {name}\n  {about}")
        for flag, names in {"--recipe": [*recipe.settings.recipes], **recipe.choices}.items():
            if names:
                indents: Any = {"initial_indent": "  ", "subsequent_indent": "      "}
                line = f"{flag}: {', '.join(names)}"
                print(textwrap.fill(line, 100, break_on_hyphens=False, **indents))
        print()
    print(f"Trained weights in the package: {', '.join(shipped_weights.names())}")
