"""Three steps from pretrained weights end in the same bits, whichever way they are asked for."""

import json
import sys

import pytest

from official.utils import Estimator
from official.utils.run.recipe import load_recipe
from tests.helpers import sampled

pytestmark = pytest.mark.usefixtures("one_block", "no_export")

BERT = {"do_eval": False, "num_warmup_steps": 1}
FAMILIES = {
    "mnist.mnist_main": ("mnist_model_fn", {"model": "linear"}),
    "resnet.digits_main": ("digits_model_fn", {}),
    "resnet.cifar10_main": ("cifar10_model_fn", {"lr_schedule": "cosine", "shift": 2}),
    "resnet.imagenet_main": ("imagenet_model_fn", {"max_eval_steps": 1}),
    "gan.dcgan_main": ("dcgan_model_fn", {}),
    "bert.run_classifier": ("classifier_model_fn", BERT),
    "bert.run_squad": ("squad_model_fn", BERT),
    "bert.run_pretraining": ("pretraining_model_fn", BERT),
    "qanet.qanet_main": ("qanet_model_fn", {"mode": "train", "warmup_steps": 2}),
}
FROM_THE_PRETRAINED_RUN = ("resnet_size", "image_size", "bert_config")


@pytest.mark.slow
@pytest.mark.parametrize("main", sampled(FAMILIES, "cifar10", "classifier"))
def test_main_recipe_and_estimator_agree(tmp_path, main):
    recipe, (name, own) = load_recipe(f"official.{main}"), FAMILIES[main]
    model_fn, source = getattr(sys.modules[f"official.{main}"], name), str(tmp_path / "source")
    first = recipe.run({**recipe.small, **own, "train_steps": 1, "seed": 9, "model_dir": source})
    given = {k: v for k, v in {**recipe.small, **own}.items() if k not in FROM_THE_PRETRAINED_RUN}
    given |= {"train_steps": 3, "seed": 1, "pretrained_model_checkpoint_path": source}

    recipe.main([f"--{k}={v}" for k, v in (given | {"model_dir": tmp_path / "main"}).items()])
    digests = {
        "main": json.loads((tmp_path / "main/result.json").read_text())["weights_sha256"],
        "run": recipe.run(recipe.settings(**given, model_dir=tmp_path / "run"))["weights_sha256"],
    }
    input_fn = recipe.plan(recipe.resolve(given | {"model_dir": tmp_path / "none"})).train_input_fn
    for way, params in (("dict", given), ("object", recipe.settings(**given))):
        estimator = Estimator(model_fn, tmp_path / way, params=params)
        digests[way] = estimator.train(input_fn, steps=3).state.weights_sha256()
    assert digests == dict.fromkeys(digests, digests["main"])
    assert digests["main"] != first["weights_sha256"]
