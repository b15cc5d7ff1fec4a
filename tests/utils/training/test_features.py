"""Sparse, ragged, string and nested features, and the sparse gradients of embeddings."""

from typing import ClassVar

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from official.utils import Estimator, EstimatorSpec, RunConfig, Weighted, model
from official.utils.export import named_tensors
from official.utils.training.devices import rows
from tests import toy

LISTS = [[1, 2, 2], [], [3], [4, 1], [], [], [5, 5, 0, 2]]


class Bags(keras.Layer):
    def __init__(self):
        super().__init__()
        self.tables = [self.add_weight(shape=(6, 2), name=name) for name in "abc"]
        self.lookup = keras.layers.StringLookup(vocabulary=["0", "1", "2"])
        self.built = True


def networks(params):
    return {"bags": Bags()}


def scores(predictions, labels, params):
    scores.given = predictions, labels
    return {}


@model(networks, lambda params: {"bags": keras.optimizers.Adagrad(0.5)}, score_fn=scores)
def model_fn(features, labels, mode, params, networks):
    (a, b, c), (word, _) = (each.value for each in networks["bags"].tables), features["pair"]
    tokens = tf.reduce_sum(tf.gather(b, features["Ragged ids"]), -1)
    outputs = tf.reduce_sum(tf.nn.safe_embedding_lookup_sparse(a, features["sparse"]), -1)
    outputs += tf.reduce_sum(tf.gather(c, networks["bags"].lookup(word)), -1)
    predictions = {"y": outputs, "tokens": tokens, "padded": tokens.to_tensor(), "word": word}
    if labels is None:
        return EstimatorSpec(mode, predictions)
    of_tokens = tf.square(tokens - tf.cast(labels["tags"], tf.float32))
    return EstimatorSpec(mode, predictions, {"bags": [tf.square(outputs - labels["y"]), of_tokens]})


def input_fn():
    def example(ids, number):
        word = tf.strings.as_string(number % 4)
        features = {"sparse": ids.to_sparse(), "Ragged ids": ids, "pair": (word, number)}
        return features, {"y": tf.cast(number, tf.float32), "tags": ids % 2}

    both = tf.ragged.constant(LISTS, tf.int64), tf.range(len(LISTS))
    return tf.data.Dataset.from_tensor_slices(both).batch(4).map(example)


def trained(folder, replicas=1, **config):
    config = RunConfig(train_distribute=toy.mirrored(replicas), **config)
    return Estimator(model_fn, folder, config).train(input_fn)


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("one"))


@pytest.mark.slow
def test_any_features_give_the_results_of_one_replica(tmp_path, one):
    several = trained(tmp_path, 2, gradient_accumulation_steps=2, iterations_per_loop=2)
    np.testing.assert_allclose(toy.weights(several), toy.weights(one), atol=1e-5)
    assert several.evaluate(input_fn) == pytest.approx(one.evaluate(input_fn), rel=1e-5)
    assert [len(each["tokens"]) for each in several.predict(input_fn)] == list(map(len, LISTS))


def test_a_score_fn_gets_every_row_of_batches_of_different_lengths(one):
    one.evaluate(input_fn)
    predictions, labels = scores.given
    assert [each.tolist() for each in labels["tags"]] == [[n % 2 for n in ids] for ids in LISTS]
    assert list(map(len, predictions["padded"])) == [3] * 4 + [4] * 3
    assert predictions["word"].tolist() == [b"0", b"1", b"2", b"3", b"0", b"1", b"2"]
    assert predictions["y"].shape == (7,)


def test_the_export_takes_each_feature_as_its_dense_parts(tmp_path, one):
    expected = next(one.predict(input_fn, yield_single_examples=False))
    export = tf.saved_model.load(one.export_saved_model(tmp_path))
    request = named_tensors.request(next(iter(input_fn()))[0])
    assert {*request} == {
        *("sparse_indices", "sparse_values", "sparse_dense_shape", "pair_0", "pair_1"),
        *("Ragged_ids_values", "Ragged_ids_row_splits"),
    }
    served = export.signatures["serving_default"](**request)
    np.testing.assert_allclose(served["y"], expected["y"], atol=1e-6)
    np.testing.assert_allclose(served["tokens_values"], np.concatenate(expected["tokens"]))


@given(st.lists(st.lists(st.integers(1, 9), max_size=3), min_size=1, max_size=4), st.data())
def test_rows_of_a_sparse_tensor_are_those_of_a_dense_one(lists, data):
    sparse = tf.ragged.constant(lists, tf.int32, ragged_rank=1).to_sparse()
    chosen = data.draw(st.lists(st.integers(0, len(lists) - 1), min_size=4, max_size=4))
    places, dense = np.reshape(chosen, (2, 2)), tf.sparse.to_dense(sparse).numpy()
    taken = rows.take(sparse, tf.constant(places))
    np.testing.assert_array_equal(tf.sparse.to_dense(taken), dense[places])
    np.testing.assert_array_equal(tf.sparse.to_dense(rows.select(taken, 1)), dense[places[1]])


class Watching(keras.optimizers.SGD):
    shapes: ClassVar[list] = []

    def update_step(self, gradient, variable, learning_rate):
        self.shapes.append(getattr(gradient, "values", gradient).shape.as_list())
        super().update_step(gradient, variable, learning_rate)


class OnlyDense(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        variable.assign_sub(learning_rate * gradient**1)


def table(folder, optimizer, replicas=1, **config):
    def networks(params):
        layer = keras.layers.Embedding(1000, 2, "zeros")
        return {"table": keras.Sequential([keras.Input((), dtype="int64"), layer])}

    @model(networks, lambda params: {"table": optimizer(1.0)})
    def model_fn(features, labels, mode, params, networks):
        values = networks["table"](features)
        return EstimatorSpec(mode, losses={"table": Weighted(-values, tf.ones_like(values))})

    config = RunConfig(train_distribute=toy.mirrored(replicas), **config)
    ids = tf.data.Dataset.from_tensors(tf.constant([7, 7, 8, 900], tf.int64))
    weights = toy.weights(Estimator(model_fn, folder, config).train(lambda: ids))
    return {row: value for row, value in enumerate(weights[::2]) if value}


@pytest.mark.parametrize("options", [{}, {"replicas": 2}, {"xla": True}], ids=str)
def test_an_optimizer_gets_only_the_rows_that_were_looked_up(tmp_path, options):
    Watching.shapes.clear()
    assert table(tmp_path, Watching, **options) == {7: 0.25, 8: 0.125, 900: 0.125}
    assert {tuple(each) for each in Watching.shapes} == {(4, 2)}


def test_an_optimizer_that_needs_dense_gradients_gets_them(tmp_path, log):
    assert table(tmp_path, OnlyDense, 2) == {7: 0.25, 8: 0.125, 900: 0.125}
    assert "gradients are made dense" in log.text
