"""A run is bound to the content of its data and of its pretrained weights."""

import dataclasses
import json
import shutil
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

from official.mnist import mnist_main
from official.utils import DataIdentity, InputError, Recipe
from official.utils.report import page, runs
from official.utils.run.recipe import load_recipe
from tests import toy
from tests.helpers import ROOT, fingerprint, write_mnist

LINEAR = {"model": "linear", "batch_size": 8, "steps_per_eval": 2, "hooks": ()}


def mnist(folder, data, steps=4, **more):
    given = {"model_dir": folder, "data_dir": data, "max_train_steps": steps}
    return mnist_main.recipe.run(LINEAR | given | more)


def with_one_other_label(data, tmp_path, prefix):
    copy = shutil.copytree(data, tmp_path / "changed")
    path = copy / f"{prefix}-labels-idx1-ubyte"
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([(content[-1] + 1) % 10]))
    return copy


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("bound")
    write_mnist(root / "data")
    return root, mnist(root / "run", root / "data")


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original[0] / "run", tmp_path / "run"), original[0] / "data"


@pytest.mark.slow
def test_moved_data_resumes_with_its_evaluations(run, tmp_path):
    write_mnist(tmp_path / "moved", zipped=True)
    result = mnist(run[0], tmp_path / "moved", steps=6)
    assert [each["global_step"] for each in result["evaluations"]] == [2, 4, 6]


def test_other_training_data_is_refused_until_it_is_allowed(run, tmp_path):
    folder, changed = run[0], with_one_other_label(run[1], tmp_path, "train")
    before = fingerprint(folder)
    with pytest.raises(InputError, match="as many examples and other content.*allow_changed_data"):
        mnist(folder, changed, steps=6)
    with pytest.raises(InputError, match="has finished, and would learn nothing"):
        mnist(folder, changed, allow_changed_data=True)
    assert fingerprint(folder) == before
    assert mnist(folder, changed, steps=6, allow_changed_data=True)["global_step"] == 6
    data = json.loads((folder / "settings.json").read_text())["data"]
    assert (data["train"]["origin"], data["earlier_train"][0]["until_step"]) == (str(changed), 4)


def test_a_finished_run_evaluates_new_data_afresh(original, run, tmp_path):
    changed = with_one_other_label(run[1], tmp_path, "t10k")
    result = mnist(run[0], changed)
    assert result["metrics"]["loss"] != original[1]["metrics"]["loss"]
    assert result["evaluations"] == [result["best"]] and result["best"]["global_step"] == 4
    assert result["data"]["metrics"]["origin"] == str(changed)
    kept = json.loads((run[0] / "settings.json").read_text())["data"]["earlier_evaluations"]
    assert kept[0]["evaluations"] == original[1]["evaluations"]
    assert str(changed) in (run[0] / "metric.log").read_text().splitlines()[-1]


def test_a_report_names_the_data_of_a_later_evaluation(original, run, tmp_path):
    changed = with_one_other_label(run[1], tmp_path, "t10k")
    result = mnist(run[0], changed, eval_only=True)
    assert result["data"]["evaluations"] == original[1]["data"]["evaluations"]
    html = page.render([runs.read_run(str(run[0]))])
    assert f"<td>{changed} (" in html and f", on {run[1]} (" in html


@pytest.mark.slow
def test_patience_starts_again_when_less_is_evaluated(tmp_path):
    still = {"learning_rate": 1e-9, "steps_per_eval": 2, "train_steps": 20, "patience": 1}
    assert toy.run(tmp_path, **still)["global_step"] == 4
    again = toy.run(tmp_path, **still, max_eval_steps=1)
    assert (again["global_step"], again["best"]["global_step"]) == (6, 4)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_folder_without_fingerprints_is_checked_by_its_sizes(tmp_path, is_changed, log):
    folder = shutil.copytree(ROOT / "tests/stored/format_1", tmp_path / "run")
    size = toy.EVAL_SIZE - is_changed

    def plan(settings):
        dataset = partial(tf.data.Dataset.from_tensors, toy.examples(size))
        changes = {"eval_input_fn": lambda: dataset(), "eval_examples": size}
        return dataclasses.replace(toy.plan(settings), **changes)

    result = Recipe(toy.ToySettings, plan).run(toy.ToySettings.from_run(folder))
    assert result["eval_examples"] == size and ("evaluated afresh" in log.text) == is_changed
    assert bool(result["data"]["metrics"]["digest"]) == is_changed


@pytest.mark.slow
def test_pretrained_weights_are_known_by_their_content(tmp_path):
    def resume(source, steps):
        return toy.run(tmp_path / "run", pmcp=source, max_train_steps=steps)["global_step"]

    for name, seed in (("r", 0), ("other", 1)):
        toy.estimator(tmp_path / name, seed=seed).train(toy.train_input, steps=1)
    resume(tmp_path / "r", 1)
    assert resume(f"{tmp_path}/./r/", 1) == 1
    assert resume((tmp_path / "r").rename(tmp_path / "moved"), 2) == 2
    with pytest.raises(InputError, match="pretrained_model_checkpoint_path is .*other"):
        resume(tmp_path / "other", 3)


@pytest.mark.parametrize(
    "main",
    [
        *("resnet.cifar10_main", "resnet.imagenet_main", "resnet.digits_main", "gan.dcgan_main"),
        *("bert.run_classifier", "bert.run_squad", "bert.run_pretraining", "qanet.qanet_main"),
    ],
)
def test_every_family_fingerprints_both_splits_repeatably(main):
    recipe = load_recipe(f"official.{main}")
    first, second = (recipe.plan(recipe.resolve(recipe.small)) for _ in range(2))
    assert first.train_data == second.train_data and first.eval_data == second.eval_data
    assert first.train_data.examples > 0 and first.eval_data.examples > 0


def test_a_fingerprint_tells_apart_what_only_joins_to_the_same_bytes():
    contents = (["ab", "c"], ["a", "bc"], [["ab"], "c"], [np.zeros(4)], [np.zeros((2, 2))])
    assert len({DataIdentity.of("", 1, *each).digest for each in contents}) == len(contents)
