import contextlib
import dataclasses
import gc
import os
import signal
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import f1_score

from official.utils import (
    Diverged,
    Estimator,
    EstimatorSpec,
    Hook,
    InputError,
    ModeKeys,
    Preempted,
    RunConfig,
    WarmStart,
    model,
)
from official.utils.training.weights.checkpoints import Checkpoints
from tests import toy
from tests.helpers import fingerprint


def saved_steps(folder):
    return Checkpoints(f"{folder}/checkpoints").steps()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained")
    toy.estimator(path).train(toy.train_input, steps=5)
    return path


@pytest.fixture(scope="module")
def by_hand(folder):
    """The spec of the whole evaluation set, from one direct call."""
    estimator = toy.estimator(folder)
    estimator.evaluate(toy.eval_input)
    return toy.model_fn(*toy.examples(toy.EVAL_SIZE), ModeKeys.EVAL, {}, estimator.networks)


@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_evaluation_counts_every_example_once(folder, by_hand, replicas):
    estimator = toy.estimator(folder, replicas)
    for batch_size in (7, 8, 16, 49, 64):
        results = estimator.evaluate(partial(toy.eval_input, batch_size))
        assert (results["eval_examples"], results["global_step"]) == (50, 5)
        assert results["accuracy"] == pytest.approx(by_hand.eval_metric_ops["accuracy"].numpy())
        assert results["loss"] == pytest.approx(by_hand.loss.numpy(), abs=1e-5)


def test_predictions_come_in_order_without_padding(folder, by_hand):
    estimator = toy.estimator(folder, 4)
    rows = list(estimator.predict(partial(toy.eval_input, 7), predict_keys=["probabilities"]))
    assert set(rows[0]) == {"probabilities"}
    found = [row["probabilities"] for row in rows]
    np.testing.assert_allclose(found, by_hand.predictions["probabilities"], atol=1e-6)


def test_a_score_sees_the_whole_set(folder, by_hand):
    def score(predictions, labels, params):
        return {"f1": f1_score(labels, predictions["classes"], average="macro")}

    fn = model(toy.networks, toy.optimizers, settings=toy.ToySettings, score_fn=score)(toy.model_fn)
    results = toy.estimator(folder, 2, fn).evaluate(partial(toy.eval_input, 7))
    assert results["f1"] == score(by_hand.predictions, toy.examples(toy.EVAL_SIZE)[1], None)["f1"]


def test_endless_evaluation_needs_steps(folder):
    estimator = toy.estimator(folder)
    with pytest.raises(InputError, match="repeats for ever"):
        estimator.evaluate(toy.train_input)
    assert estimator.evaluate(toy.train_input, steps=3)["eval_examples"] == 48


def test_steps_adds_and_max_steps_totals(tmp_path):
    estimator = toy.estimator(tmp_path)
    reached = [
        estimator.train(toy.train_input, **limit).state.step
        for limit in ({"steps": 2}, {"steps": 2}, {"max_steps": 5}, {"max_steps": 3})
    ]
    assert reached == [2, 4, 5, 5]
    assert tf.train.latest_checkpoint(tmp_path / "checkpoints") == estimator.latest_checkpoint()


@pytest.mark.parametrize("iterations", [1, 3])
def test_an_input_without_context_starts_afresh_and_says_so(tmp_path, log, iterations):
    def one_epoch():
        return tf.data.Dataset.from_tensor_slices(toy.examples(64)).batch(16)

    estimator = toy.estimator(tmp_path, iterations_per_loop=iterations)
    assert estimator.train(one_epoch).state.step == 4
    assert "not exact" not in log.text
    assert estimator.train(one_epoch, steps=100).state.step == 8
    assert estimator.state.updates[0].optimizer.iterations.numpy() == 8
    assert "data order is not exact" in log.text
    assert "input ended at step 8" in log.text


def test_a_hidden_context_does_not_repeat_the_first_batches(tmp_path):
    feed = toy.estimator(tmp_path).feed
    firsts = [next(feed.training(lambda: toy.train_input(), step)) for step in (0, 0, 2)]
    same = [np.array_equal(firsts[0].features, other.features) for other in firsts[1:]]
    assert same == [True, False]


def test_a_call_of_many_steps_ends_wherever_something_is_due(tmp_path):
    class EveryFifth:
        every_n_steps = 5

        def __init__(self):
            self.events = []

        def begin(self, run):
            self.events.append(("begin", run.start_step))

        def after_step(self, report):
            self.events.append(report.step)

        def end(self, report):
            self.events.append(("end", report.step))

    class Calls(Hook):
        every_n_steps = None
        ends = ()

        def after_step(self, report):
            self.ends += (report.step,)

    hooks = [EveryFifth(), Calls()]
    many = toy.estimator(tmp_path / "many", iterations_per_loop=4, save_checkpoints_steps=7)
    many.train(toy.train_input, hooks, steps=15)
    assert hooks[0].events == [("begin", 0), 5, 10, 15, ("end", 15)]
    assert hooks[1].ends == (1, 5, 7, 10, 14, 15)  # the first step, which traces, goes alone
    assert saved_steps(many.model_dir) == [7, 14, 15]
    single = toy.estimator(tmp_path / "single").train(toy.train_input, steps=15)
    np.testing.assert_allclose(toy.weights(many), toy.weights(single), atol=1e-6)


@pytest.mark.parametrize(
    ("replicas", "options"),
    [(1, {"dtype": "fp16"}), (2, {"adam": True, "ema_decay": 0.9})],
    ids=str,
)
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, replicas, options):
    options = {"batch_norm": True, "dropout": 0.3, **options}
    unbroken = toy.estimator(tmp_path / "a", replicas, **options).train(toy.train_input, steps=6)
    for _ in range(2):
        resumed = toy.estimator(tmp_path / "b", replicas, **options).train(toy.train_input, steps=3)
    expected, found = unbroken.state.snapshot(), resumed.state.snapshot()
    assert all(np.array_equal(found[name], value) for name, value in expected.items())


def test_the_seed_decides_the_run(tmp_path):
    def digest(name, seed):
        config = RunConfig(model_dir=tmp_path / name, tf_random_seed=seed)
        return Estimator(toy.model_fn, config=config).state.weights_sha256()

    assert digest("a", 1) == digest("b", 1) != digest("c", 2)


def test_layers_in_lists_and_dicts_are_saved_and_load_on_fewer_replicas(tmp_path):
    class Nested(keras.Model):
        def __init__(self):
            super().__init__()
            self.rows = [[keras.layers.Dense(8)], [keras.layers.BatchNormalization()]]
            self.named = {"head": keras.layers.Dense(3)}

        def call(self, x, training=False):
            return self.named["head"](self.rows[1][0](self.rows[0][0](x), training=training))

    def networks(_):
        network = Nested()
        network(tf.zeros([1, 4]))
        return {"net": network}

    fn = model(networks, toy.optimizers, settings=toy.ToySettings)(toy.model_fn)
    first = toy.estimator(tmp_path, 2, fn).train(toy.train_input, steps=2)
    second = toy.estimator(tmp_path, 1, fn, seed=1)
    second.evaluate(toy.eval_input)
    assert len(second.state.weights) == 8
    assert np.array_equal(toy.weights(second), toy.weights(first))


def test_a_checkpoint_of_another_model_is_refused_with_counts(folder):
    with pytest.raises(InputError, match="1 variables matched, 2 missing"):
        toy.estimator(folder, classes=4).evaluate(toy.eval_input)
    with pytest.raises(InputError, match="does not fit"):
        toy.estimator(folder, adam=True).train(toy.train_input, steps=1)


def test_warm_start_loads_the_body_and_resets_a_head_that_does_not_fit(tmp_path, log):
    source = toy.estimator(tmp_path / "19", classes=19).train(toy.train_input, steps=2)
    target = toy.estimator(tmp_path / "23", warm_start=source.model_dir, classes=23, seed=1)
    target.initialize()
    assert np.array_equal(target.networks["net"].weights[0], source.networks["net"].weights[0])
    assert "1 variables loaded, 0 missing, 2 reset" in log.text
    whole = WarmStart(source.model_dir, reset_head=False)
    with pytest.raises(InputError, match="1 variables matched, 2 missing"):
        toy.estimator(tmp_path / "whole", warm_start=whole, classes=23).initialize()
    with pytest.raises(InputError, match="matched, 4 missing"):
        toy.estimator(tmp_path / "bn", warm_start=source.model_dir, batch_norm=True).initialize()
    larger = toy.estimator(tmp_path / "larger", batch_norm=True).train(toy.train_input, steps=1)
    with pytest.raises(InputError, match="0 missing or of another shape, 4 unused"):
        toy.estimator(tmp_path / "smaller", warm_start=larger.model_dir).initialize()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_at_the_end_of_the_step(tmp_path, number):
    class Signal(Hook):
        every_n_steps = 3

        def after_step(self, report):
            os.kill(os.getpid(), number)

    before = signal.getsignal(number)
    with pytest.raises(Preempted, match="step 3"):
        toy.estimator(tmp_path).train(toy.train_input, [Signal()], steps=10)
    assert saved_steps(tmp_path) == [3]
    assert signal.getsignal(number) is before


@pytest.mark.parametrize("iterations", [1, 4])
def test_divergence_names_its_step_and_spares_the_checkpoints(tmp_path, iterations):
    options = {"save_checkpoints_steps": 4, "iterations_per_loop": iterations}
    estimator = toy.estimator(tmp_path, 2, **options).train(toy.train_input, steps=4)
    before = fingerprint(tmp_path / "checkpoints")
    with pytest.raises(Diverged, match="at step 6"):
        estimator.train(partial(toy.train_input, poison_step=6), steps=20)
    assert fingerprint(tmp_path / "checkpoints") == before
    assert np.isfinite(estimator.evaluate(toy.eval_input)["loss"])


@pytest.mark.parametrize("poison_step", [None, 2])
def test_a_run_leaves_no_iterator_for_the_collector(tmp_path, poison_step):
    """To destroy one while a `tf.numpy_function` decodes a picture can deadlock TensorFlow."""

    def iterators():
        return sum(type(each).__name__ == "OwnedMultiDeviceIterator" for each in gc.get_objects())

    class Counter(Hook):
        every_n_steps = 1

        def after_step(self, report):
            counts.append(iterators())

    settings = {"batch_norm": True, "bn_recompute_examples": 16}
    gc.disable()
    try:
        counts = [iterators()]
        with pytest.raises(Diverged) if poison_step else contextlib.nullcontext():
            toy.estimator(tmp_path, **settings).train(
                partial(toy.train_input, poison_step=poison_step), steps=2, hooks=[Counter()]
            )
        assert counts[-1] == counts[0] + 1 and iterators() == counts[0]
    finally:
        gc.enable()


def test_weights_that_are_not_finite_are_not_saved_even_if_the_loss_was(tmp_path):
    fn = toy.model_fn.with_optimizers(lambda _: {"net": keras.optimizers.SGD(float("inf"))})
    with pytest.raises(Diverged, match="kernel is not finite at step 1"):
        toy.estimator(tmp_path, fn=fn).train(toy.train_input, steps=1)
    assert saved_steps(tmp_path) == []


def test_saving_by_steps_seconds_and_in_the_background(tmp_path):
    def steps(name, **config):
        estimator = Estimator(toy.model_fn, tmp_path / name, RunConfig(**config))
        return saved_steps(estimator.train(toy.train_input, steps=7).model_dir)

    assert steps("default") == [7]
    assert steps("secs", save_checkpoints_secs=1e-6, keep_checkpoint_max=3) == [5, 6, 7]
    assert steps("sync", save_checkpoints_steps=2, keep_checkpoint_max=0) == [2, 4, 6, 7]
    assert steps("async", save_checkpoints_steps=2, use_async_checkpointing=True) == [2, 4, 6, 7]
    written = [fingerprint(tmp_path / name / "checkpoints") for name in ("sync", "async")]
    assert sorted(written[0].values()) == sorted(written[1].values())


def test_an_export_without_serving_takes_the_features(folder, by_hand, tmp_path):
    estimator = toy.estimator(folder, 2)
    with pytest.raises(InputError, match="shape is unknown"):
        estimator.export_saved_model(tmp_path)
    estimator.evaluate(toy.eval_input)
    loaded = tf.saved_model.load(estimator.export_saved_model(tmp_path))
    served = loaded.signatures["predict"](input_tensor=toy.examples(toy.EVAL_SIZE)[0])
    expected = by_hand.predictions["probabilities"]
    np.testing.assert_allclose(served["probabilities"], expected, atol=1e-6)


def test_a_direct_call_builds_networks_for_a_loop_of_ones_own():
    features, labels = toy.examples(16)
    first = toy.model_fn(features, labels, ModeKeys.TRAIN, {"classes": 4})
    variables = first.networks["net"].trainable_variables
    for _ in range(5):
        with tf.GradientTape() as tape:
            loss = toy.model_fn(features, labels, "train", {"classes": 4}, first.networks).loss
        first.optimizers["net"].apply(tape.gradient(loss, variables), variables)
    assert first.predictions["probabilities"].shape == (16, 4)
    assert loss.shape == () and loss < first.loss


def test_plain_dicts_reach_a_model_without_settings(tmp_path):
    @model(
        lambda params: {"net": keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])},
        lambda params: {"net": keras.optimizers.SGD(params["rate"])},
    )
    def fn(features, labels, mode, params, networks):
        return EstimatorSpec(mode, losses={"net": tf.square(networks["net"](features) - 1)})

    def batches(params):
        return tf.data.Dataset.from_tensors(tf.zeros([params["batch"], 4]))

    estimator = Estimator(fn, tmp_path, params={"rate": 0.25, "batch": 3}).train(batches)
    assert estimator.evaluate(batches) == {"loss": 0.25, "eval_examples": 3, "global_step": 1}


def test_misuse_is_explained(tmp_path):
    with pytest.raises(InputError, match="decorate"):
        Estimator(lambda features, labels, mode, params: None)
    with pytest.raises(InputError, match="not built"):
        Estimator(model(lambda _: {"net": keras.layers.Dense(1)}, toy.optimizers)(toy.model_fn))
    with pytest.raises(InputError, match="call .batch"):
        toy.estimator(tmp_path).train(lambda: toy.train_input().unbatch())
    with pytest.raises(InputError, match="is not a hook"):
        toy.estimator(tmp_path).train(toy.train_input, ["LoggingTensorHook"])
    with pytest.raises(InputError, match="not both"):
        RunConfig(save_checkpoints_steps=1).replace(save_checkpoints_secs=1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        RunConfig().model_dir = "elsewhere"
