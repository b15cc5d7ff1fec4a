import dataclasses
import json
import math
import time
from unittest import mock

import pytest
import tensorflow as tf

from official.resnet import imagenet_main
from official.resnet.classifier import mlperf_rules
from official.utils import Diverged, InputError, Recipe
from official.utils.errors import ZooError
from official.utils.mlperf import score
from tests import toy
from tests.images import write_folders
from tests.mlperf import complaints, events, status, values

pytestmark = pytest.mark.usefixtures("no_export")


@pytest.fixture(scope="module")
def resnet_log(tmp_path_factory):
    data_dir = write_folders(tmp_path_factory.mktemp("images"), val=3)
    for path in data_dir.glob("val/green/*"):  # no network can now be right about everything
        (data_dir / "val/red" / f"green-{path.name}").write_bytes(path.read_bytes())

    def run(**options):
        folder = tmp_path_factory.mktemp("run")
        settings = {"recipe": "mlperf", "resnet_size": 18, "image_size": 32, "batch_size": 16}
        settings |= {"data_dir": data_dir, "model_dir": folder, "mlperf_log": folder / "log.txt"}
        imagenet_main.recipe.run(settings | options)
        return folder / "log.txt"

    return run


@pytest.mark.slow
def test_an_open_division_log_passes_the_checker(resnet_log, one_block, log):
    path = resnet_log(mlperf_division="open", train_epochs=7)
    code, _, output = complaints(path)
    assert code == 0, output
    assert (values(path, "train_samples"), values(path, "eval_samples")) == ([18], [9])
    assert [each["metadata"]["epoch_num"] for each in events(path, "eval_accuracy")] == [2, 6, 7]
    blocks = [each["metadata"] for each in events(path, "block_start")]
    assert [(b["first_epoch_num"], b["epoch_count"]) for b in blocks] == [(1, 2), (3, 4), (7, 1)]
    assert status(path) == "aborted"
    assert "compiled later" not in log.text


def test_the_steps_are_compiled_before_the_clock_starts_and_change_no_weight(tmp_path):
    traced, opened = [], []

    @toy.model_fn.wrap
    def model_fn(features, labels, mode, params, networks):
        traced.append((mode, time.time() * 1000))
        return toy.model_fn(features, labels, mode, params, networks)

    def noted(input_fn):
        def note(*batch):
            stamp = tf.numpy_function(lambda: opened.append(time.time() * 1000) or 0, [], tf.int64)
            with tf.control_dependencies([stamp]):
                return tf.nest.map_structure(tf.identity, batch)

        return lambda context: input_fn(context=context).map(note)

    def plan(settings):
        time.sleep(0.3)
        plain = toy.plan(settings)
        inputs = {name: noted(getattr(plain, name)) for name in ("train_input_fn", "eval_input_fn")}
        return dataclasses.replace(plain, model_fn=model_fn, **inputs)

    path, options = tmp_path / "log.txt", {"batch_norm": True, "dropout": 0.2, "adam": True}
    result = Recipe(toy.ToySettings, plan).run(
        {"model_dir": tmp_path, "mlperf_log": path, **options}
    )
    assert result["weights_sha256"] == toy.run(tmp_path / "untimed", **options)["weights_sha256"]
    (start,) = events(path, "run_start")
    data_ms = start["metadata"]["opening_data_ms"]
    assert data_ms >= 300 and [mode for mode, _ in traced if mode != "infer"] == ["train", "eval"]
    assert traced[1][1] < start["time_ms"] + data_ms < min(opened)


@pytest.mark.slow
def test_success_needs_the_target_and_the_rules(tmp_path):
    def run(name, **options):
        path = tmp_path / "logs" / name
        toy.run(tmp_path / name, mlperf_log=path, train_epochs=3, **options)
        return path

    reached = run("reached", stop_threshold=0.1, max_eval_steps=2)
    assert (status(reached), values(reached, "eval_samples")) == ("success", [32])
    assert 0 < score.minutes_to_train(str(reached)) < 5
    assert status(run("missed", stop_threshold=1.1)) == "aborted"
    with pytest.raises(InputError, match="this recipe is not an MLPerf benchmark"):
        run("closed", stop_threshold=0.1, mlperf_division="closed")
    with pytest.raises(Diverged):
        run("diverged", poison_step=1)
    assert score.minutes_to_train(str(tmp_path / "logs/diverged")) == math.inf


def test_hyperparameters_that_the_checker_refuses_are_deviations():
    def deviations(**options):
        settings = imagenet_main.recipe.resolve({"recipe": "mlperf", **options})
        return mlperf_rules.benchmark(settings).deviations

    assert deviations() == deviations(enable_lars=True, weight_decay=2e-4) == []
    assert len(deviations(weight_decay=5e-4, learn_rate=0.1234, mix_up=True)) == 3


def test_the_submissions_keys_follow_their_flags(tmp_path):
    path = tmp_path / "log.txt"
    flags = {"mlperf_org": "us", "mlperf_platform": "desk", "mlperf_status": "onprem"}
    toy.run(tmp_path, mlperf_log=path, mlperf_cache_cleared=True, **flags)
    keys = ("submission_org", "submission_platform", "submission_status", "cache_clear")
    assert [values(path, key) for key in keys] == [["us"], ["desk"], ["onprem"], [True]]


def test_a_resumed_run_leaves_the_log_alone(tmp_path, log):
    path = tmp_path / "log.txt"
    toy.run(tmp_path, mlperf_log=path)
    before = path.read_text()
    toy.run(tmp_path, mlperf_log=path, train_epochs=2, stop_threshold=0)
    assert path.read_text() == before and "no valid MLPerf time" in log.text


def test_the_score_drops_both_ends_and_forgives_one_miss():
    assert score.score([5, 1, 3, 100, 4]) == 4
    assert score.score([5, 1, 3, math.inf, 4]) == 4
    assert score.score([5, 1, math.inf, math.inf, 4]) is None


@pytest.mark.slow
def test_the_command_runs_each_seed_once(tmp_path, capsys):
    def in_this_process(command):
        toy.recipe.main(command[3:])
        return mock.Mock(status=0)

    def run(folder, threshold):
        score.main(["--runs=3", f"--output_dir={folder}", "tests.toy", f"--st={threshold}"])

    with mock.patch.object(score.child_process, "run", side_effect=in_this_process) as started:
        run(tmp_path, 0.01)
        run(tmp_path, 0.01)
        assert started.call_count == 3
        with pytest.raises(InputError, match="another command"):
            run(tmp_path, 0.02)
        with pytest.raises(ZooError, match="no score"):
            run(tmp_path / "missed", 2)
    assert [values(tmp_path / f"result_{seed}.txt", "seed") for seed in (1, 2, 3)] == [
        [1],
        [2],
        [3],
    ]
    summary = json.loads((tmp_path / "score.json").read_text())
    assert summary["score"] == sorted(summary["minutes"])[1]
    out = capsys.readouterr().out
    assert f"Score: {summary['score']:.3f} minutes" in out
    assert "No submission folder: toy is not an MLPerf benchmark" in out
