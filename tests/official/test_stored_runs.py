"""A run folder of each family, as format 1 wrote it, must keep working. Never renew one.

Each holds two steps of a tiny network. The compressed CIFAR-10 run read the data of `write_cifar`,
and the others read their recipe's synthetic data.
"""

import importlib
import json
import shutil

import pytest

from official.utils import Estimator
from official.utils.training.weights import checkpoints
from tests.helpers import ROOT, write_cifar

MAINS = {
    "bert": "official.bert.run_classifier",
    "compressed": "official.resnet.cifar10_main",
    "dcgan": "official.gan.dcgan_main",
    "imagenet": "official.resnet.imagenet_main",
    "mnist": "official.mnist.mnist_main",
    "qanet": "official.qanet.qanet_main",
}
SLOW = ("bert", "compressed", "dcgan", "imagenet", "qanet")
EVALUATION = {"bert": {"do_eval": True}, "qanet": {"mode": "eval"}}
"""How to ask for evaluation alone, in the families that have another way than `eval_only`."""
TOLERANCES = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 1e-2}
"""Of the loss, since processors round differently."""


def stored(name):
    """A stored run's folder, its settings and its result."""
    folder = ROOT / f"tests/stored/format_1_{name}"
    record, result = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("settings", "result")
    )
    return folder, record["settings"], result


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in MAINS]
)
def test_a_stored_run_evaluates_and_resumes(tmp_path, name, no_export):
    recipe = importlib.import_module(MAINS[name]).recipe
    folder, settings, result = stored(name)
    paths = {"model_dir": shutil.copytree(folder, tmp_path / "run")}
    if not settings["use_synthetic_data"]:
        paths["data_dir"] = write_cifar(tmp_path / "data")

    evaluated = recipe.run(paths | EVALUATION.get(name, {"eval_only": True}))
    assert evaluated["weights_sha256"] == result["weights_sha256"]
    loss = pytest.approx(result["metrics"]["loss"], abs=TOLERANCES[settings["dtype"]])
    assert evaluated["metrics"]["loss"] == loss

    longer = paths | {"train_steps": 4, "max_train_steps": None}
    resumed = recipe.run(recipe.settings.from_run(paths["model_dir"], **longer))
    assert [each["global_step"] for each in resumed["evaluations"]] == [2, 4]
    assert resumed["evaluations"][0] == result["evaluations"][0]
    assert resumed["weights_sha256"] != result["weights_sha256"]


@pytest.mark.parametrize(
    ("name", "model_fn"),
    [("compressed", "cifar10_model_fn"), ("dcgan", "dcgan_model_fn"), ("qanet", "qanet_model_fn")],
)
def test_an_estimator_with_the_stored_settings_loads_the_whole_state(tmp_path, name, model_fn):
    folder, _, result = stored(name)
    main = importlib.import_module(MAINS[name])
    settings = main.recipe.settings.from_run(folder)
    state = Estimator(getattr(main, model_fn), tmp_path, params=settings).state
    state.load(checkpoints.read(checkpoints.locate(str(folder))), name)
    assert state.weights_sha256() == result["weights_sha256"]
