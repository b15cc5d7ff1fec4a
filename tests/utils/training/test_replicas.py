"""Replicas on the collective ops and the distributed iterator that GPUs use too."""

import ctypes
import platform
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from official.utils import Estimator, InputError, RunConfig
from official.utils.data.input_fn import sent_compactly
from official.utils.training.devices.cluster import Cluster
from tests import toy
from tests.helpers import sampled

BATCHES = partial(toy.input_fn, True, 12)


def trained(folder, replicas=1, reduction=None, input_fn=BATCHES, **params):
    config = RunConfig(train_distribute=toy.mirrored(replicas, reduction))
    estimator = Estimator(toy.model_fn, folder, config, toy.EVERY_OPTION | params)
    return estimator.train(input_fn, steps=11)


def ops_of_a_step(estimator):
    estimator.train_step.next_batch(estimator.feed.training(BATCHES, 0))
    graph = estimator.train_step._traced.graph.as_graph_def()
    inner = (node for function in graph.library.function for node in function.node_def)
    return Counter(node.op for node in (*graph.node, *inner))


@pytest.fixture(scope="module")
def one_replica(tmp_path_factory):
    return toy.weights(trained(tmp_path_factory.mktemp("one"), iterations_per_loop=1))


@pytest.mark.parametrize(
    ("replicas", "reduction"),
    sampled([(2, None), (3, None), (2, tf.distribute.HierarchicalCopyAllReduce())], "(3,"),
    ids=["2", "3", "hierarchical_copy"],
)
@pytest.mark.slow
def test_every_option_at_once_equals_one_replica(tmp_path, one_replica, replicas, reduction):
    weights = toy.weights(trained(tmp_path, replicas, reduction))
    np.testing.assert_allclose(weights, one_replica, atol=1e-5)


@pytest.mark.slow
def test_every_option_in_fp16_stays_near_one_replica_in_fp32(tmp_path, one_replica):
    weights = toy.weights(trained(tmp_path, 3, dtype="fp16"))
    np.testing.assert_allclose(weights, one_replica, atol=5e-3)


@pytest.mark.slow
def test_a_loop_stops_where_an_input_with_a_short_last_batch_ends(tmp_path):
    def batches():
        return tf.data.Dataset.from_tensor_slices(toy.examples(40)).batch(12)

    one, three = (
        toy.estimator(tmp_path / str(count), count, iterations_per_loop=10, every=2).train(batches)
        for count in (1, 3)
    )
    assert (three.state.step, int(three.state.examples.numpy())) == (4, 40)
    np.testing.assert_allclose(toy.weights(three), toy.weights(one), atol=1e-6)


def test_hierarchical_copy_is_refused_where_it_would_lose_a_replica(tmp_path):
    with pytest.raises(InputError, match="even number"):
        trained(tmp_path, 3, tf.distribute.HierarchicalCopyAllReduce())


@pytest.mark.slow
def test_a_programs_own_nccl_reduction_traces_with_every_option(tmp_path):
    with pytest.raises(tf.errors.OpError, match="No OpKernel.*NcclAllReduce"):
        trained(tmp_path, 2, tf.distribute.NcclAllReduce())


@pytest.mark.parametrize("options", [{}, {"clip": 0.1}, {"dtype": "fp16"}], ids=str)
def test_a_step_has_one_all_reduce(tmp_path, options):
    ops = ops_of_a_step(toy.estimator(tmp_path, 2, batch_norm=True, **options))
    assert ops["CollectiveReduceV2"] == 2  # one on each replica


@pytest.mark.slow
def test_strategies_of_other_sizes_and_shapes_share_a_process(tmp_path):
    two, three = toy.estimator(tmp_path / "a", 2), toy.estimator(tmp_path / "b", 3, classes=5)
    same_strategy = Estimator(toy.model_fn, config=two.config.replace(model_dir=tmp_path / "c"))
    for estimator in (two, three, same_strategy, two):
        estimator.train(BATCHES, steps=2)
    assert [each.state.step for each in (two, three, same_strategy)] == [4, 2, 2]


def test_the_step_is_traced_once_however_often_training_goes_on(tmp_path):
    traces = mock.Mock(side_effect=toy.model_fn)
    fn = toy.model_fn.wrap(lambda *arguments: traces(*arguments))
    estimator = toy.estimator(tmp_path, 2, fn, iterations_per_loop=3).train(BATCHES, steps=4)
    traces.reset_mock()
    assert estimator.train(BATCHES, steps=7).state.step == 11
    traces.assert_not_called()


def test_the_workers_poll_is_one_all_reduce_that_is_traced_once():
    cluster = Cluster(toy.mirrored(2))
    cluster.size = 2  # as if each replica were a worker
    with mock.patch.object(cluster.strategy, "run", wraps=cluster.strategy.run) as traced:
        answers = [cluster.any(False, flag) for flag in (True, False, True)]
    assert answers == [[False, True], [False, False], [False, True]]
    assert traced.call_count == 1


def test_a_compact_batch_is_what_travels_and_trains_the_same(tmp_path):
    def compact():
        features, labels = toy.examples(12)
        pixels = tf.data.Dataset.from_tensors(((features * 20 + 128).astype(np.uint8), labels))
        return sent_compactly(pixels.repeat(), lambda each: tf.cast(each, tf.float32) / 128 - 1)

    sent = toy.estimator(tmp_path / "sent", 2).train(compact, steps=3)
    whole = toy.estimator(tmp_path / "whole", 2).train(lambda: compact().skip(0), steps=3)
    assert next(sent.feed.training(compact, 0)).features.values[1].dtype == tf.uint8
    assert compact().element_spec[0].dtype == tf.float32
    np.testing.assert_array_equal(toy.weights(sent), toy.weights(whole))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_opening_the_input_leaves_large_tensors_on_the_heap(tmp_path):
    class Usage(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_int * 10),)

    libc = ctypes.CDLL(None)
    libc.mallinfo.restype = Usage
    toy.estimator(tmp_path).feed.training(BATCHES, 0)
    mapped_blocks = libc.mallinfo().counts[3]
    tensors = [np.empty(2**24, np.uint8) for _ in range(40)]
    assert libc.mallinfo().counts[3] < mapped_blocks + len(tensors) // 2
