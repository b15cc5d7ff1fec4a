"""A GAN with a frozen teacher needs nothing from the driver beyond its one rule."""

import dataclasses
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.utils import EstimatorSpec, Every, ModeKeys, Recipe, model
from tests import toy


def networks(_):
    def dense(units):
        return keras.Sequential([keras.Input((4,)), keras.layers.Dense(units)])

    return {"generator": dense(4), "critic": dense(1), "teacher": dense(4)}


def optimizers(params):
    kind = keras.optimizers.Adam if params.adam else keras.optimizers.SGD
    return {"generator": kind(0.1), "critic": kind(0.2)}


@model(networks, optimizers, settings=toy.ToySettings)
def gan_fn(features, labels, mode, params, networks):
    fake = networks["generator"](features)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, {"samples": fake})
    on_real, on_fake = networks["critic"](features + 3), networks["critic"](fake)
    distance = tf.square(fake - networks["teacher"](features))
    losses = {
        "generator": [tf.nn.softplus(-on_fake), distance],
        "critic": tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake),
    }
    return EstimatorSpec(mode, {"samples": fake}, losses, {"distance": distance})


@pytest.mark.parametrize("replicas", [1, 2])
def test_each_optimizer_follows_its_own_loss_and_the_teacher_stays(tmp_path, replicas):
    estimator = toy.estimator(tmp_path, replicas, gan_fn)
    features = toy.examples(16)[0]
    copies = networks(None)
    for name, copy in copies.items():
        copy.set_weights(estimator.networks[name].get_weights())
    expected = {"teacher": copies["teacher"].get_weights()}
    for name, rate in (("generator", 0.1), ("critic", 0.2)):
        with tf.GradientTape() as tape:
            spec = gan_fn(features, None, ModeKeys.TRAIN, {}, copies)
            loss = sum(map(tf.reduce_mean, spec.terms(name)))
        gradients = tape.gradient(loss, copies[name].weights)
        expected[name] = [
            w - rate * g for w, g in zip(copies[name].weights, gradients, strict=True)
        ]

    estimator.train(lambda: tf.data.Dataset.from_tensors(features))

    for name, values in expected.items():
        for found, value in zip(estimator.networks[name].get_weights(), values, strict=True):
            np.testing.assert_allclose(found, value, atol=1e-6)


@pytest.mark.slow
def test_both_optimizers_resume(tmp_path):
    straight = toy.estimator(tmp_path / "a", fn=gan_fn, adam=True).train(toy.train_input, steps=6)
    for _ in range(2):
        halves = toy.estimator(tmp_path / "b", fn=gan_fn, adam=True).train(toy.train_input, steps=3)
    assert halves.state.weights_sha256() == straight.state.weights_sha256()


@pytest.mark.slow
def test_the_driver_stops_on_a_score_that_falls(tmp_path):
    def plan(settings):
        return dataclasses.replace(
            toy.plan(settings), model_fn=gan_fn, metric="distance", higher_is_better=False
        )

    settings = {"model_dir": tmp_path, "train_epochs": 30, "stop_threshold": 0.4, "num_gpus": 2}
    result = Recipe(toy.ToySettings, plan).run(settings)
    *before, last = [each["distance"] for each in result["evaluations"]]
    assert result["stop_reason"] == "threshold"
    assert last <= 0.4 < min(before)
    metrics = result["metrics"]
    assert metrics["loss"] == pytest.approx(metrics["generator_loss"] + metrics["critic_loss"])


@pytest.mark.parametrize(
    "params", [{}, {"replicas": 2, "gradient_accumulation_steps": 2, "iterations_per_loop": 2}]
)
@pytest.mark.slow
def test_each_optimizer_keeps_its_cadence_and_a_resting_network_stays(tmp_path, params):
    def with_statistics(params):
        norm = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()])
        return networks(params) | {"generator": norm}

    def cadenced(params):
        return {
            k: Every(n, v) for n, (k, v) in zip((3, 2), optimizers(params).items(), strict=True)
        }

    @gan_fn.with_networks(with_statistics).with_optimizers(cadenced).wrap
    def fn(features, labels, mode, params, networks):
        generator = {"generator": partial(networks["generator"], training=True)}
        return gan_fn(features, labels, mode, params, networks | generator)

    estimator, moved = toy.estimator(tmp_path, fn=fn, adam=True, **params), []
    for _ in range(5):
        before = {name: each.get_weights() for name, each in estimator.networks.items()}
        estimator.train(toy.train_input, steps=1)
        after = {name: each.get_weights() for name, each in estimator.networks.items()}
        moved.append([k for k in before if not all(map(np.array_equal, before[k], after[k]))])
    assert moved == [["generator", "critic"], [], ["critic"], ["generator"], ["critic"]]
