"""The manual's examples run as they are printed."""

import csv
import json

import numpy as np
import pytest

from official.utils.check import command as check
from official.utils.run.recipe import load_recipe
from tests import toy
from tests.helpers import examples_in, finish, python
from tests.utils.training.test_workers import start as start_workers


def test_porting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples_in("porting.md")[-1], names := {})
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


def test_a_keras_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples_in("keras.md")[0], names := {})
    assert names["scores"]["auc"] > 0.98 and names["scores"]["eval_examples"] == 569


def write_table(path, count):
    """The label depends on a cross of the texts, and on a number."""
    random = np.random.default_rng(count)
    jobs, cities = (
        random.choice(["chef", "nurse, senior"], count),
        random.choice(["Köln", "Oslo"], count),
    )
    ages, hours = random.integers(18, 70, count), random.normal(40, 8, count).round(1)
    labels = ((jobs == "chef") == (cities == "Oslo")) & (ages > 25)
    with open(path, "w", newline="", encoding="utf-8") as file:
        rows = zip(jobs, cities, ages, hours, labels.astype(int), strict=True)
        csv.writer(file).writerows([("job", "city", "age", "hours", "label"), *rows])


SERVE = """
import sys, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
raw = {"job": ["chef", "chef"], "city": ["Oslo", "Köln"], "age": [50.0] * 2, "hours": [40.0] * 2}
served = model.signatures["serving_default"](**{k: tf.constant(v)[:, None] for k, v in raw.items()})
print(*served["output"].numpy().round().ravel(), "official" in sys.modules)
"""


@pytest.mark.slow
def test_wide_and_deep_passes_check_trains_on_two_workers_and_serves(tmp_path, capsys):
    (main := tmp_path / "wide_deep.py").write_text(examples_in("keras.md")[1])
    write_table(tmp_path / "train.csv", 320)
    write_table(tmp_path / "test.csv", 101)
    settings = {"data_dir": tmp_path, "train_steps": 60, "steps_per_eval": 60, "batch_size": 32}
    workers = start_workers(tmp_path / "two", settings, main=[main])
    check.main([str(main), "--data_dir", str(tmp_path)])
    statuses = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert statuses == ["pass"] * 6 + ["skip"] * 2
    alone = load_recipe(str(main)).run(settings | {"model_dir": tmp_path / "one"})
    for process in workers:
        finish(process)
    together = json.loads((tmp_path / "two/result.json").read_text())
    assert together["metrics"] == pytest.approx(alone["metrics"], abs=1e-4)
    assert (together["eval_examples"], alone["metrics"]["accuracy"] > 0.9) == (101, True)
    assert finish(python("-c", SERVE, together["export"]["path"]))[0] == "1.0 0.0 False\n"


def test_capture(tmp_path, capsys):
    names = {"estimator": toy.estimator(tmp_path / "run"), "input_fn": toy.train_input}
    exec(*examples_in("debugging.md"), names | {"trace_dir": tmp_path / "trace"})
    assert capsys.readouterr().out.count("gradients/net/") == 3


def test_tuning(tmp_path):
    estimator = toy.estimator(tmp_path)
    names = {"estimator": estimator, "input_fn": toy.train_input, "budget": 0.1}
    exec(*examples_in("tuning.md"), names)
    assert estimator.state.step == 2
