"""Each way of giving settings or naming a run gives the right value, or a refusal with a cause."""

import dataclasses
import json
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.resnet import cifar10_main, imagenet_main, prune
from official.resnet.cifar10_main import Cifar10Settings
from official.resnet.compression import sources, techniques
from official.resnet.imagenet_main import ImagenetSettings
from official.utils import Estimator, InputError, ModeKeys, Recipe
from official.utils.commands import export
from official.utils.data.datasets import convert
from official.utils.training.weights import checkpoints
from tests.helpers import ROOT, write_cifar
from tests.images import write_folders

FAST, RESNET = "zoo:fast-cifar10", "zoo:resnet20-cifar10"
OWN_NETWORK = f"{ROOT}/tests/official/resnet/own_network.py:build"
IMAGES = np.random.default_rng(0).normal(size=(2, 32, 32, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return write_cifar(tmp_path_factory.mktemp("data"))


def test_an_input_follows_its_params_or_is_refused(data_dir):
    params = {"pmcp": FAST, "eval_only": True}
    estimator = Estimator(cifar10_main.model_fn, params=params)
    test_set = partial(cifar10_main.input_fn, False, data_dir, 5)
    built_first, standardized = test_set(params=params), test_set()
    inputs = (lambda: test_set(), partial(test_set, params=params), lambda: built_first)
    assert len({estimator.evaluate(each)["loss"] for each in inputs}) == 1
    with pytest.raises(InputError, match="preprocessed as .*standardize_each_image.*same params"):
        estimator.evaluate(lambda: standardized)


def test_forty_settings_at_their_defaults_leave_the_depth_to_the_weights():
    of_run = cifar10_main.recipe.resolve({}).settled().as_dict()
    names = [name for name, value in of_run.items() if value in (None, False)][:40]
    given = {name: of_run[name] for name in names} | {"pretrained_model_checkpoint_path": RESNET}
    assert len(given) >= 40 and cifar10_main.recipe.resolve(given).resnet_size == 20


def test_dataclasses_replace_equals_the_constructor(tmp_path):
    data = {"input_size": [3, 64, 64], "crop_pct": 0.9, "interpolation": "bicubic"}
    config = {"architecture": "resnet18", "pretrained_cfg": data | {"mean": [0.5] * 3}}
    config["pretrained_cfg"]["std"] = [0.2] * 3
    (tmp_path / "config.json").write_text(json.dumps(config))
    for main, cls, change, expected in (
        (cifar10_main, Cifar10Settings, {"recipe": "fast"}, {"network": "fast", "shift": 1}),
        (
            imagenet_main,
            ImagenetSettings,
            {"pretrained_model_checkpoint_path": tmp_path},
            {"resnet_size": 18, "torch_layout": True, "pixel_std": (51, 51, 51)},
        ),
    ):
        for before in (cls(seed=3), main.recipe.resolve({"seed": 3})):
            replaced = main.recipe.resolve(dataclasses.replace(before, **change))
            assert replaced == main.recipe.resolve(cls(seed=3, **change))
            assert replaced.values_of(expected) == expected


@pytest.mark.slow
def test_a_run_that_stopped_on_patience_gives_its_best_weights(data_dir, tmp_path, no_export):
    run = tmp_path / "run"
    given = {"data_dir": data_dir, "resnet_size": 8, "batch_size": 8, "train_steps": 30}
    result = cifar10_main.recipe.run(given | {"md": run, "steps_per_eval": 1, "patience": 1})
    best, last = (
        checkpoints.load(str(run / each))[1]["networks/resnet/stem_conv/kernel"]
        for each in ("best", "checkpoints")
    )
    assert result["stop_reason"] == "patience" and not np.array_equal(best, last)
    for name, params in (
        ("resnet", {"pmcp": run}),
        ("resnet", {"pmcp": run, "eval_only": True}),
        ("resnet", {"pmcp": run, "gap_train": True}),
        ("teacher", {"enable_kd": True, "teacher_dir": run, "resnet_size": 8}),
    ):
        network = cifar10_main.model_fn(IMAGES, None, "infer", params).networks[name]
        np.testing.assert_array_equal(network.get_layer("stem_conv").kernel, best)


def silu_networks(params):
    layers = [keras.Input((32, 32, 3)), keras.layers.Flatten(), keras.layers.Dense(2, "silu")]
    return {"resnet": keras.Sequential([*layers, keras.layers.Dense(10)])}


def test_a_run_of_ones_own_networks_is_not_taken_for_the_stock_one(data_dir, tmp_path):
    model_fn, run = cifar10_main.model_fn.with_networks(silu_networks), str(tmp_path / "run")

    def plan(settings):
        return dataclasses.replace(cifar10_main.plan(settings), model_fn=model_fn)

    recipe = Recipe(Cifar10Settings, plan, model_fn=model_fn)
    given = {"data_dir": data_dir, "model_dir": run, "batch_size": 8, "resnet_size": 8}
    recipe.run(given | {"train_steps": 1})
    result = (tmp_path / "run/result.json").read_text()
    for attempt in (
        partial(export.export, run, "keras", str(tmp_path / "model.keras")),
        partial(cifar10_main.recipe.run, given | {"eval_only": True}),
        partial(cifar10_main.recipe.resolve, {"enable_kd": True, "teacher_dir": run}),
        partial(prune.prune, run, 0.5, str(tmp_path / "pruned")),
    ):
        with pytest.raises(InputError, match="test_nothing_is_guessed"):
            attempt()
    assert (tmp_path / "run/result.json").read_text() == result
    assert recipe.resolve({"pmcp": run}).resnet_size == 8  # it still serves as initial weights


def test_weights_of_the_other_main_are_refused_by_its_name():
    with pytest.raises(InputError, match="does not fit.*written by official.resnet.cifar10_main"):
        imagenet_main.model_fn(IMAGES, None, "infer", {"pmcp": RESNET, "resnet_size": 18})


def test_an_estimator_weighs_the_classes_or_says_why_it_cannot(tmp_path):
    params = {"network": OWN_NETWORK, "image_size": 32, "label_names": ("a", "b")}
    params |= {"class_balance": "weights", "weight_decay": 0}
    with pytest.raises(InputError, match="only a main counts"):
        Estimator(imagenet_main.model_fn, params=params).train(
            partial(imagenet_main.get_synth_input_fn(), True, None, 2), steps=1
        )
    labels = tf.constant([0, 1])
    spec = imagenet_main.model_fn(IMAGES, labels, ModeKeys.TRAIN, params | {"class_counts": (1, 3)})
    weights = spec.terms("resnet")[0] / -np.log(np.diag(spec.predictions["probabilities"]))
    np.testing.assert_allclose(weights, [2, 2 / 3], rtol=1e-4)
    for name, value in (("labels_file", tmp_path / "names.txt"), ("fit_head", True)):
        with pytest.raises(InputError, match=f"{name} is acted on by a main"):
            Estimator(imagenet_main.model_fn, params={"fine_tune": True, name: value})


def test_input_fn_drops_the_background_class_as_the_main_does(tmp_path):
    convert.convert(str(write_folders(tmp_path / "in")), str(tmp_path / "shards"))
    params = {"num_label_classes": 3, "image_size": 32}
    ((_, labels),) = imagenet_main.input_fn(False, tmp_path / "shards", 8, params=params)
    assert labels.numpy().tolist() == [1, 1, 2, 2]


def test_a_plain_run_does_not_go_through_compression(monkeypatch):
    for name in ("implied", "warm_start"):
        monkeypatch.delattr(sources, name)
    for name in ("networks", "training_spec"):
        monkeypatch.delattr(techniques, name)
    spec = cifar10_main.model_fn(IMAGES, tf.constant([0, 1]), ModeKeys.TRAIN, {"pmcp": RESNET})
    assert np.isfinite(spec.loss)
