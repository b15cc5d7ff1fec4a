"""A run folder as this format wrote it: two steps of four, on synthetic text."""

import json
import shutil

import pytest

from official.bert import run_classifier
from tests.helpers import ROOT


def test_a_stored_run_evaluates_and_resumes(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format_1_bert", tmp_path / "run")
    stored = json.loads((folder / "result.json").read_text())
    settings = json.loads((folder / "settings.json").read_text())["settings"]
    evaluated = run_classifier.recipe.run({"output_dir": folder, "do_eval": True})
    assert evaluated["weights_sha256"] == stored["weights_sha256"]
    assert evaluated["metrics"]["loss"] == pytest.approx(stored["metrics"]["loss"], abs=1e-6)
    resumed = run_classifier.recipe.run(settings | {"model_dir": folder, "max_train_steps": None})
    assert [each["global_step"] for each in resumed["evaluations"]] == [2, 4]
