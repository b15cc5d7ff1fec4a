"""A Python caller gets what the same flags give, or an InputError."""

import copy
import dataclasses
import json
import pickle
import random
from functools import partial
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl import flags

from official.resnet import cifar10_main, networks
from official.resnet.cifar10_main import Cifar10Settings, cifar10_model_fn
from official.resnet.imagenet_main import ImagenetSettings, imagenet_model_fn
from official.utils import Estimator, EstimatorSpec, InputError, Recipe, RunConfig, model
from official.utils.flags import command_line
from official.utils.training.weights import checkpoints
from tests import toy
from tests.helpers import write_cifar


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    toy.run(folder, train_steps=4, save_checkpoints_steps=2)
    return folder


def test_the_estimator_starts_from_the_pretrained_weights_in_params(trained):
    estimator = toy.estimator(None, pretrained_model_checkpoint_path=trained, seed=1)
    estimator.initialize()
    stored = checkpoints.load(str(trained))[1]["networks/net/sequential/dense/kernel"]
    np.testing.assert_array_equal(estimator.networks["net"].weights[0], stored)


def test_a_settings_object_follows_its_recipe_and_its_pretrained_model(tmp_path):
    resolve = cifar10_main.recipe.resolve
    assert resolve(Cifar10Settings(recipe="r1.8")).resnet_size == 32
    assert resolve({}).replace(recipe="r1.8").resnet_size == 32
    record = {"format_version": 1, "settings": {"resnet_size": 8}}
    (tmp_path / "settings.json").write_text(json.dumps(record))
    settings = Cifar10Settings(pretrained_model_checkpoint_path=tmp_path)
    assert resolve(settings).resnet_size == cifar10_model_fn.resolve(settings).resnet_size == 8
    assert resolve(settings.replace(resnet_size=56)).resnet_size == 56


def test_a_lambda_hides_no_params_from_our_input_fn(tmp_path, one_block):
    data = write_cifar(tmp_path, test=10)
    estimator = Estimator(cifar10_model_fn, params={"holdout": 7})
    assert estimator.evaluate(lambda: cifar10_main.input_fn(False, data, 8))["eval_examples"] == 7


def test_training_past_the_end_of_the_schedule_says_so(log):
    estimator = toy.estimator(None, decay=True).train(toy.train_input, steps=4)
    toy.estimator(None).train(toy.train_input, steps=6)  # a constant rate does not end
    assert "schedule" not in log.text
    estimator.train(toy.train_input, steps=2)
    assert "ends at step 4, at a rate of 0, but training goes on to step 6" in log.text
    assert estimator.state.updates[0].optimizer.iterations.numpy() == 6


def test_an_input_of_other_sizes_than_the_schedule_assumes_says_so(log):
    toy.estimator(None).feed.training(toy.train_input, 0)
    assert "learning rate follows" not in log.text
    toy.estimator(None, num_train_examples=3668).feed.training(toy.train_input, 0)
    assert "has 64 examples in batches of 16, but the learning rate follows" in log.text


def test_eval_only_keeps_the_best_export_of_a_run_that_stopped_on_patience(tmp_path):
    stopped = toy.run(tmp_path, learning_rate=1e-9, steps_per_eval=2, train_steps=9, patience=1)
    assert (stopped["global_step"], stopped["export"]["global_step"]) == (4, 2)
    assert toy.run(tmp_path, eval_only=True)["export"]["global_step"] == 2


def test_the_callers_random_numbers_are_left_alone(tmp_path):
    def draws(action):
        random.seed(5)
        np.random.seed(5)
        action()
        return random.random(), np.random.random()

    untouched = draws(lambda: None)
    assert draws(lambda: toy.estimator(tmp_path / "a")) == untouched
    assert draws(lambda: toy.run(tmp_path / "b")) == untouched


def test_defaults_add_up():
    fn = cifar10_model_fn.with_defaults(resnet_size=8).with_defaults(batch_size=4)
    for params in ({"seed": 3}, Cifar10Settings(seed=3)):
        resolved = fn.resolve(params)
        assert (resolved.resnet_size, resolved.batch_size, resolved.seed) == (8, 4, 3)


def test_a_plain_dict_gives_the_seed_the_precision_and_the_folder(tmp_path):
    def build(params):
        return {"net": keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])}

    fn = model(build, lambda params: {})(lambda *arguments: EstimatorSpec("eval"))
    estimator = Estimator(fn, params={"seed": 7, "dtype": "bf16", "model_dir": tmp_path})
    assert (estimator.config.seed, estimator.model_dir) == (7, str(tmp_path))
    assert estimator.networks["net"].layers[0].compute_dtype == "bfloat16"
    assert Estimator(toy.model_fn, params={"md": tmp_path}).model_dir == str(tmp_path)


def test_a_value_that_equals_its_default_counts_as_given():
    def dtype_under(config):
        estimator = Estimator(toy.model_fn, config=config, params={"dtype": "bf16"})
        return estimator.networks["net"].layers[0].compute_dtype

    assert dtype_under(RunConfig(dtype="fp32")) == "float32"
    assert dtype_under(dataclasses.replace(RunConfig(), xla=False)) == "bfloat16"
    for name in ("resnet_size", "rs"):
        values = flags.FlagValues()
        command_line.define_flags(Cifar10Settings, values)
        values(["main", "--recipe=r1.8"])
        setattr(values, name, 56)
        assert cifar10_main.recipe.resolve(values).resnet_size == 56
    with pytest.raises(InputError, match="train_epochs would have no effect"):
        cifar10_main.recipe.resolve({"train_steps": 10, "train_epochs": 182})


def test_a_runs_settings_are_reused_by_an_explicit_call(tmp_path):
    result = toy.run(tmp_path, train_steps=2, patience=2, classes=4)
    settings = toy.ToySettings.from_run(tmp_path)
    estimator = Estimator(toy.model_fn, params=settings)
    assert estimator.evaluate(toy.eval_input)["loss"] == pytest.approx(result["metrics"]["loss"])
    assert toy.recipe.run(settings.replace(train_steps=3))["global_step"] == 3
    with pytest.raises(InputError, match=r"pass ToySettings\.from_run\(folder\)"):
        Estimator(toy.model_fn, params={"patience": 2})


@pytest.mark.parametrize("replicas", [1, 2])
def test_exports_build_no_networks_and_store_each_weight_once(tmp_path, replicas):
    builder = mock.Mock(side_effect=toy.networks)
    estimator = toy.estimator(tmp_path, replicas, toy.model_fn.with_networks(builder))
    path = estimator.train(toy.train_input, steps=1).export_saved_model(tmp_path / "export")
    assert builder.call_count == 1
    stored = tf.train.list_variables(f"{path}/variables/variables")
    assert [shape for _, shape in stored].count([4, 8]) == 1


def test_predict_reads_its_checkpoint_when_it_is_called(trained):
    estimator = toy.estimator(trained)
    with pytest.raises(InputError, match="missing"):
        estimator.predict(toy.eval_input, checkpoint_path="missing")
    predict = partial(estimator.predict, toy.eval_input, ["probabilities"])
    paths = [trained / f"checkpoints/ckpt-{step}" for step in (2, 4)]
    one_by_one = [[row["probabilities"] for row in predict(path)] for path in paths]
    in_turns = [
        [a["probabilities"], b["probabilities"]] for a, b in zip(*map(predict, paths), strict=True)
    ]
    assert not np.array_equal(*one_by_one)
    np.testing.assert_array_equal(np.swapaxes(in_turns, 0, 1), one_by_one)


def test_restoring_reads_the_checkpoint_once(trained):
    estimator = toy.estimator(trained)
    with mock.patch.object(checkpoints, "read", wraps=checkpoints.read) as read:
        estimator.restore()
        estimator.restore(trained)
    assert read.call_count == 2


@pytest.mark.parametrize(
    "params",
    [{"patience": 2}, {"stop_threshold": 0.9}, {"clean": True}, {"epochs_between_evals": 1}],
    ids=str,
)
def test_the_estimator_refuses_what_only_a_main_does(params):
    for given in (params, toy.ToySettings(**params), toy.recipe.resolve(params)):
        with pytest.raises(InputError, match=f"{min(params)} is acted on by a main"):
            Estimator(toy.model_fn, params=given)


def test_the_estimator_honours_devices_caps_and_hooks(tmp_path):
    params = {
        "num_gpus": 2,
        "max_train_steps": 2,
        "max_eval_steps": 1,
        "hooks": "LoggingMetricHook",
    }
    estimator = Estimator(toy.model_fn, tmp_path, params=params).train(toy.train_input, steps=5)
    assert (estimator.cluster.replicas, estimator.state.step) == (2, 2)
    assert estimator.evaluate(toy.eval_input)["eval_examples"] == 16
    assert "learning_rate" in (tmp_path / "metric.log").read_text()
    with pytest.raises(InputError, match="train_distribute has 3 devices"):
        toy.estimator(tmp_path, 3, num_gpus=2)
    with pytest.raises(InputError, match="does not train"):
        toy.estimator(tmp_path, eval_only=True).train(toy.train_input, steps=1)


def test_a_line_in_the_table_adds_a_network_to_both_mains(monkeypatch):
    def pooled(num_classes, units=4):
        layers = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(units)]
        return keras.Sequential(
            [keras.Input((None, None, 3)), *layers, keras.layers.Dense(num_classes)]
        )

    monkeypatch.setitem(networks.NETWORKS, "pooled", pooled)
    params = {"network": "pooled", "network_options": "units=5"}
    for fn, classes in ((cifar10_model_fn, 10), (imagenet_model_fn, 1001)):
        assert fn.networks_fn(params)["resnet"].weights[-2].shape == (5, classes)
    for wrong, message in (
        ({"network_options": "unit=5"}, "the pooled network takes units"),
        ({"resnet_size": 50}, "it needs --network resnet"),
        ({"network": "vgg"}, "one of resnet, fast, vit, pooled"),
    ):
        with pytest.raises(InputError, match=message):
            ImagenetSettings.create(params | wrong)


def test_help_shows_the_common_flags_and_helpfull_all_by_topic(capsys):
    texts = []
    for flag in ("--help", "--helpfull"):
        Recipe(Cifar10Settings, cifar10_main.plan).main([flag])
        texts.append(capsys.readouterr().out)
    short, full = texts
    assert short.count("\n  --") == 12 and "--helpfull" in short
    assert full.index("--data_dir, ") < full.index("Devices and threads:") < full.index("--tpu, ")
    assert all(f"--{k}" in full for k, v in Cifar10Settings.describe().items() if v.flag)


def test_copies_of_settings_do_not_share_their_default_folder():
    copied = dataclasses.replace(toy.ToySettings(), learning_rate=0.5)
    folders = {
        Estimator(toy.model_fn, params=each).model_dir for each in (copied, copied.settled())
    }
    assert len(folders - {copied.model_dir}) == 2


def test_settings_are_a_plain_dataclass_to_other_code():
    settings = toy.ToySettings(dropout=0.5)
    assert toy.ToySettings(**vars(settings)) == settings
    assert pickle.loads(pickle.dumps(settings)).given == copy.copy(settings).given == {"dropout"}


def test_defaults_of_a_model_fn_hold_on_given_networks_and_yield_to_rivals():
    model_fn = toy.model_fn.with_defaults(weighted=True, train_epochs=3, patience=2)
    batch, settings = next(iter(toy.eval_input())), toy.ToySettings(train_steps=5)
    first = model_fn(*batch, "eval", settings)
    assert len(model_fn(*batch, "eval", settings, first.networks).terms("net")) == 3
    assert Estimator(model_fn, params=settings).params.total_steps == 5


def test_a_plain_dict_may_use_our_names_in_its_own_way(log):
    params = {"dtype": "float64", "loss_scale": "dynamic", "xla": None, "ema_decay": 0.5}
    config = RunConfig().completed_by(params)
    assert (config.dtype, config.ema_decay) == ("fp32", 0.5)
    assert log.text.count("left to the model alone") == 2


def test_a_device_setting_beside_a_strategy_is_refused():
    config = RunConfig(train_distribute=toy.mirrored(2))
    with pytest.raises(InputError, match="all_reduce_alg would have no effect"):
        Estimator(toy.model_fn, config=config, params={"all_reduce_alg": "nccl"})


@pytest.mark.parametrize("per_loop", [1, 3])
def test_a_repeated_input_may_still_end(tmp_path, log, per_loop):
    once, spec = iter([*toy.train_input().take(2)]), toy.train_input().element_spec
    batches = tf.data.Dataset.from_generator(lambda: once, output_signature=spec).repeat()
    estimator = toy.estimator(tmp_path, iterations_per_loop=per_loop)
    assert estimator.train(lambda: batches, steps=9).latest_checkpoint().endswith("ckpt-2")
    assert "the input ended at step 2" in log.text
