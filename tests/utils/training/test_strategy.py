"""GPUs and TPUs are mocked: these test the choice, not the hardware."""

import json
import os
from unittest import mock

import pytest
import tensorflow as tf

from official.utils import InputError, RunSettings
from official.utils.training import runtime, strategy
from tests import toy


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


def test_the_input_gets_its_own_threads(tmp_path):
    feed = toy.estimator(tmp_path, datasets_num_private_threads=3).feed
    assert feed.stacked(toy.train_input, "train").options().threading.private_threadpool_size == 3
