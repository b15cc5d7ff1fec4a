"""Each check must catch the fault that it is for, and every recipe of ours must pass them all."""

import dataclasses
import importlib
from functools import partial

import keras
import pytest
import tensorflow as tf

from official.utils import EstimatorSpec, InputError, Serving, model
from official.utils.check import checks, command
from official.utils.check.subject import Subject
from official.utils.commands import catalog
from tests import toy
from tests.helpers import ROOT, sampled


@pytest.mark.slow
@pytest.mark.parametrize("module", catalog.RECIPES)
def test_our_recipes_pass(module, one_block):
    findings = list(command.check(importlib.import_module(module).recipe))
    assert [each for each in findings if each.status != "pass"] == []
    assert len(findings) == 9


def test_the_catalog_lists_every_main():
    paths = (path for path in ROOT.glob("official/*/*.py") if "= Recipe(" in path.read_text())
    assert {f"official.{path.parent.name}.{path.stem}" for path in paths} == {*catalog.RECIPES}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_fn": toy.model_fn.with_networks(lambda p: toy.networks(p))}, "other networks"),
        ({"eval_input_fn": lambda: toy.eval_input().skip(1)}, "For evaluation, the plan's input"),
        ({"train_input_fn": partial(toy.train_input, 16, 2)}, "For training, the plan's input"),
    ],
    ids=["model", "evaluation", "training"],
)
def test_a_command_that_differs_from_its_imported_functions_is_caught(tmp_path, change, message):
    subject = Subject(toy.plan(toy.ToySettings()), str(tmp_path), toy)
    assert checks.command_runs_imported_functions(subject)
    changed = Subject(dataclasses.replace(subject.experiment, **change), str(tmp_path), toy)
    changed.trained = subject.trained
    with pytest.raises(checks.Failure, match=message):
        checks.command_runs_imported_functions(changed)


@pytest.mark.parametrize(
    ("module", "overrides"),
    sampled(
        [
            ("resnet.cifar10_main", {"recipe": "fast", "resnet_size": None}),
            ("resnet.cifar10_main", {"mix_up": True, "dtype": "fp16", "ema_decay": 0.9}),
            ("resnet.cifar10_main", {"enable_lars": True, "dtype": "bf16"}),
            ("resnet.cifar10_main", {"enable_quantize": True, "online_quantize": True}),
            ("bert.run_pretraining", {"dtype": "fp16", "gradient_accumulation_steps": 2}),
            ("gan.dcgan_main", {"loss": "wasserstein_gp", "discriminator_steps": 2}),
        ],
        "mix_up",
    ),
    ids=str,
)
@pytest.mark.slow
def test_our_options_stay_on_a_gpu(tmp_path, one_block, module, overrides):
    recipe = importlib.import_module(f"official.{module}").recipe
    given = {name: each for name, each in {**recipe.small, **overrides}.items() if each is not None}
    subject = Subject(recipe.plan(recipe.settings.create(given)), str(tmp_path))
    assert "ops have kernels" in checks.step_stays_on_gpu(subject)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("module", "overrides"),
    [
        ("resnet.imagenet_main", {"network": "MobileNetV2", "network_options": "alpha=0.35"}),
        ("resnet.imagenet_main", {"network": "vit", "network_options": "num_hidden_layers=2"}),
        ("resnet.cifar10_main", {"network": f"{ROOT}/tests/official/resnet/own_network.py:build"}),
        ("bert.run_classifier", {"problem_type": "tagging"}),
        ("bert.run_classifier", {"problem_type": "multi_label"}),
        ("bert.run_classifier", {"problem_type": "regression"}),
    ],
    ids=lambda each: str(each)[-24:],
)
def test_other_networks_and_heads_pass(module, overrides):
    findings = command.check(importlib.import_module(f"official.{module}").recipe, overrides)
    assert [each for each in findings if each.status != "pass"] == []


def with_loss(change):
    @toy.model_fn.wrap
    def model_fn(features, labels, mode, params, networks):
        spec = toy.model_fn(features, labels, mode, params, networks)
        losses = {"net": change(spec.terms("net")[0])} if spec.losses else {}
        return EstimatorSpec(mode, spec.predictions, losses, spec.metrics)

    return {"model_fn": model_fn}


def with_features(change):
    @toy.model_fn.wrap
    def model_fn(features, *rest):
        return toy.model_fn(change(features), *rest)

    return {"model_fn": model_fn}


def with_blocked_gradient():
    def networks(_):
        blocker = keras.layers.Lambda(tf.stop_gradient)
        lost = keras.layers.Dense(4, name="lost")
        return {"net": keras.Sequential([keras.Input((4,)), lost, blocker, keras.layers.Dense(3)])}

    return {"model_fn": model(networks, toy.optimizers, settings=toy.ToySettings)(toy.model_fn)}


def with_serving(preprocess):
    def serving(_):
        return Serving(tf.TensorSpec([None, 4]), preprocess)

    fn = model(toy.networks, toy.optimizers, settings=toy.ToySettings, serving_fn=serving)
    return {"model_fn": fn(toy.model_fn), "raw_examples": toy.examples(toy.EVAL_SIZE)[0][:3]}


def dropping():
    return toy.eval_input().rebatch(16, drop_remainder=True)


BROKEN = {
    "zero rate": (
        checks.loss_falls,
        {"params": toy.ToySettings(learning_rate=0, dropout=0.5)},
        "learning rate",
    ),
    "stop_gradient": (checks.gradients_reach_everything, with_blocked_gradient(), "lost/kernel"),
    "summed loss": (
        checks.replicas_agree,
        with_loss(lambda each: tf.reduce_sum(each) ** 2),
        "differ by",
    ),
    "hidden context": (
        checks.resume_is_exact,
        {"train_input_fn": lambda: toy.train_input()},
        "lambda",
    ),
    "dropped tail": (checks.evaluation_counts_everything, {"eval_input_fn": dropping}, "48 of 50"),
    "dropped tail of unknown size": (
        checks.evaluation_counts_everything,
        {"eval_input_fn": dropping, "eval_examples": None},
        "may be dropped",
    ),
    "unsharded": (
        checks.evaluation_counts_everything,
        {"eval_input_fn": lambda context: toy.eval_input()},
        "would evaluate 100",
    ),
    "batch statistics": (
        checks.evaluation_counts_everything,
        with_features(lambda x: x - tf.reduce_mean(x, 0)),
        "on two",
    ),
    "skewed serving": (checks.export_equals_predict, with_serving(lambda x: x / 2), "differs"),
    "string op": (
        checks.step_compiles,
        with_features(lambda x: tf.strings.to_number(tf.strings.as_string(x))),
        "XLA refuses",
    ),
    "boolean_mask": (
        checks.step_compiles,
        with_loss(lambda loss: tf.reduce_mean(tf.boolean_mask(loss, loss > 1))),
        "depends on the data",
    ),
    "ragged batches": (
        checks.step_compiles,
        {"train_input_fn": partial(toy.eval_input, 16)},
        "no static shape",
    ),
    "int32 arithmetic": (
        checks.step_stays_on_gpu,
        with_features(lambda x: x + tf.cast(tf.cast(x, tf.int32) % 2, tf.float32)),
        r"at 1 of \d+ ops.*FloorMod, from .*test_check.py:\d+.*batch of int32.*Cast to int64",
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
@pytest.mark.slow
def test_a_broken_recipe_is_caught(tmp_path, fault):
    check, changes, message = BROKEN[fault]
    experiment = dataclasses.replace(toy.plan(toy.ToySettings()), **changes)
    with pytest.raises(checks.Failure, match=message):
        check(Subject(experiment, str(tmp_path)))


@pytest.mark.slow
def test_the_command_prints_a_table_explains_and_fails(capsys):
    with pytest.raises(SystemExit, match="1"):
        command.main(["tests.toy", "--learning_rate=0", "--dropout=0.2", "--batch_norm"])
    table, explanation = capsys.readouterr().out.split("\n\n")
    assert [line[:4] for line in table.splitlines()] == ["pass", "FAIL"] + ["pass"] * 7
    assert "Look at the learning rate" in " ".join(explanation.split())


def test_a_module_without_a_recipe_is_named(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "no_recipe.py").write_text("")
    with pytest.raises(InputError, match="no_recipe.py has no `recipe"):
        command.main([str(tmp_path / "no_recipe.py")])
    with pytest.raises(InputError, match="cannot be imported"):
        command.main(["no.such.module"])
