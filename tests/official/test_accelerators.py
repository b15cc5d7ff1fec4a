"""What each family needs on GPUs and TPUs, as far as a CPU can tell."""

from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.resnet import cifar10_main
from official.utils import Estimator, EstimatorSpec, RunConfig, Serving, model
from official.utils.data.input_fn import compact_form
from official.utils.run.recipe import load_recipe
from tests import toy
from tests.helpers import sampled

pytestmark = pytest.mark.usefixtures("one_block")

IMAGES = ("resnet.cifar10_main", "resnet.imagenet_main", "gan.dcgan_main", "mnist.mnist_main")
TEXTS = ("bert.run_classifier", "bert.run_squad", "bert.run_pretraining", "qanet.qanet_main")


def small_experiment(main, **overrides):
    recipe = load_recipe(f"official.{main}")
    return recipe.plan(recipe.resolve({**recipe.small, **overrides}))


def stand_in_tpu():
    """A real TPUStrategy. Its resolver is a stand-in, so that nothing is contacted."""
    name = "/job:localhost/replica:0/task:0/device:TPU:{}"
    cores = [SimpleNamespace(name=name.format(index)) for index in range(2)]
    facts = SimpleNamespace(devices=cores, num_cores=2, num_hosts=1, num_of_cores_per_host=2)
    return tf.distribute.TPUStrategy(SimpleNamespace(get_tpu_system_metadata=lambda: facts))


def layouts_in(export):
    graph = tf.saved_model.load(export).signatures["predict"].graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return {node.attr["data_format"].s for node in nodes if "data_format" in node.attr}


@pytest.mark.parametrize("main", sampled(IMAGES + TEXTS, "cifar10", "classifier"))
@pytest.mark.slow
def test_the_step_traces_for_a_tpu(tmp_path, main):
    experiment = small_experiment(main, iterations_per_loop=2, dtype="bf16")
    config = RunConfig(train_distribute=stand_in_tpu())
    estimator = Estimator(experiment.model_fn, tmp_path, config, experiment.params)
    with pytest.raises(tf.errors.OpError, match="No OpKernel.*TPUReplicate"):
        estimator.train(experiment.train_input_fn, steps=2)


@pytest.mark.slow
def test_every_option_and_evaluation_trace_for_a_tpu(tmp_path):
    config = RunConfig(train_distribute=stand_in_tpu())
    estimator = Estimator(toy.model_fn, tmp_path, config, toy.EVERY_OPTION)
    with pytest.raises(tf.errors.OpError, match="No OpKernel.*TPUReplicate"):
        estimator.train(toy.train_input, steps=2)
    with pytest.raises(tf.errors.OpError, match="No OpKernel.*TPUReplicate"):
        estimator.evaluate(toy.eval_input)


@pytest.mark.parametrize("takes_context", [True, False])
def test_each_host_of_a_pod_reads_its_own_share(tmp_path, takes_context):
    input_fn = toy.train_input if takes_context else lambda: toy.train_input()
    feed, shares = toy.estimator(tmp_path, 4).feed, []

    def on_two_hosts(dataset_fn, options):
        for host in range(2):
            dataset = dataset_fn(tf.distribute.InputContext(2, host, num_replicas_in_sync=4))
            shares.extend(batch.features for batch in dataset.take(2))
        return dataset

    strategy = feed._cluster.strategy
    with mock.patch.object(strategy, "distribute_datasets_from_function", on_two_hosts):
        feed.training(input_fn, 0)
    np.testing.assert_array_equal(np.concatenate(shares), next(iter(toy.train_input()))[0])


@pytest.mark.parametrize("main", [*IMAGES, "resnet.digits_main"])
def test_images_travel_as_uint8_and_input_fns_yield_floats(main):
    dataset = small_experiment(main).train_input_fn(context=None)
    compact, expand = compact_form(dataset)
    sent, whole = (next(iter(each)) for each in (compact, dataset))
    sent, whole = (each if isinstance(each, dict) else each[0] for each in (sent, whole))
    assert tf.uint8 in [each.dtype for each in tf.nest.flatten(sent)]
    rounding = 0.5001 if "imagenet" in main else 0  # its resized crops are rounded to whole values
    for ours, theirs in zip(*map(tf.nest.flatten, (expand(sent), whole)), strict=True):
        assert theirs.dtype == tf.float32
        np.testing.assert_allclose(ours, theirs, atol=rounding)


def test_a_channels_first_resnet_exports_channels_last(tmp_path):
    params = {"resnet_size": 8, "data_format": "channels_first"}
    with mock.patch.object(tf.config, "list_logical_devices", return_value=["a GPU"]):
        config = RunConfig(train_distribute=tf.distribute.OneDeviceStrategy("CPU:0"))
        estimator = Estimator(cifar10_main.cifar10_model_fn, None, config, params)
        assert layouts_in(estimator.export_saved_model(tmp_path / "export")) == {b"NHWC"}


def test_a_researchers_channels_first_layers_export_channels_last(tmp_path):
    def networks(params):
        first = {"data_format": "channels_first"}
        layers = [keras.layers.Conv2D(4, 3, **first), keras.layers.MaxPooling2D(**first)]
        return {"net": keras.Sequential([keras.Input((3, 8, 8)), *layers])}

    @model(networks, lambda params: {})
    def model_fn(features, labels, mode, params, networks):
        return EstimatorSpec(mode, {"maps": networks["net"](features)})

    images = tf.random.stateless_normal([2, 3, 8, 8], [0, 0])
    estimator = Estimator(model_fn)
    export = estimator.export_saved_model(tmp_path / "out", Serving(tf.TensorSpec([None, 3, 8, 8])))
    assert layouts_in(export) == {b"NHWC"}
    loaded = tf.saved_model.load(export)
    served = loaded.predict(images)["maps"]
    np.testing.assert_allclose(served, estimator.networks["net"](images), atol=1e-5)
