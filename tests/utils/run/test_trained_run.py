"""A run folder says what made it, and every way of opening it finds the same weights."""

import dataclasses
import functools
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass

import keras
import pytest

import official
from official.resnet import cifar10_main
from official.utils import Estimator, InputError, Recipe, run_record
from official.utils.commands import catalog
from official.utils.run.records.model_code import ModelCode
from official.utils.training.weights.trained_run import TrainedRun
from tests import toy
from tests.helpers import ROOT

OWN_RECIPE = """
import dataclasses
from official.utils import Recipe
from official.resnet import digits_main
import keras

def networks(params):
    layers = [keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(4, {activation!r})]
    return {{"resnet": keras.Sequential([*layers, keras.layers.Dense(10)])}}

model_fn = digits_main.model_fn.with_networks(networks)

def plan(settings):
    return dataclasses.replace(digits_main.plan(settings), model_fn=model_fn)

recipe = Recipe(digits_main.DigitsSettings, plan, model_fn=model_fn)
"""


def own_recipe(folder, activation="silu"):
    """Imports the user's module afresh, as a new process would."""
    (folder / "own_digits.py").write_text(OWN_RECIPE.format(activation=activation))
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    sys.modules.pop("own_digits", None)
    return catalog.load_recipe(str(folder / "own_digits.py"))


@pytest.fixture(scope="module")
def own_run(tmp_path_factory):
    """A folder with the user's module, in a git repository, and its run in `run`."""
    folder = tmp_path_factory.mktemp("own")
    recipe = own_recipe(folder)
    if shutil.which("git"):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init", "-q"], ["add", "own_digits.py"], [*author, "commit", "-qm", "1"]):
            subprocess.run(["git", *command], cwd=folder, check=True)
    recipe.run({"model_dir": folder / "run", "train_steps": 3})
    return folder


def contents(folder):
    kept = [folder / "result.json", *(folder / "export").rglob("*.pb")]
    return {path: path.read_bytes() for path in kept}


def test_the_record_names_the_recipe_the_version_and_what_was_given(own_run):
    record = json.loads((own_run / "run/settings.json").read_text())
    assert (record["format_version"], record["recipe"]) == (2, "own_digits")
    assert record["version"] == official.__version__
    assert record["given"] == ["model_dir", "train_steps"]
    code = ModelCode.read(str(own_run / "run"))
    assert code.fingerprint and code.own_functions == ["networks"]
    if shutil.which("git"):
        head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=own_run, text=True)
        assert code.git_commit == head.strip()


def test_the_stock_main_refuses_a_folder_of_another_recipe(own_run, tmp_path):
    from official.resnet import digits_main

    before = contents(own_run / "run")
    with pytest.raises(InputError, match="written by own_digits, and this is official.resnet.digi"):
        digits_main.recipe.run({"model_dir": own_run / "run", "eval_only": True})
    with pytest.raises(InputError, match="trained with your own networks"):
        digits_main.recipe.run({"model_dir": tmp_path, "pmcp": own_run / "run", "eval_only": True})
    with pytest.raises(InputError, match="trained with your own networks"):
        Estimator(digits_main.model_fn, own_run / "run").restore()
    assert contents(own_run / "run") == before


def test_export_rebuilds_the_users_network_only_if_the_user_names_its_recipe(own_run, tmp_path):
    from official.utils.commands import export

    sys.modules.pop("own_digits", None)
    run, output = str(own_run / "run"), str(tmp_path / "model.keras")
    with pytest.raises(InputError, match="written by own_digits.*--main"):
        export.export(run, "keras", output)
    assert "own_digits" not in sys.modules
    with pytest.raises(InputError, match="written by own_digits, and this is official"):
        export.export(run, "keras", output, main="official.resnet.digits_main")
    own_recipe(own_run)
    assert export.export(run, "keras", output, main=str(own_run / "own_digits.py")) < 1e-5
    assert "silu" in keras.saving.load_model(output).to_json()


def test_a_rerun_with_edited_code_says_so_and_keeps_the_old_export(own_run, tmp_path, log):
    folder = shutil.copytree(own_run / "run", tmp_path / "run")
    settings = {"model_dir": folder, "train_steps": 3}
    assert "code_changed" not in own_recipe(tmp_path).run(settings)
    assert "has changed" not in log.text
    before, edited = contents(folder), own_recipe(tmp_path, "relu")
    assert edited.run(settings)["code_changed"]
    assert edited.run({"model_dir": folder, "eval_only": True})["code_changed"]
    assert contents(folder) == before
    Estimator(edited.model_fn, folder).restore()
    assert log.text.count("the model's code has changed") == 3


def test_an_edited_augmentation_is_a_change_of_code(tmp_path):
    def code(augment):
        given = functools.partial(cifar10_main.input_fn, augment=augment, data_dir=str(augment))
        return ModelCode.of(cifar10_main.model_fn, {}, given)

    code(lambda image, seed: image // 2).write(str(tmp_path))
    assert not code(lambda image, seed: image // 2).compare_with(str(tmp_path))
    assert code(lambda image, seed: image // 3).compare_with(str(tmp_path))
    assert code(None).compare_with(str(tmp_path))
    assert not ModelCode.of(cifar10_main.model_fn, {}).compare_with(str(tmp_path))  # as in predict


def test_building_a_functional_model_is_no_change_of_code():
    class Network(keras.Model):
        def __init__(self):
            super().__init__(inputs := keras.Input((1,)), inputs + 1)

    model_fn = cifar10_main.model_fn.with_networks(lambda params: {"resnet": Network()})
    before = ModelCode.of(model_fn, {})
    Network()
    assert ModelCode.of(model_fn, {}) == before


def test_a_run_that_stopped_on_patience_stands_for_its_best_weights(tmp_path):
    """The rate is so high that the score falls after its best."""
    run = tmp_path / "run"
    stopped = toy.run(run, learning_rate=3, steps_per_eval=1, train_steps=60, patience=2)
    best, last = stopped["best"], stopped["evaluations"][-1]
    assert stopped["stop_reason"] == "patience" and best["loss"] != last["loss"]
    elsewhere = toy.run(tmp_path / "copy", pmcp=run, eval_only=True)
    for result in (stopped, elsewhere, toy.run(run, eval_only=True)):
        assert result["metrics"]["loss"] == pytest.approx(best["loss"])
        assert result["weights_sha256"] == stopped["weights_sha256"]
    named = toy.estimator(None).evaluate(toy.eval_input, checkpoint_path=run)
    assert named["global_step"] == best["global_step"]


def test_a_folder_that_only_evaluated_needs_its_source_no_more(tmp_path):
    trained = toy.run(tmp_path / "source", train_steps=2)
    toy.run(tmp_path / "applied", pmcp=tmp_path / "source", eval_only=True)
    shutil.rmtree(tmp_path / "source")
    again = toy.run(tmp_path / "again", pmcp=tmp_path / "applied", eval_only=True)
    assert again["weights_sha256"] == trained["weights_sha256"]


def test_a_trained_run_that_has_lost_its_checkpoints_is_refused(tmp_path):
    toy.run(tmp_path, train_steps=2)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(InputError, match="has no weights"):
        TrainedRun.open(str(tmp_path)).weights()


def test_a_mistyped_model_dir_is_neither_exported_nor_applied(tmp_path):
    estimator = toy.estimator(tmp_path / "mistyped")
    with pytest.raises(InputError, match="mistyped has no checkpoint"):
        estimator.predict(toy.eval_input)
    estimator.evaluate(toy.eval_input)
    with pytest.raises(InputError, match="mistyped has no checkpoint"):
        estimator.export_saved_model(tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_a_run_resumes_with_its_own_command_after_defaults_have_changed(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Later(toy.ToySettings):
        learning_rate: float = 0.5
        train_epochs: float = 7

    command = {"decay": True, "hooks": ()}
    unbroken = toy.run(tmp_path / "unbroken", **command)
    toy.run(tmp_path / "run", **command, max_train_steps=2)
    later = Recipe(Later, toy.plan)
    resumed = later.run(command | {"model_dir": tmp_path / "run"})
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert later.resolve({"model_dir": tmp_path / "new"}).learning_rate == 0.5


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("format_1", None),
        ("format_1_bert", "official.bert.run_classifier"),
        ("format_1_compressed", "official.resnet.cifar10_main"),
        ("format_1_dcgan", "official.gan.dcgan_main"),
        ("format_1_imagenet", "official.resnet.imagenet_main"),
        ("format_1_mnist", "official.mnist.mnist_main"),
        ("format_1_qanet", "official.qanet.qanet_main"),
    ],
)
def test_the_migration_finds_the_recipe_and_loses_nothing(tmp_path, name, recipe):
    folder = ROOT / "tests/stored" / name
    old, record = json.loads((folder / "settings.json").read_text()), run_record.read(str(folder))
    assert (record.recipe, record.dataset) == (recipe, old["dataset"])
    assert record.settings.items() >= old["settings"].items()
    assert record.data.items() >= old.get("data", {}).items()
    record.write(str(tmp_path))
    assert run_record.read(str(tmp_path)) == record


def test_the_migration_renames_fast94_and_keeps_qanets_first_warm_up(tmp_path):
    def migrated(dataset, **settings):
        old = {"format_version": 1, "dataset": dataset, "settings": settings}
        (tmp_path / "settings.json").write_text(json.dumps(old))
        return dataclasses.asdict(run_record.read(str(tmp_path)))["settings"]

    assert migrated("CIFAR-10", resnet_size=56, recipe="fast94")["recipe"] == "fast93"
    assert migrated("SQuAD", char_dim=8, max_question_length=8)["warmup"] == "log"
