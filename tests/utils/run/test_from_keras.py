"""`model_to_estimator` gives what the model's own `fit` and `evaluate` give."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from official.utils import InputError, model_to_estimator
from tests.keras_walk import comparison

_random = np.random.default_rng(0)
X = _random.normal(size=(11, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int64)
WEIGHTS = _random.uniform(0.5, 2, 11).astype(np.float32)
IDS = _random.integers(1, 5, (11, 4)) * (np.arange(4) <= _random.integers(4, size=(11, 1)))


def binary(**options):
    norm = layers.BatchNormalization(trainable=False)
    hidden = layers.Dense(4, "tanh", activity_regularizer="l2", kernel_regularizer="l1")
    model = keras.Sequential([keras.Input((3,)), hidden, norm, layers.Dense(1, "sigmoid")])
    defaults = {"loss": "binary_crossentropy", "weighted_metrics": ["accuracy"]}
    defaults["metrics"] = [keras.metrics.AUC(name="auc"), keras.metrics.Recall(name="recall")]
    model.compile(keras.optimizers.SGD(0.5), jit_compile=False, **defaults | options)
    return model


def tagger():
    table = layers.Embedding(5, 3, mask_zero=True)
    model = keras.Sequential([keras.Input((4,), dtype="int64"), table, layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=False)
    return model


def two_heads():
    inputs = keras.Input((3,))
    model = keras.Model(inputs, [layers.Dense(1, name=name)(inputs) for name in ("a", "b")])
    losses = [
        keras.losses.Huber(reduction="sum"),
        keras.losses.Huber(reduction="mean_with_sample_weight"),
    ]
    model.compile("sgd", losses, [0.1, 2.0], metrics={"a": "mae"}, jit_compile=False)
    return model


def batches(*columns):
    """Of 4, 4 and 3 rows, so that two replicas need padding."""
    return tf.data.Dataset.from_tensor_slices(columns).batch(4)


@pytest.mark.parametrize(
    ("build", "columns", "class_weight"),
    [
        (binary, (X, Y, WEIGHTS), None),
        pytest.param(binary, (X, Y), {0: 0.2, 1: 3.0}, marks=pytest.mark.slow),
        pytest.param(tagger, (IDS, IDS % 2), None, marks=pytest.mark.slow),
        pytest.param(two_heads, (X, (Y, X[:, 1]), WEIGHTS), None, marks=pytest.mark.slow),
    ],
    ids=["sample weights", "class weights", "masks", "two outputs"],
)
def test_two_replicas_train_and_evaluate_as_keras_does(tmp_path, log, build, columns, class_weight):
    keras.utils.set_random_seed(0)
    model, data = build(), batches(*columns)
    model.fit(data, class_weight=class_weight, shuffle=False, verbose=0)
    config = comparison.RunConfig(train_distribute=comparison.toy.mirrored(2))
    estimator = model_to_estimator(build, tmp_path, config, class_weight=class_weight)
    found = estimator.train(lambda: data).networks["model"].get_weights()
    for own, expected in zip(found, model.get_weights(), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-5)

    # Keras's mean of batches is the set's own only for one batch. A sum depends on the batch.
    whole = data.rebatch(11)
    expected = model.evaluate(whole, return_dict=True, verbose=0)
    expected = {name: value for name, value in expected.items() if not name.endswith("_loss")}
    expected |= {"global_step": 3, "eval_examples": 11}
    scores = [estimator.evaluate(lambda: whole if build is two_heads else data) for _ in range(2)]
    assert scores[0] == scores[1] == pytest.approx(expected, rel=1e-5)
    assert [
        each.message
        for each in log.records
        if each.levelname == "WARNING" and "official" in each.name
    ] == []


def test_metrics_see_each_batch_whole(tmp_path):
    def worst(labels, outputs):
        return tf.reduce_max(tf.abs(labels - outputs))

    build = partial(binary, metrics=[worst, keras.metrics.F1Score(threshold=0.5)])
    data, estimator = (
        batches(X[:9], Y[:9, None].astype("f")),
        comparison.estimator(tmp_path, build, 2),
    )
    (model := build()).set_weights(estimator.networks["model"].get_weights())
    expected, found = (
        model.evaluate(data, return_dict=True, verbose=0),
        estimator.evaluate(lambda: data),
    )
    assert found["worst"] == pytest.approx(expected["worst"])
    assert found["f1_score_0"] == pytest.approx(np.ravel(expected["f1_score"])[0])


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def own_step():
    (model := OwnStep([keras.Input((3,)), layers.Dense(1)])).compile("sgd", "mse")
    return model


def unbuilt():
    (model := keras.Sequential([layers.Dense(1)])).compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (own_step, "OwnStep has its own train_step"),
        (partial(binary, run_eagerly=True), "run_eagerly"),
        (unbuilt, "is not built"),
        (lambda: keras.Sequential([keras.Input((3,)), layers.Dense(1)]), "after model.compile"),
    ],
    ids=["train_step", "run_eagerly", "unbuilt", "uncompiled"],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, build, message):
    with pytest.raises(InputError, match=message):
        model_to_estimator(build, tmp_path)


def test_a_loss_that_mixes_the_examples_is_refused_on_two_replicas(tmp_path):
    build = partial(binary, loss=keras.losses.Dice())
    with pytest.raises(InputError, match="already reduced over the batch"):
        comparison.estimator(tmp_path, build, 2).train(lambda: batches(X, Y[:, None]))


@pytest.mark.slow
def test_a_fresh_estimator_exports_with_the_models_own_inputs(tmp_path):
    export = tf.saved_model.load(model_to_estimator(binary).export_saved_model(tmp_path))
    assert export.signatures["predict"](input_tensor=tf.constant(X))["output"].shape == (11, 1)
