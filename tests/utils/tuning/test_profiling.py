import json
import time
from dataclasses import replace

import pytest
import tensorflow as tf

from official.utils import InputError, Recipe
from official.utils.training.state.clock import PHASES
from tests import toy


def slow_plan(settings):
    def late(features, labels):
        tf.numpy_function(lambda: time.sleep(0.04), [], [], stateful=True)
        return features, labels

    return replace(toy.plan(settings), train_input_fn=lambda: toy.train_input().map(late))


@pytest.mark.parametrize("iterations_per_loop", [1, 10])
@pytest.mark.slow
def test_an_input_bound_run_says_so(tmp_path, log, iterations_per_loop):
    settings = {"train_steps": 40, "steps_per_eval": 40, "iterations_per_loop": iterations_per_loop}
    Recipe(toy.ToySettings, slow_plan).run({"model_dir": tmp_path, **settings})
    spent = json.loads((tmp_path / "result.json").read_text())["time"]
    assert spent["input_bound"] and "This run is input-bound" in log.text
    assert sum(spent[phase] for phase in PHASES) == pytest.approx(spent["total_end_to_end"])
    assert min(spent[phase] for phase in PHASES if phase != "watching") > 0
    assert spent["input"] < spent["train_end_to_end"] < spent["total_end_to_end"]
    assert f"Train End-to-End: {spent['train_end_to_end']:.2f} seconds" in log.text
    assert f"Total End-to-End: {spent['total_end_to_end']:.2f} seconds" in log.text


def test_the_estimator_reports_too(tmp_path, log):
    toy.estimator(tmp_path).train(toy.train_input, steps=3)
    assert "Total End-to-End" in log.text and "input-bound" not in log.text


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.slow
def test_each_trace_has_a_folder_and_its_ops_are_printed(tmp_path, log, xla):
    profile = {"profile_steps": "3,5", "profile_every_n_steps": 4, "iterations_per_loop": 7}
    toy.run(tmp_path, train_steps=13, steps_per_eval=13, xla=xla, **profile)
    traces = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    assert sorted(int(each.parent.name.rpartition("_")[2]) for each in traces) == [5, 8, 12]
    (table,) = (each for each in log.messages if "ops of steps 3 to 5" in each)
    assert table.count(" ms ") == 10 and "XlaRun" not in table
    toy.run(tmp_path, clean=True, profile_steps="50,60")
    assert not (tmp_path / "plugins").exists() and "nothing was profiled" in log.text


@pytest.mark.parametrize(
    "settings",
    [
        {"profile_steps": "5"},
        {"profile_steps": "5,3"},
        {"profile_every_n_steps": 2, "eval_only": True},
        {"profile_every_n_steps": 2, "hooks": "ProfilerHook"},
    ],
)
def test_profiling_that_cannot_happen_is_refused(settings):
    with pytest.raises(InputError, match="profile"):
        toy.ToySettings(**settings)
