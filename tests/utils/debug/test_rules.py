"""Each rule on a run that is really broken in its way."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.resnet import digits_main
from official.utils import Diverged, Estimator, Subset
from official.utils.debug import EstimatorHook, SaveConfig, command
from official.utils.errors import RuleFired
from tests import toy


def stack(*layers):
    network = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(3, name="head")])
    return {"net": network}


def sigmoids(params):
    return stack(*(keras.layers.Dense(4, "sigmoid", name=f"layer{n}") for n in range(14)))


def negative_bias(params):
    bias = keras.initializers.Constant(-9)
    return stack(keras.layers.Dense(8, "relu", bias_initializer=bias, name="hidden"))


def wide(params):
    return stack(keras.layers.Dense(256, "relu"), keras.layers.Dense(256, "relu"))


def head_only(params):
    head = Subset(keras.optimizers.SGD(0.1), lambda variable: variable.shape[-1] == 3)
    return {"net": [head, Subset(keras.optimizers.SGD(0.0), lambda each: not head.select(each))]}


def unrelated_labels(size, *, repeat):
    features, labels = toy.examples(size)
    pairs = (features, np.random.default_rng(0).permutation(labels))
    return lambda: tf.data.Dataset.from_tensors(pairs).repeat(None if repeat else 1)


def inspect(folder, capsys, *, status=1):
    capsys.readouterr()
    if status:
        with pytest.raises(SystemExit, match="1"):
            command.main([str(folder)])
    else:
        command.main([str(folder)])
    return capsys.readouterr().out


BROKEN = {
    "vanishing_gradient at step 0: gradients/net/sequential/layer0/kernel": (
        toy.model_fn.with_networks(sigmoids),
        {},
    ),
    "dead_relu at step 4: layers/net/hidden has 8 of 8 units": (
        toy.model_fn.with_networks(negative_bias),
        {},
    ),
    "unchanged_tensor at step 8: weights/net/sequential/dense/kernel has not changed since": (
        toy.model_fn.with_optimizers(head_only),
        {},
    ),
    "weight_update_ratio at step 4: weights/net": (toy.model_fn, {"learning_rate": 20}),
    "loss_not_decreasing at step 36: losses/loss": (toy.model_fn, {"learning_rate": 1e-9}),
    "exploding_tensor at step": (toy.model_fn, {"learning_rate": 450}),
}


@pytest.mark.parametrize("finding", BROKEN)
@pytest.mark.slow
def test_a_rule_fires_live_and_afterwards(tmp_path, finding, log, capsys):
    model_fn, params = BROKEN[finding]
    model_fn = model_fn.wrap(without_l2) if "vanishing" in finding else model_fn
    hook = EstimatorHook(tmp_path / "trace", save_config=SaveConfig(save_interval=4), rules="all")
    estimator = toy.estimator(tmp_path / "run", fn=model_fn, batch_size=64, **params)
    estimator.train(lambda: toy.train_input(64), [hook], steps=37)
    (warning,) = (each for each in log.messages if each.startswith(finding))
    assert "Likely cause" in warning
    assert f"FAIL  {warning}" in inspect(tmp_path / "trace", capsys)


def without_l2(features, labels, mode, params, networks):
    return toy.classifier_spec(mode, networks["net"](features), labels, network="net")


def test_overfit_fires_on_memorised_labels(tmp_path, capsys):
    model_fn = toy.model_fn.with_networks(wide).wrap(without_l2)
    estimator = Estimator(model_fn, tmp_path / "run", params={"adam": True, "learning_rate": 0.01})
    hook = EstimatorHook(tmp_path / "trace")
    with estimator.training(unrelated_labels(24, repeat=True), [hook]) as loop:
        for step in (1, 20, 40):
            loop.run_until(step)
            estimator.evaluate(unrelated_labels(50, repeat=False))
    out = inspect(tmp_path / "trace", capsys)
    assert "FAIL  overfit at step 40: losses/loss is" in out
    assert "skip  dead_relu: needs the collection layers" in out
    command.main([str(tmp_path / "trace"), "--rules", "exploding_tensor"])
    assert capsys.readouterr().out.splitlines()[1:] == ["pass  exploding_tensor"]


def test_a_run_that_diverges_between_saves_leaves_its_last_loss(tmp_path, capsys):
    with pytest.raises(Diverged):
        toy.run(tmp_path, debug_dir=tmp_path / "trace", poison_step=3)
    assert "exploding_tensor at step 3: losses/loss holds nan" in inspect(
        tmp_path / "trace", capsys
    )


def test_stop_saves_and_records_the_reason(tmp_path):
    settings = {"debug_dir": tmp_path / "trace", "debug_save_interval": 2, "debug_action": "stop"}
    with pytest.raises(RuleFired, match="stopped by unchanged_tensor at step 4"):
        toy.run(
            tmp_path, train_epochs=5, learning_rate=0, debug_rules="unchanged_tensor", **settings
        )
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["stop_reason"], result["global_step"]) == ("rule", 5)
    assert (tmp_path / "checkpoints/ckpt-5.index").exists()


@pytest.mark.slow
def test_no_rule_fires_on_the_digits(tmp_path, capsys, one_block):
    watch = {"debug_dir": tmp_path / "trace", "debug_collections": "all", "debug_save_interval": 15}
    length = {"train_epochs": 4, "stop_threshold": None}
    digits_main.recipe.run({"model_dir": tmp_path, **length, **watch})
    assert inspect(tmp_path / "trace", capsys, status=0).count("\npass") == 7
