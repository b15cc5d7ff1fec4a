"""What a run on a GPU does with no flags. The GPU is a CPU under another name."""

import os
import runpy
import signal
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import setuptools
import tensorflow as tf
from packaging.requirements import Requirement

from official.utils import Recipe
from official.utils.commands import export, predict
from official.utils.errors import Preempted
from official.utils.logs import console
from official.utils.training.devices import runtime, strategy
from official.utils.training.devices.cluster import Cluster
from official.utils.training.hooks import Hook
from official.utils.training.step import step_runner
from tests import toy
from tests.helpers import ROOT


class Steps(Hook):
    def __init__(self, every_n_steps):
        self.every_n_steps, self.losses = every_n_steps, {}

    def after_step(self, report):
        self.losses[report.step] = report.values["loss"]


@pytest.fixture
def use_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(Cluster, "devices", ["GPU:0"])


def test_a_gpu_loops_with_the_results_and_hooks_of_single_steps(tmp_path, monkeypatch, use_gpu):
    def train(name):
        ends, due = Steps(None), Steps(150)
        options = {"dropout": 0.5, "log_step_count_steps": 0, "save_summary_steps": 0}
        estimator = toy.estimator(tmp_path / name, **options)
        estimator.train(toy.train_input, [ends, due], steps=300)
        return toy.weights(estimator), due.losses, np.diff([0, *ends.losses])

    monkeypatch.setattr(step_runner, "_SECONDS_A_LOOP", 1e3)  # however busy this machine is
    *of_cpu, lengths = train("cpu")
    assert set(lengths) == {1}
    use_gpu()
    weights, losses, lengths = train("gpu")
    assert list(lengths) == [1, 2, 4, 8, 16, 32, 64, 23, 100, 50]
    np.testing.assert_allclose(weights, of_cpu[0], atol=1e-5)
    assert losses == pytest.approx(of_cpu[1], abs=1e-5) and list(losses) == [150, 300]


def test_slow_steps_shorten_the_loop_so_that_sigterm_is_answered(tmp_path, monkeypatch, use_gpu):
    calls = []

    def work():
        calls.append(time.sleep(0.02))
        if len(calls) == 20:
            os.kill(os.getpid(), signal.SIGTERM)
        return np.float32(0)

    @toy.model_fn.wrap
    def slow(features, labels, mode, params, networks):
        features += tf.reshape(tf.numpy_function(work, [], tf.float32), [])
        return toy.model_fn(features, labels, mode, params, networks)

    use_gpu()
    monkeypatch.setattr(step_runner, "_SECONDS_A_LOOP", 0.06)
    with pytest.raises(Preempted) as stop:
        toy.estimator(tmp_path, fn=slow).train(toy.train_input, steps=500)
    assert 20 <= stop.value.step <= 23


def test_a_workers_loops_do_not_depend_on_its_clock(tmp_path, monkeypatch, use_gpu):
    use_gpu()
    monkeypatch.setattr(step_runner, "_SECONDS_A_LOOP", 0)
    estimator = toy.estimator(tmp_path)
    batches, step = estimator.feed.training(toy.train_input, 0), estimator.train_step
    for workers, length in ((1, 1), (2, 2), (2, 4)):
        monkeypatch.setattr(estimator.cluster, "size", workers)
        step.run(batches, 1)
        assert step.loop_length == length


@pytest.mark.usefixtures("no_export")
def test_a_main_loops_when_it_resumes_a_run_of_single_steps(tmp_path, use_gpu):
    toy.run(tmp_path, iterations_per_loop=1, train_steps=40, max_train_steps=2)
    use_gpu()
    run = step_runner.StepRunner.run
    with mock.patch.object(step_runner.StepRunner, "run", autospec=True, side_effect=run) as spy:
        assert toy.run(tmp_path, train_steps=40, steps_per_eval=40)["global_step"] == 40
    assert max(call.args[2] for call in spy.call_args_list) > 1


@pytest.mark.exhaustive  # The allocator waits ten seconds before it gives up.
def test_running_out_of_memory_is_one_line_that_names_the_remedies(tmp_path, capsys):
    @toy.model_fn.wrap
    def greedy(features, labels, mode, params, networks):
        features += tf.reduce_mean(tf.random.stateless_uniform([2**28, 2**28], [0, 0]))
        return toy.model_fn(features, labels, mode, params, networks)

    recipe = Recipe(toy.ToySettings, lambda each: replace(toy.plan(each), model_fn=greedy))
    with pytest.raises(SystemExit, match="1"), console.program():
        recipe.run({"model_dir": tmp_path})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: out of memory") and "shape[268435456,268435456]" in line
    assert "--gradient_accumulation_steps" in line and "--dtype" in line


def test_a_failed_allocation_or_copy_is_out_of_memory_and_a_full_disk_is_not(capsys):
    for kind, text in (
        (tf.errors.ResourceExhaustedError, "OOM when allocating tensor with shape[9] on GPU:0"),
        (tf.errors.InternalError, "Dst tensor is not initialized."),
    ):
        with pytest.raises(SystemExit), console.program():
            raise kind(None, None, f"Graph execution error:\n\n{text}\n\t [[node]]")
        (line,) = capsys.readouterr().err.splitlines()
        assert "--gradient_accumulation_steps" in line and "--dtype" in line and line.endswith(text)
    with pytest.raises(tf.errors.ResourceExhaustedError), console.program():
        raise tf.errors.ResourceExhaustedError(None, None, "a; No space left on device")


@pytest.mark.parametrize(
    ("capability", "built", "warnings"),
    [((12, 0), None, 1), ((9, 0), None, 0), ((12, 0), ["sm_90", "compute_120"], 0)],
)
def test_a_gpu_newer_than_the_kernels_is_warned_of_once(log, use_gpu, capability, built, warnings):
    details = {"compute_capability": capability, "device_name": "The card"}
    build_info = {"cuda_compute_capabilities": built} if built else {}
    use_gpu()
    runtime.warn_of_newer_gpus.cache_clear()
    with (
        mock.patch.object(tf.config, "get_visible_devices", return_value=[mock.Mock()] * 2),
        mock.patch.object(tf.config.experimental, "get_device_details", return_value=details),
        mock.patch.object(tf.sysconfig, "get_build_info", return_value=build_info),
    ):
        toy.estimator(None), toy.estimator(None)
    assert log.text.count("The card is newer than TensorFlow's kernels") == warnings


@pytest.mark.parametrize(
    ("command", "work", "arguments"),
    [
        (predict, "_apply", ["run", "a.png"]),
        (predict, "write_samples", ["run"]),
        (export, "export", ["run", "--format=onnx", "--output=a.onnx"]),
    ],
)
def test_predict_and_exports_comparison_never_round_to_tf32(monkeypatch, command, work, arguments):
    switches, seen = tf.config.experimental, []

    def record(*arguments, **options):
        seen.append(switches.tensor_float_32_execution_enabled())
        return 0.0

    monkeypatch.setattr(command, work, record)
    switches.enable_tensor_float_32_execution(True)
    with runtime.tensor_float_32(True):
        command.main(arguments)
    assert seen == [False]


def test_nothing_installs_the_tensorflow_that_cannot_find_cusolver(monkeypatch):
    monkeypatch.chdir(ROOT)
    with mock.patch.object(setuptools, "setup") as setup:
        runpy.run_path("setup.py")
    (wanted,) = map(Requirement, setup.call_args.kwargs["extras_require"]["gpu"])
    assert list(wanted.specifier.filter(["2.20.0", "2.21.0", "2.22.0"])) == ["2.20.0", "2.22.0"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(tf, "__version__", "2.21.0")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("subprocess.run", lambda *_, **__: mock.Mock(stdout="GPU 0: A card"))
    assert "'tensorflow[and-cuda]==2.22.*'" in strategy.unusable_gpu_warning()
