"""The manual's examples run as they are printed."""

import json

import pytest

from official.utils.check import command as check
from official.utils.run.recipe import load_recipe
from tests import toy
from tests.helpers import examples_in


def test_porting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*examples_in("porting.md"), names := {})
    assert names["scores"]["accuracy"] > 0.9 and names["first"] == {"classes": 0}
    assert list(tmp_path.glob("runs/iris/export/*/saved_model.pb"))


@pytest.mark.slow
def test_adding_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "wine.py").write_text(*examples_in("adding-a-model.md"))
    load_recipe("wine.py").main(["--units", "32", "--stop_threshold", "0.9"])
    assert (
        json.loads((tmp_path / "runs/wine/result.json").read_text())["stop_reason"] == "threshold"
    )
    capsys.readouterr()
    check.main(["wine.py"])
    assert capsys.readouterr().out.count("pass") == 8


def test_capture(tmp_path, capsys):
    names = {"estimator": toy.estimator(tmp_path / "run"), "input_fn": toy.train_input}
    exec(*examples_in("debugging.md"), names | {"trace_dir": tmp_path / "trace"})
    assert capsys.readouterr().out.count("gradients/net/") == 3


def test_tuning(tmp_path):
    estimator = toy.estimator(tmp_path)
    names = {"estimator": estimator, "input_fn": toy.train_input, "budget": 0.1}
    exec(*examples_in("tuning.md"), names)
    assert estimator.state.step == 2
