"""GPUs and TPUs are mocked: these test the choice, not the hardware."""

import importlib.util
import json
import os
from dataclasses import replace
from unittest import mock

import pytest
import tensorflow as tf

from official.utils import InputError, ModeKeys, Recipe, RunSettings
from official.utils.training.devices import runtime, strategy
from tests import toy
from tests.helpers import finish, python


@pytest.fixture
def gpus(monkeypatch):
    return lambda count: monkeypatch.setattr(
        tf.config, "get_visible_devices", lambda _: [0] * count
    )


def place(**settings):
    return strategy.choose_placement(RunSettings(**settings))


@pytest.mark.parametrize(
    ("available", "settings", "kind", "count", "warns"),
    [
        (0, {}, "CPU", 1, False),
        (0, {"num_gpus": 1}, "CPU", 1, True),
        (0, {"num_gpus": 2}, "CPU", 2, True),
        (0, {"num_gpus": -1}, "CPU", 1, True),
        (4, {}, "GPU", 1, False),
        (4, {"num_gpus": 0}, "CPU", 1, False),
        (4, {"num_gpus": 2}, "GPU", 2, False),
        (4, {"num_gpus": -1}, "GPU", 4, False),
        (4, {"multi_gpu": True}, "GPU", 4, False),
    ],
)
def test_placement(gpus, available, settings, kind, count, warns):
    gpus(available)
    placement = place(**settings)
    assert (placement.kind, placement.count, bool(placement.warning)) == (kind, count, warns)


@pytest.mark.parametrize(
    ("available", "settings", "message"),
    [
        (1, {"num_gpus": 2}, "has only 1"),
        (0, {"num_gpus": 2, "allow_soft_placement": False}, "no GPU"),
        (2, {"num_gpus": 2, "turn_off_distribution_strategy": True}, "off does not fit"),
        (0, {"distribution_strategy": "multi_worker_mirrored"}, "does not fit"),
        (0, {"all_reduce_alg": "nccl"}, "does not apply"),
        (3, {"num_gpus": 3, "all_reduce_alg": "hierarchical_copy"}, "even number"),
        (0, {"use_tpu": True}, "needs --tpu"),
        (0, {"tpu": "x", "num_gpus": 2}, "not both"),
        (2, {"multi_gpu": True, "num_gpus": 1}, "every GPU"),
    ],
)
def test_impossible_placement(gpus, available, settings, message):
    gpus(available)
    with pytest.raises(InputError, match=message):
        place(**settings)


def test_soft_placement_runs_real_replicas(tmp_path, log):
    result = toy.run(tmp_path, num_gpus=2)
    assert (result["replicas"], result["devices"]) == (2, ["CPU:0", "CPU:1"])
    assert "NO GPU FOUND" in log.text


def test_the_reduction_between_gpus_follows_its_flag():
    settings = RunSettings(all_reduce_alg="hierarchical_copy")
    with mock.patch.object(tf.distribute, "MirroredStrategy") as mirrored:
        strategy.create_strategy(settings, strategy.Placement("GPU", 2))
    assert mirrored.call_args.args == (["GPU:0", "GPU:1"],)
    reduction = mirrored.call_args.kwargs["cross_device_ops"]
    assert isinstance(reduction, tf.distribute.HierarchicalCopyAllReduce)


def test_nccl_between_gpus_is_tensorflows_default_reduction():
    with mock.patch.object(tf.distribute, "MirroredStrategy") as mirrored:
        strategy.create_strategy(RunSettings(all_reduce_alg="nccl"), strategy.Placement("GPU", 2))
    assert mirrored.call_args.kwargs == {"cross_device_ops": None}


@pytest.mark.parametrize(
    ("kind", "asked", "chosen"),
    [("GPU", None, "NCCL"), ("GPU", "ring", "RING"), ("CPU", None, "RING")],
)
def test_workers_with_gpus_use_nccl(gpus, monkeypatch, kind, asked, chosen):
    gpus(2)
    cluster = {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}
    task = {"type": "worker", "index": 0}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
    monkeypatch.setattr(tf.config, "set_visible_devices", mock.Mock())
    settings = RunSettings(all_reduce_alg=asked, num_gpus=2 * (kind == "GPU"))
    with mock.patch.object(strategy.forming, "join") as built:
        strategy.create_strategy(settings, strategy.choose_placement(settings))
    assert built.call_args.args[1].implementation.name == chosen


def test_a_gpu_that_tensorflow_cannot_use_is_named_with_its_cure(tmp_path, monkeypatch, log):
    driver = tmp_path / "nvidia-smi"
    driver.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA A100 (UUID: GPU-1)'\n")
    driver.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: [])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: [])
    toy.run(tmp_path / "run")
    assert "GPU 0: NVIDIA A100" in log.text and "tensorflow[and-cuda]" in log.text
    assert "and-cuda" in place(num_gpus=2).warning
    assert place(num_gpus=0).warning is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert place().warning is None


def test_gpu_memory_grows_on_demand_unless_the_user_says_otherwise():
    show = "import official, os; print(os.environ['TF_FORCE_GPU_ALLOW_GROWTH'])"
    assert finish(python("-c", show))[0] == "true\n"
    assert finish(python("-c", show, env={"TF_FORCE_GPU_ALLOW_GROWTH": "false"}))[0] == "false\n"


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_holds_while_the_model_runs_and_is_recorded(tmp_path, allowed):
    is_on, seen = tf.config.experimental.tensor_float_32_execution_enabled, set()

    @toy.model_fn.wrap
    def watching(features, labels, mode, params, networks):
        seen.add((mode, is_on()))
        return toy.model_fn(features, labels, mode, params, networks)

    recipe = Recipe(toy.ToySettings, lambda each: replace(toy.plan(each), model_fn=watching))
    recipe.run({"model_dir": tmp_path, "tf32": allowed})
    assert seen == {(mode, allowed) for mode in ModeKeys} and is_on()
    assert json.loads((tmp_path / "settings.json").read_text())["settings"]["tf32"] is allowed


def test_a_local_tpu_without_its_runtime_says_what_to_install(monkeypatch):
    resolver = mock.Mock()
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", resolver)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install tensorflow-tpu"):
        strategy.create_strategy(RunSettings(tpu="local"), strategy.Placement("TPU"))
    resolver.assert_not_called()


@pytest.mark.slow
def test_a_tpu_is_resolved_only_on_request_and_runs_the_loop(tmp_path):
    with (
        mock.patch.object(tf.distribute.cluster_resolver, "TPUClusterResolver") as resolver,
        mock.patch.object(tf.config, "experimental_connect_to_cluster") as connect,
        mock.patch.object(tf.tpu.experimental, "initialize_tpu_system") as initialize,
        mock.patch.object(tf.distribute, "TPUStrategy", return_value=toy.mirrored(4)) as built,
    ):
        strategy.create_strategy(RunSettings(), place())
        resolver.assert_not_called()
        flags = {"tpu": "pod", "tpu_zone": "zone", "gcp_project": "project"}
        result = toy.run(tmp_path, dtype="bf16", iterations_per_loop=4, **flags)
    resolver.assert_called_once_with(tpu="pod", zone="zone", project="project")
    for each in (connect, initialize, built):
        each.assert_called_once_with(resolver.return_value)
    assert (result["replicas"], result["global_step"]) == (4, 4)


def test_slurm_variables_give_the_cluster(monkeypatch):
    variables = {"STEP_NUM_TASKS": "3", "PROCID": "2", "STEP_NODELIST": "node[1-2]"}
    for name, value in (variables | {"STEP_TASKS_PER_NODE": "2,1"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    resolver = place(slurm_port=7000).resolver
    workers = ["node1:7000", "node1:7001", "node2:7000"]
    assert (resolver.cluster_spec().as_dict(), resolver.task_id) == ({"worker": workers}, 2)


@pytest.mark.parametrize(
    "config",
    [
        "{not json",
        json.dumps({"cluster": "localhost"}),
        json.dumps({"cluster": {"worker": ["a:1"], "ps": ["b:1"]}}),
        json.dumps({"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 2}}),
        json.dumps({"cluster": {"worker": ["a:1", "b"]}, "task": {"type": "worker", "index": 0}}),
    ],
)
def test_a_bad_tf_config_is_named(monkeypatch, config):
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(InputError, match="TF_CONFIG does not describe a cluster"):
        place()


def test_thread_settings_reach_tensorflow():
    settings = RunSettings(intra_op_parallelism_threads=3, tf_gpu_thread_mode="gpu_private")
    with mock.patch.object(tf.config, "threading") as threading, mock.patch.dict(os.environ):
        runtime.tune(settings, strategy.Placement("CPU", 2))
        runtime.tune(RunSettings(inter_op_parallelism_threads=5), strategy.Placement("GPU"))
        runtime.tune(RunSettings(), strategy.Placement("GPU"))
        assert os.environ["TF_GPU_THREAD_MODE"] == "gpu_private"
    assert threading.set_inter_op_parallelism_threads.call_args_list == [((2,),), ((5,),)]
    threading.set_intra_op_parallelism_threads.assert_called_once_with(3)


def test_a_cpu_run_beside_a_gpu_gets_the_cpus_threads():
    with mock.patch.object(tf.config, "get_visible_devices", return_value=["a GPU"]):
        placements = [place(), place(num_gpus=0)]
    for placement, calls in zip(placements, ([], [((2,),)]), strict=True):
        with mock.patch.object(tf.config, "threading") as threading:
            runtime.tune(RunSettings(), placement)
        assert threading.set_inter_op_parallelism_threads.call_args_list == calls


def test_the_input_gets_its_own_threads(tmp_path):
    feed = toy.estimator(tmp_path, datasets_num_private_threads=3).feed
    assert feed.stacked(toy.train_input, "train").options().threading.private_threadpool_size == 3
