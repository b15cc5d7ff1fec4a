"""`--recipe transfer` on images, and updating a model when its data changes."""

import numpy as np
import pytest
from PIL import Image

from official.resnet import imagenet_main
from official.utils import Estimator, InputError
from official.utils.data import holdout
from official.utils.training.weights.trained_run import TrainedRun
from tests.helpers import ROOT

OWN = f"{ROOT}/tests/official/resnet/own_network.py:of_pixels"
RUIN = {"optimizer": "adamw", "learn_rate": 1e-6, "weight_decay": 1e6, "train_steps": 1}
"""One step that takes every kernel to zero."""
slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("no_export")


def write(folder, names, numbers):
    """Each class is noise that is bright on the side that it is named after."""
    sides = {"left": np.s_[:, :16], "right": np.s_[:, 16:], "top": np.s_[:16]}
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            pixels = np.random.default_rng(number).integers(0, 99, (32, 32, 3), np.uint8)
            pixels[sides[name]] += 99
            Image.fromarray(pixels).save(folder / name / f"{number}.png")


@pytest.fixture
def run(tmp_path):
    write(tmp_path / "data/train", ("left", "right"), range(15))
    given = {"data_dir": tmp_path / "data", "network": OWN, "image_size": 32, "batch_size": 8}
    return lambda name, **more: imagenet_main.recipe.run(given | {"md": tmp_path / name} | more)


@slow
def test_the_recipe_measures_mirroring_resumes_exactly_and_scores_the_test_split(run, tmp_path):
    write(tmp_path / "data/test", ("left", "right"), range(50, 52))
    given = {"recipe": "transfer", "train_steps": 4, "steps_per_eval": 2}
    whole = run("whole", **given)
    assert [each["global_step"] for each in whole["evaluations"]] == [0, 2, 4]
    assert whole["selection"]["data"]["origin"].endswith("held out")
    assert whole["selection"]["data_used_for"] == ["choice of weights", "calibration"]
    assert (whole["test"]["data"]["examples"], whole["test"]["metrics"]["accuracy"]) == (4, 1)
    assert TrainedRun.open(str(tmp_path / "whole")).settings["mirror"] is False

    for stop in ({"stop_threshold": 0.5}, {"max_train_steps": 2}, {}):  # in each stage
        resumed = run("parts", **given, **stop)
        assert resumed["global_step"] == stop.get("max_train_steps", 0 if stop else 4)
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert resumed["evaluations"] == whole["evaluations"]


@slow
def test_a_ruinous_second_stage_leaves_the_calibrated_head(run, tmp_path, log):
    result = run("run", recipe="transfer", mirror=True, **RUIN)
    assert result["evaluations"][-1]["accuracy"] < result["metrics"]["accuracy"] == 1
    assert (result["selection"]["stage"], result["export"]["global_step"]) == ("head", 0)
    assert "Keeping the fitted last layer" in log.text and "predict" in log.text
    # Six held-out images that are all right justify a probability of about 7 in 8.
    assert np.exp(-result["metrics"]["cross_entropy"]) == pytest.approx(7 / 8, abs=0.03)
    assert run("run", eval_only=True)["metrics"] == result["metrics"]


@slow
def test_changed_data_is_fitted_again_with_the_old_hold_out(run, tmp_path, log):
    first = run("run", fine_tune=True)
    assert "step" not in log.text.replace(str(tmp_path), "")
    before = holdout.Sides.read(str(tmp_path / "run"))
    write(tmp_path / "data/train", ("left", "right"), range(15, 20))
    with pytest.raises(InputError, match="repeat the command with --allow_changed_data"):
        run("run", fine_tune=True)
    second = run("run", fine_tune=True, allow_changed_data=True)
    assert second["weights_sha256"] != first["weights_sha256"]
    assert second["data"]["train"]["examples"] == 32
    after = holdout.Sides.read(str(tmp_path / "run"))
    assert {*before.held_out} < {*after.held_out} and {*before.trained} < {*after.trained}

    write(tmp_path / "data/train", ("top",), range(10))
    with pytest.raises(InputError, match="gained the class 'top'.*--allow_changed_data"):
        run("run", fine_tune=True)
    assert run("run", fine_tune=True, allow_changed_data=True)["metrics"]["accuracy"] == 1
    assert TrainedRun.open(str(tmp_path / "run")).settings["label_names"][-1] == "top"

    unfrozen = run("all", pmcp=tmp_path / "run", **RUIN)
    assert unfrozen["evaluations"][-1]["accuracy"] < unfrozen["metrics"]["accuracy"] == 1


def test_the_recipe_needs_weights_and_a_main():
    for more in ({"recipe": "transfer"}, {"fine_tune": True}):
        with pytest.raises(InputError, match="needs pretrained weights"):
            imagenet_main.plan(imagenet_main.recipe.resolve({"use_synthetic_data": True} | more))
    with pytest.raises(InputError, match="acted on by a main"):
        Estimator(imagenet_main.model_fn, params={"recipe": "transfer"})
