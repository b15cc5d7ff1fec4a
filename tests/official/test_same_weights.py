"""Three steps from pretrained weights end in the same bits, whichever way they are asked for."""

import importlib
import json

import pytest

from official.utils import Estimator
from official.utils.run.experiment import bound_input
from tests.helpers import sampled

pytestmark = pytest.mark.usefixtures("one_block", "no_export")

BERT = {"do_eval": False, "num_warmup_steps": 1}
FAMILIES = {
    "mnist.mnist_main": {"model": "linear"},
    "resnet.digits_main": {},
    "resnet.cifar10_main": {"lr_schedule": "cosine", "shift": 2},
    "resnet.imagenet_main": {"max_eval_steps": 1},
    "gan.dcgan_main": {},
    "bert.run_classifier": BERT,
    "bert.run_squad": BERT,
    "bert.run_pretraining": BERT,
    "qanet.qanet_main": {"mode": "train", "warmup_steps": 2},
}
FROM_THE_PRETRAINED_RUN = ("resnet_size", "image_size", "bert_config")


@pytest.mark.slow
@pytest.mark.parametrize("main", sampled(FAMILIES, "cifar10", "classifier"))
def test_main_recipe_and_estimator_agree(tmp_path, main):
    module, own = importlib.import_module(f"official.{main}"), FAMILIES[main]
    recipe, source = module.recipe, str(tmp_path / "source")
    first = recipe.run({**recipe.small, **own, "train_steps": 1, "seed": 9, "model_dir": source})
    given = {k: v for k, v in {**recipe.small, **own}.items() if k not in FROM_THE_PRETRAINED_RUN}
    given |= {"train_steps": 3, "seed": 1, "pretrained_model_checkpoint_path": source}

    recipe.main([f"--{k}={v}" for k, v in (given | {"model_dir": tmp_path / "main"}).items()])
    digests = {
        "main": json.loads((tmp_path / "main/result.json").read_text())["weights_sha256"],
        "run": recipe.run(recipe.settings(**given, model_dir=tmp_path / "run"))["weights_sha256"],
    }
    for way, params in (("dict", given), ("object", recipe.settings(**given))):
        estimator = Estimator(module.model_fn, tmp_path / way, params=params)
        input_fn = bound_input(module.input_fn, True, estimator.params)
        digests[way] = estimator.train(input_fn, steps=3).state.weights_sha256()
    assert digests == dict.fromkeys(digests, digests["main"])
    assert digests["main"] != first["weights_sha256"]
