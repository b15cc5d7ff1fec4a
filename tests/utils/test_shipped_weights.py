import contextlib
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import official
from benchmarks import reference_run, untrained
from official.gan import dcgan_main, quality
from official.resnet import cifar10_main, prune
from official.utils import InputError, WarmStart, shipped_weights
from official.utils.commands import catalog, export
from official.utils.data import identity
from official.utils.data.datasets import cifar10
from official.utils.logs import console
from official.utils.run import references
from official.utils.run.records.run_folder import RunFolder, has_source
from official.utils.training.weights import checkpoints
from official.utils.training.weights.names import named_weights
from tests.helpers import fingerprint

FAST, RESNET = "zoo:fast-cifar10", "zoo:resnet20-cifar10"
PINNED = {
    FAST: {"accuracy": 0.9052, "digest": "c6ec64e586c60f8d"},
    RESNET: {"accuracy": 0.9199, "digest": "22b3cd41e197ef87"},
}
"""A name never changes its weights. The accuracy is that on CIFAR-10's 10,000 test images."""
TINY = {"resnet_size": 8, "batch_size": 4, "use_synthetic_data": True, "num_gpus": 0}
ONE_STEP = TINY | {"train_steps": 1, "max_eval_steps": 1}


@pytest.fixture(autouse=True)
def nothing_is_written_in_the_package():
    folder = shipped_weights.FOLDER
    before = fingerprint(folder)
    yield
    assert fingerprint(folder) == before


def test_each_name_keeps_its_weights_and_trained_as_long_as_its_curve(capsys):
    assert shipped_weights.names() == list(PINNED)
    catalog.main([])
    listing = capsys.readouterr().out
    curves = {f"zoo:{each.name}": each.evaluations[-1] for each in references.shipped()}
    for name, pinned in PINNED.items():
        folder = shipped_weights.locate(name)
        assert name in listing and identity.of_source(folder) == pinned["digest"]
        assert checkpoints.load(folder)[1]["global_step"] == curves[name]["global_step"]
        # A curve is renewed with the recipe's defaults, so it is of another run than the weights.
        assert curves[name]["accuracy"] == pytest.approx(pinned["accuracy"], abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("name", PINNED)
def test_eval_only_gives_the_pinned_accuracy(tmp_path, real_data, no_export, name):
    settings = {"eval_only": True, "pmcp": name, "data_dir": real_data("cifar10")}
    result = cifar10_main.recipe.run(settings | {"model_dir": tmp_path})
    assert result["eval_examples"] == 10_000
    assert result["metrics"]["accuracy"] == pytest.approx(PINNED[name]["accuracy"], abs=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "width"), [(FAST, 128), (RESNET, 64)])
def test_a_name_predicts_exports_and_judges_a_gan(tmp_path, real_data, name, width):
    data = cifar10.load(real_data("cifar10"))
    pictures, labels = data.test.images[:50], data.test.labels[:50]
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"{number:02d}.png")
    rows = official.load(name).predict(tmp_path)
    predicted = [cifar10.LABEL_NAMES.index(row["label"]) for row in rows]
    assert np.mean(predicted == labels) >= 0.8

    source = dcgan_main.recipe.resolve({"feature_model": name}).feature_model
    features, classes = quality.load_extractor(source, 3)(pictures)
    assert features.shape == (50, width) and list(classes) == predicted
    assert export.export(name, "keras", str(tmp_path / "model.keras")) < export.TOLERANCE


@pytest.mark.slow
def test_a_name_scores_an_untrained_gan(monkeypatch, capsys):
    flags = f"--use_synthetic_data --width 4 --bs 8 --eval_samples 13 --feature_model {FAST}"
    monkeypatch.setattr("sys.argv", ["untrained", "official.gan.dcgan_main", *flags.split()])
    monkeypatch.setattr(console, "program", contextlib.nullcontext)
    untrained.main()
    assert json.loads(capsys.readouterr().out)["frechet_distance"] > 0


def stored_in(source):
    return checkpoints.load(shipped_weights.locate(str(source)))[1]


def test_a_name_is_a_warm_start_in_python():
    networks = cifar10_main.cifar10_model_fn.networks_fn({"recipe": "fast"})
    WarmStart(FAST, reset_head=False).load_into(networks)
    stored = stored_in(FAST)
    for name, variable in named_weights(networks).items():
        np.testing.assert_array_equal(variable, stored[f"networks/{name}"])


@pytest.mark.slow
def test_weights_are_shipped_once_and_without_local_paths(tmp_path, monkeypatch, no_export):
    cifar10_main.recipe.run(ONE_STEP | {"model_dir": tmp_path / "ours"})
    monkeypatch.setattr(shipped_weights, "FOLDER", tmp_path / "weights")
    reference_run.ship_weights(str(tmp_path / "ours"), "tiny")
    assert str(tmp_path) not in (tmp_path / "weights/tiny/settings.json").read_text()
    ours, shipped = map(stored_in, (tmp_path / "ours", "zoo:tiny"))
    weights = [name for name in ours if name.startswith("networks/resnet/")]
    assert weights
    for name in weights:
        np.testing.assert_array_equal(shipped[name], ours[name])
    with pytest.raises(InputError, match="never changes its weights"):
        reference_run.ship_weights(str(tmp_path / "ours"), "tiny")


@pytest.mark.slow
def test_the_shipped_resnet_teaches_and_is_pruned(tmp_path, no_export):
    taught = {"enable_kd": True, "teacher_dir": RESNET, "model_dir": tmp_path / "student"}
    cifar10_main.recipe.run(ONE_STEP | taught)
    ours, student = map(stored_in, (RESNET, tmp_path / "student"))
    teacher = {k: v for k, v in student.items() if k.startswith("networks/teacher/")}
    assert teacher
    for name, value in teacher.items():
        np.testing.assert_array_equal(value, ours[name.replace("teacher", "resnet")])

    prune.prune(RESNET, 0.5, str(tmp_path / "pruned"))
    report = json.loads((tmp_path / "pruned" / prune.REPORT).read_text())
    assert report["after"]["parameters"] < report["before"]["parameters"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"pmcp": "zoo:nothing"}, f"path: this release has no weights zoo:nothing; it has {FAST}"),
        ({"pmcp": "zoo:../run"}, "no weights zoo:../run"),
    ],
)
def test_an_unknown_name_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        cifar10_main.recipe.resolve(given)


@pytest.mark.parametrize("action", ["eval_only", "clean"])
@pytest.mark.parametrize("spelled", [str, shipped_weights.locate])
def test_no_run_writes_in_the_package(spelled, action):
    with pytest.raises(InputError, match="is part of the package"):
        cifar10_main.recipe.run({"model_dir": spelled(FAST), "synth": True, action: True})


def test_a_run_records_the_name_and_still_opens_once_the_package_has_moved(tmp_path, monkeypatch):
    folder = RunFolder(str(tmp_path))
    given = {"model_dir": folder.path, "feature_model": FAST}
    folder.bind(dcgan_main.recipe.module, dcgan_main.recipe.resolve(given), "MNIST", {})
    assert folder.record().settings["feature_model"] == FAST
    moved = shutil.copytree(shipped_weights.FOLDER, tmp_path / "weights")
    monkeypatch.setattr(shipped_weights, "FOLDER", moved)
    again = dcgan_main.recipe.settings.from_run(tmp_path).feature_model
    assert again == str(moved / "fast-cifar10")
    assert has_source(folder.record(), "feature_model", again)


def test_a_folder_whose_name_starts_with_zoo_is_still_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "zoo:mine").mkdir()
    assert shipped_weights.locate("zoo:mine") == "zoo:mine"
