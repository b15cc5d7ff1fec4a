"""Lists the recipes, with the networks and the pretrained weights that each has been tested on."""

import argparse
import inspect
import textwrap
from collections.abc import Sequence
from typing import Any

from official.utils import shipped_weights
from official.utils.errors import InputError
from official.utils.run.recipe import Recipe, load_recipe
from official.utils.run.run_folder import RunFolder

RECIPES = {
    "official.resnet.imagenet_main": {"image_size", "resnet_size"},
    "official.resnet.cifar10_main": {"CIFAR-10", "resnet_size"},
    "official.resnet.digits_main": {"digits"},
    "official.mnist.mnist_main": {"MNIST", "model"},
    "official.bert.run_classifier": {"bert_config", "task_name"},
    "official.bert.run_squad": {"bert_config", "doc_stride"},
    "official.bert.run_pretraining": {"bert_config", "max_predictions_per_seq"},
    "official.qanet.qanet_main": {"char_dim", "max_question_length"},
    "official.gan.dcgan_main": {"noise_dim"},
}
"""Each of our mains, with the names of settings or of a dataset by which its runs are known."""


def recipe_of(run_dir: str) -> Recipe[Any] | None:
    """The recipe of ours that wrote a run folder. None for a recipe of the user's own."""
    record = RunFolder(run_dir).record()
    if record is None:
        raise InputError(f"{run_dir} is not a run folder")
    marks = {*record["settings"], record.get("dataset")}
    return next((load_recipe(name) for name, own in RECIPES.items() if own <= marks), None)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m official list", description=__doc__)
    parser.parse_args(arguments)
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
