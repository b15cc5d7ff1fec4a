"""No accident outside the step loses a finished step."""

import os
import signal
import sys
from unittest import mock

import pytest
import tensorflow as tf

from official.utils import Hook, Preempted
from official.utils.logs import console
from official.utils.training.weights.checkpoints import Checkpoints
from tests import toy


class AtStepThree(Hook):
    every_n_steps = 3

    def __init__(self, action):
        self.action = action

    def after_step(self, report):
        self.action()


def saved(folder):
    return Checkpoints(f"{folder}/checkpoints").steps()


def test_a_hang_up_saves_and_stops_unless_nohup_ignores_it(tmp_path):
    hang_up = [AtStepThree(lambda: os.kill(os.getpid(), signal.SIGHUP))]
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        with pytest.raises(Preempted):
            toy.estimator(tmp_path).train(toy.train_input, hang_up, steps=9)
        assert saved(tmp_path) == [3]
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert toy.estimator(tmp_path).train(toy.train_input, hang_up, steps=4).state.step == 7
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_hook_that_fails_loses_no_step(tmp_path):
    with pytest.raises(ZeroDivisionError):
        toy.estimator(tmp_path).train(toy.train_input, [AtStepThree(lambda: 1 / 0)], steps=9)
    assert saved(tmp_path) == [3]


@pytest.mark.parametrize("sink", ["closed pipe", "full disk"])
def test_a_run_outlives_its_standard_output(tmp_path, sink, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with (
        open(writer, "w") as pipe,
        open("/dev/full", "w") as full,
        mock.patch.object(sys, "stdout", pipe if sink == "closed pipe" else full),
    ):
        toy.recipe.main([f"--model_dir={tmp_path}", "--log_step_count_steps=1"])
    assert saved(tmp_path) == [4]
    assert capsys.readouterr().err.count("standard output failed") == 1


def test_a_run_outlives_a_full_disk_under_its_logs(tmp_path, log):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/metric.log").symlink_to("/dev/full")
    full = tf.errors.ResourceExhaustedError(None, None, "No space left on device")
    with mock.patch.object(tf.summary, "scalar", side_effect=full):
        result = toy.run(tmp_path / "run", benchmark_log_dir=tmp_path / "logs", train_epochs=2)
    assert (result["stop_reason"], result["global_step"]) == ("completed", 8)
    assert "logs/metric.log" in log.text and log.text.count("will have gaps") == 3
    assert "accuracy" in (tmp_path / "run/metric.log").read_text()


@pytest.mark.parametrize(("replicas", "iterations"), [(1, 1), (2, 10)])
def test_a_vanished_file_is_named_after_a_save(tmp_path, capsys, replicas, iterations):
    path = tmp_path / "my photo.jpg"

    def input_fn(context):
        def load(step, batch):
            size = tf.cond(
                step == 5, lambda: tf.strings.length(tf.io.read_file(str(path))), lambda: 0
            )
            return batch[0] + tf.cast(size, tf.float32), batch[1]

        return toy.train_input(context=context).enumerate().map(load)

    options = {"batch_norm": True, "iterations_per_loop": iterations}
    broken = toy.estimator(tmp_path / "run", replicas, **options)
    with pytest.raises(SystemExit) as stop, console.program():
        broken.train(input_fn, steps=20)
    assert (stop.value.code, saved(tmp_path / "run")) == (2, [5])
    assert capsys.readouterr().err.startswith(f"error: {path}: no such file or directory. Put")
    broken.restore()
    whole = toy.estimator(tmp_path / "whole", replicas, **options).train(toy.train_input, steps=5)
    assert broken.state.weights_sha256() == whole.state.weights_sha256()
