"""Runs that keep files of their recipe's, end with outputs, or have no evaluation."""

import dataclasses
import json

import numpy as np
import pytest

from official.utils import InputError, Recipe
from official.utils.training.weights.checkpoints import Checkpoints
from tests import toy


def run(folder, changes=(), **overrides):
    def outputs(outcome):
        return {"out.txt": str(next(outcome.predict(lambda: toy.eval_input(8))))}

    own = {"files": {"assets/words.txt": "a"}, "outputs": outputs, "output_names": ["out.txt"]}
    recipe = Recipe(
        toy.ToySettings, lambda s: dataclasses.replace(toy.plan(s), **own | dict(changes))
    )
    return recipe.run(
        {"model_dir": folder, "hooks": (), "train_steps": 6, "steps_per_eval": 2} | overrides
    )


@pytest.mark.slow
def test_a_run_without_evaluation_can_be_evaluated_later_and_cleaned(tmp_path):
    with pytest.raises(InputError, match="patience needs evaluation data"):
        run(tmp_path, {"eval_input_fn": None}, patience=1)
    first = run(tmp_path, {"eval_input_fn": None})
    assert (first["metrics"], Checkpoints(str(tmp_path / "checkpoints")).steps()) == ({}, [6])
    silent = {"outputs": lambda outcome: {}, "files": {}}
    second = run(tmp_path, silent)
    assert (second["eval_examples"], second["train_seconds"]) == (50, first["train_seconds"])
    assert (tmp_path / "out.txt").exists()  # the weights are still those that wrote it
    run(tmp_path, silent, train_steps=7)
    assert not (tmp_path / "out.txt").exists() and (tmp_path / "assets/words.txt").exists()
    run(tmp_path, silent, train_steps=1, clean=True)
    assert not (tmp_path / "assets/words.txt").exists()


def test_the_driver_names_an_undecorated_model_fn(tmp_path):
    with pytest.raises(InputError, match="decorate the model_fn"):
        run(tmp_path, {"model_fn": lambda features, labels, mode, params: None})


def test_a_users_file_is_never_replaced_by_an_output(tmp_path):
    (tmp_path / "out.txt").write_text("mine")
    with pytest.raises(InputError, match="out.txt belongs to no run"):
        run(tmp_path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


def test_after_patience_the_outputs_stay_those_of_the_best_weights(tmp_path):
    rising = {"metric": "loss"}  # taken for a score, so the first is best
    result = run(tmp_path, rising, patience=1)
    written = (tmp_path / "out.txt").read_text()
    assert (result["stop_reason"], result["export"]["global_step"]) == ("patience", 2)
    again = run(tmp_path, rising | {"eval_input_fn": None}, eval_only=True)
    assert (again["export"]["global_step"], (tmp_path / "out.txt").read_text()) == (2, written)


@pytest.mark.slow
def test_resuming_keeps_the_record_of_the_first_weights(tmp_path):
    toy.run(tmp_path / "first", train_steps=1)
    run(tmp_path / "run", pmcp=tmp_path / "first", max_train_steps=1)
    run(tmp_path / "run", pmcp=tmp_path / "run", max_train_steps=2)
    record = json.loads((tmp_path / "run/settings.json").read_text())
    assert record["settings"]["pretrained_model_checkpoint_path"] == str(tmp_path / "first")


def test_pictures_replace_no_file_of_the_users_and_are_cleaned(tmp_path):
    drawing = {"pictures": {"art/p": lambda outcome: np.zeros((2, 2, 1), np.uint8)}, "metric": None}
    (tmp_path / "art").mkdir()
    (tmp_path / "art/p_00002.png").write_text("mine")
    with pytest.raises(InputError, match="p_00002.png belongs to no run"):
        run(tmp_path, drawing)
    (tmp_path / "art/p_00002.png").rename(tmp_path / "art/mine.png")
    with pytest.raises(InputError, match="stop_threshold needs a score"):
        run(tmp_path, drawing, stop_threshold=1)
    assert run(tmp_path, drawing)["best"] is None
    assert len(list(tmp_path.glob("art/p_*"))) == 3
    run(tmp_path, drawing, train_steps=1, clean=True)
    assert sorted(each.name for each in tmp_path.glob("art/*")) == ["mine.png", "p_00001.png"]
    assert len(list(tmp_path.glob("eval/pictures/*"))) == 1
