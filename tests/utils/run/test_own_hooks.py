"""A user's hooks, further evaluation sets and samples, through `recipe.run` and the Estimator."""

import dataclasses
import json
import logging
import re
import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from official.utils import Hook, InputError, Recipe, files
from official.utils.logs import console
from official.utils.report import page, runs
from official.utils.training.hooks import Hooks
from tests import toy

HOOK_FILE = """
import pathlib
pathlib.Path(__file__).with_name("imported").touch()

class StopAtOnce:
    def after_step(self, report):
        return True

class NeedsArgument(StopAtOnce):
    def __init__(self, step): ...

an_object, a_number = NeedsArgument(1), 3
"""


class Stopper(Hook):
    def __init__(self, step=None, evaluation=None):
        self.step, self.evaluation, self.events = step, evaluation, []

    def begin(self, run):
        self.events.append(("begin", run.settings["learning_rate"]))

    def after_step(self, report):
        return report.step == self.step or report.step  # a number does not stop the run

    def after_evaluation(self, results):
        self.events.append(("evaluation", results["global_step"]))
        return np.int64(results["global_step"]) == self.evaluation

    def after_run(self, result):
        self.events.append(("result", result.get("stop_reason")))

    def after_error(self, error):
        self.events.append(("error", type(error).__name__))


def run(folder, *hooks, recipe=toy.recipe, **settings):
    usual = {"model_dir": folder, "train_steps": 12, "dropout": 0.5, "export": False}
    return recipe.run(usual | settings, hooks=hooks)


def changed(**fields):
    return Recipe(toy.ToySettings, lambda given: dataclasses.replace(toy.plan(given), **fields))


@pytest.fixture
def hook_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (path := tmp_path / "my_hooks.py").write_text(HOOK_FILE)
    yield path
    sys.modules.pop("my_hooks", None)


def test_a_hooks_stop_holds_until_the_hook_is_left_out_and_then_the_run_is_exact(tmp_path):
    result = run(tmp_path / "a", hook := Stopper(step=6))
    assert (result["stop_reason"], result["global_step"]) == ("hook", 6)
    assert hook.events == [("begin", 0.1), ("evaluation", 4), ("evaluation", 6), ("result", "hook")]
    assert (tmp_path / "a/checkpoints/ckpt-6.index").exists()
    assert "export" not in result and not (tmp_path / "a/export").exists()

    assert run(tmp_path / "a", Stopper(step=6)) == result
    for name in ("result.json", "evaluations.json"):  # as after a kill that followed the save
        (tmp_path / "a" / name).unlink()
    assert run(tmp_path / "a", Stopper(step=6))["metrics"] == result["metrics"]

    longer = run(tmp_path / "a", Stopper(evaluation=8), train_steps=16)
    assert (longer["stop_reason"], longer["global_step"]) == ("hook", 8)
    resumed = run(tmp_path / "a")
    assert (resumed["stop_reason"], resumed["global_step"]) == ("completed", 12)
    assert resumed["weights_sha256"] == run(tmp_path / "b")["weights_sha256"]

    run(tmp_path / "a", hook := Stopper(), eval_only=True)
    assert hook.events == [("begin", 0.1), ("evaluation", 12), ("result", "completed")]


def test_a_hook_is_told_how_a_run_failed(tmp_path):
    with pytest.raises(Exception, match="diverged"):
        run(tmp_path, hook := Stopper(), poison_step=2)
    assert hook.events[1:] == [("result", "diverged"), ("error", "Diverged")]


def test_a_hook_stops_an_estimator(tmp_path):
    estimator = toy.estimator(tmp_path).train(toy.train_input, [hook := Stopper(step=3)], steps=9)
    assert estimator.latest_checkpoint().endswith("ckpt-3")
    assert hook.events == [("begin", 0.1), ("result", "hook")]


@pytest.mark.parametrize(("answer", "stops"), [(True, True), (False, False), (1, False)])
def test_a_boolean_tensor_stops_a_run_and_a_hook_cannot_edit_the_results(answer, stops):
    class Editor(Hook):
        def after_evaluation(self, results):
            results["recalls"].clear()
            return tf.constant(answer)

    (hooks := Hooks([Editor()])).notify("after_evaluation", results := {"recalls": [0.5]})
    assert bool(hooks.stopped_by) == stops and results == {"recalls": [0.5]}


def test_a_subclass_whose_only_method_is_misspelt_is_refused():
    class Misspelt(Hook):
        def after_eval(self, results): ...

    with pytest.raises(InputError, match="Misspelt.* defines none of .*after_evaluation"):
        Hooks([Misspelt()])


def test_a_text_may_be_a_list_or_a_tensor_of_strings(tmp_path):
    forms = {
        "list": ["é", "b"],
        "tensor": tf.constant([["é"], ["b"]]),
        "scalar": tf.constant("é\nb"),
        "tensors": [tf.constant("é"), np.array(["b"])],
    }
    texts = {name: lambda outcome, each=each: each for name, each in forms.items()}
    with pytest.raises(InputError, match=r"texts\['ids'\] must return strings; got \[1, 2\]"):
        run(tmp_path, recipe=changed(texts=texts | {"ids": lambda outcome: [1, 2]}), train_steps=1)
    assert [each.read_text() for each in tmp_path.glob("*_00001.txt")] == ["é\nb"] * len(forms)


def test_a_run_folder_alone_never_imports_a_hook(tmp_path, hook_file, log):
    folder, name = tmp_path / "run", f"{hook_file}:StopAtOnce"
    assert run(folder, hooks=f"LoggingTensorHook,{name}")["global_step"] == 1
    (tmp_path / "imported").unlink()
    del sys.modules["my_hooks"]

    stored = toy.ToySettings.from_run(folder, max_train_steps=2)
    assert name in stored.hooks and toy.recipe.run(stored)["stop_reason"] == "completed"
    assert f"{name} is left out" in log.text
    record = json.loads((folder / "settings.json").read_text())
    record["defaults"]["hooks"], record["given"] = [name], ["hooks"]
    (folder / "settings.json").write_text(json.dumps(record))
    assert run(folder, max_train_steps=3)["stop_reason"] == "completed"
    runs.read_run(str(folder))
    assert not (tmp_path / "imported").exists()

    again = toy.ToySettings.from_run(folder, max_train_steps=9, hooks=f"{hook_file}:an_object")
    assert toy.recipe.run(again)["global_step"] == 4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{}:Missing", "defines no 'Missing'"),
        ("{}:NeedsArgument", "called with no arguments: missing a required argument: 'step'"),
        ("{}:a_number", "3 is not a hook"),
        ("{}", "unknown name.*FILE.py:NAME"),
        ("absent.py:Hook", "absent.py cannot be imported"),
    ],
)
def test_a_bad_hook_is_refused_before_the_folder_is_made(tmp_path, hook_file, name, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path / "run", hooks=name.format(hook_file))
    assert not (tmp_path / "run").exists()


def test_noexport_contradicts_export_dir(tmp_path):
    with pytest.raises(InputError, match="export_dir would have no effect"):
        run(tmp_path, export_dir=tmp_path / "copy")


def test_further_sets_and_texts_reach_the_log_the_files_and_tensorboard(tmp_path, log):
    features, labels = toy.examples(7)

    def guesses(outcome):
        return str(np.argmax(outcome.networks["net"](features), 1).tolist())

    def few():
        return tf.data.Dataset.from_tensors((features, labels))

    recipe = changed(eval_sets={"few": few}, texts={"samples/guesses": guesses})
    result = run(tmp_path, recipe=recipe, train_steps=8, ema_decay=0.9)

    for evaluation in json.loads((tmp_path / "evaluations.json").read_text()):
        text = (tmp_path / f"samples/guesses_{evaluation['global_step']:05d}.txt").read_text()
        assert evaluation["few/accuracy"] == pytest.approx(np.mean(json.loads(text) == labels))
        assert (evaluation["eval_examples"], evaluation["few/eval_examples"]) == (toy.EVAL_SIZE, 7)
    assert "few/loss" in result["metrics"] and "few/eval_examples" not in result["metrics"]
    assert f"few/accuracy {result['metrics']['few/accuracy']:.4f}" in log.text
    assert f"samples/guesses at step 8:\n{text}" in log.text
    assert list(runs.read_run(str(tmp_path)).evaluation["few/loss"]) == [4, 8]
    events = b"".join(path.read_bytes() for path in tmp_path.glob("eval/**/events.*"))
    assert b"few/accuracy" in events and text.encode() in events

    for name in ("events.out.tfevents.1", "notes.txt"):  # a model_fn's summaries, and a user's file
        files.write_with_folders(str(tmp_path / "eval/sets/few" / name), "")
    run(tmp_path, clean=True, train_steps=1)
    assert [each.name for each in tmp_path.glob("eval/sets/few/*")] == ["notes.txt"]

    with pytest.raises(InputError, match="take part in no choice"):
        run(tmp_path / "other", recipe=changed(eval_sets={"few": few}, metric="few/loss"))


@pytest.fixture
def mlflow(monkeypatch):
    """Stands for the library, which tests/extras/test_trackers.py uses itself."""
    library = mock.Mock()
    library.start_run.return_value.configure_mock(**{"data.params": {}, "info.run_id": "abc"})
    monkeypatch.setitem(sys.modules, "mlflow", library)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    return library


def test_a_tracker_that_fails_later_warns_once_and_clean_starts_a_new_run(tmp_path, mlflow, log):
    mlflow.log_metrics.side_effect = ConnectionError("it is down")
    for clean in (False, True):
        assert run(tmp_path, hooks="mlflow", clean=clean, train_steps=1)["global_step"] == 1
    assert log.text.count("mlflow failed: it is down") == 2
    assert [call.args for call in mlflow.start_run.call_args_list] == [(None,), (None,)]

    mlflow.start_run.side_effect = KeyError("abc")
    with pytest.raises(InputError, match="trackers.json names; delete that file"):
        run(tmp_path, hooks="mlflow")


def test_a_tracker_that_is_not_installed_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with pytest.raises(InputError, match=r"pip install '\.\[wandb\]'"):
        run(tmp_path, hooks="wandb")


def test_an_estimator_has_a_tracker_a_report_and_progress(tmp_path, mlflow, log, capsys):
    estimator = toy.estimator(tmp_path, hooks="mlflow", learning_rate=0.25)
    log.set_level(logging.NOTSET, logger="official")  # as if the user had set nothing up
    log.handler.setLevel(logging.NOTSET)
    scores = estimator.train(toy.train_input, steps=3).evaluate(toy.eval_input)
    assert re.search(r"step 3: loss [\d.]+, learning rate 0.25, ", capsys.readouterr().err)
    assert not log.records

    assert [call.args for call in mlflow.start_run.call_args_list] == [(None,), ("abc",)]
    sent = {k: v for call in mlflow.log_metrics.call_args_list for k, v in call.args[0].items()}
    assert sent["eval/loss"] == scores["loss"] and sent["train/learning_rate"] == 0.25

    read = runs.read_run(str(tmp_path))
    assert read.settings == json.loads(files.to_json(estimator.params.as_dict()))
    assert read.result["metrics"]["accuracy"] == pytest.approx(scores["accuracy"])
    assert list(read.training["loss"]) == list(read.evaluation["loss"]) == [3]
    assert f"{scores['accuracy']:.4f}" in page.render([read])


@pytest.mark.parametrize(
    ("logger", "level", "printed", "logged"),
    [
        ("root", logging.WARNING, "news\n", ["trouble"]),
        ("root", logging.INFO, "", ["news", "trouble"]),
        ("root", logging.ERROR, "", []),
        ("official", logging.WARNING, "", ["trouble"]),
    ],
)
def test_a_callers_logging_gets_what_it_asked_for(log, capsys, logger, level, printed, logged):
    log.set_level(logging.NOTSET, logger="official")
    log.set_level(level, logger=logger)
    log.handler.setLevel(logging.NOTSET)
    before = dict(vars(ours := logging.getLogger("official")), handlers=[], _cache=mock.ANY)
    with console.for_python_caller():
        ours.getChild("utils").info("news")
        ours.getChild("utils").warning("trouble")
    assert (capsys.readouterr(), log.messages) == (("", printed), logged)
    assert vars(ours) == before
