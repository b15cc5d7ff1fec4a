import json
import shutil
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.mnist import mnist_main
from official.utils import Estimator, InputError, ModeKeys, RunConfig, debug
from official.utils.data.datasets import mnist
from official.utils.data.images import in_memory
from official.utils.debug import CollectionKeys, EstimatorHook, SaveConfig, create_trial, modes
from tests import toy
from tests.helpers import ROOT, fingerprint

EACH_STEP = SaveConfig(save_interval=1)


@pytest.mark.parametrize(("model", "replicas"), [("cnn", 1), ("linear", 2)])
@pytest.mark.slow
def test_steps_are_counted_as_in_smdebug(tmp_path, model, replicas):
    data = in_memory.synthetic(mnist.SHAPE, 10, 200)
    batches = partial(data.batches, batch_size=2, preprocess=mnist_main.preprocess)
    config = RunConfig(train_distribute=toy.mirrored(replicas))
    estimator = Estimator(mnist_main.mnist_model_fn, tmp_path / "run", config, {"model": model})

    def trial(name, train, evaluate, **options):
        hook = EstimatorHook(tmp_path / name, **options)
        hook.set_mode(modes.TRAIN)
        estimator.train(partial(batches, True), steps=train, hooks=[hook])
        hook.set_mode(modes.EVAL)
        estimator.evaluate(partial(batches, False), steps=evaluate, hooks=[hook])
        shutil.rmtree(tmp_path / "run")
        return create_trial(tmp_path / name)

    default = trial("default", 80, 20)
    assert default.steps() == [0, 80]
    assert list(default.collections()) == ["losses", "metrics"]
    often = trial("often", 10, 10, save_config=SaveConfig(save_interval=2))
    assert often.steps() == list(range(0, 20, 2))
    assert often.modes() == [modes.TRAIN, modes.EVAL]
    assert often.steps(modes.EVAL) == often.steps(modes.TRAIN) == [0, 2, 4, 6, 8]
    assert often.global_step(modes.EVAL, 2) == 12


@pytest.mark.parametrize(
    ("replicas", "params"),
    [
        (1, {"clip": 0.01}),
        (2, {"loss_scale": 1024, "gradient_accumulation_steps": 2}),
        (2, {"xla": True, "iterations_per_loop": 3}),
    ],
)
@pytest.mark.slow
def test_gradients_are_those_of_a_tape(tmp_path, replicas, params):
    config = SaveConfig(save_steps=[2])
    hook = EstimatorHook(tmp_path / "trace", True, config, include_workers="all")
    toy.estimator(tmp_path / "run", replicas, **params).train(toy.train_input, [hook], steps=4)
    trial = create_trial(tmp_path / "trace")
    assert trial.steps() == [2] and len(trial.workers()) == replicas

    def whole(name):
        return np.concatenate([trial.tensor(name).value(2, worker=w) for w in trial.workers()])

    network = toy.model_fn.networks_fn()["net"]
    names = ["net/sequential/dense/kernel", "net/sequential/dense/kernel#2"]
    saved = [f"weights/{name}" for name in names] + ["biases/net/sequential/dense/bias"]
    network.set_weights([trial.tensor(name).value(2) for name in saved])
    features, labels = whole("inputs/features"), whole("inputs/labels")
    with tf.GradientTape() as tape:
        spec = toy.model_fn(features, labels, ModeKeys.TRAIN, None, {"net": network})
        loss = spec.loss
    for name, direct in zip(saved, tape.gradient(loss, network.weights), strict=True):
        captured = trial.tensor("gradients/" + name.partition("/")[2])
        np.testing.assert_allclose(captured.value(2, worker=trial.workers()[-1]), direct, atol=1e-6)
    assert trial.tensor("losses/loss").value(2) == pytest.approx(float(loss))
    np.testing.assert_allclose(
        whole("outputs/probabilities"), spec.predictions["probabilities"], atol=1e-6
    )
    hidden = whole("layers/net/activation")
    np.testing.assert_allclose(hidden, np.tanh(features @ network.weights[0].numpy()), atol=1e-6)
    assert set(trial.collections()) == set(CollectionKeys) - {"default"}


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.slow
def test_capture_changes_no_bit_and_sees_the_steps_own_dropout(tmp_path, replicas):
    params = {"batch_norm": True, "dropout": 0.5, "iterations_per_loop": 4}
    hook = EstimatorHook(tmp_path / "trace", True, SaveConfig(save_steps=[0, 1, 6]))
    watched = toy.estimator(tmp_path / "a", replicas, **params)
    watched.train(toy.train_input, [hook], steps=9)
    plain = toy.estimator(tmp_path / "b", replicas, **params).train(toy.train_input, steps=9)
    np.testing.assert_array_equal(toy.weights(watched), toy.weights(plain))
    trial, name = create_trial(tmp_path / "trace"), "net/sequential/dense/kernel"
    kernel = trial.tensor(f"weights/{name}").values()
    gradient = trial.tensor(f"gradients/{name}").value(0)
    np.testing.assert_allclose(kernel[1], kernel[0] - 0.1 * gradient, atol=1e-6)


def test_layers_with_keyword_inputs_and_loops_are_captured(tmp_path):
    def networks(params):
        x = keras.layers.Reshape((2, 2))(inputs := keras.Input((4,)))
        x = keras.layers.MultiHeadAttention(1, 2, name="attention")(query=x, value=x)
        return {"net": keras.Model(inputs, keras.layers.GRU(3, name="gru")(x))}

    estimator = toy.estimator(tmp_path / "run", fn=toy.model_fn.with_networks(networks))
    hook = EstimatorHook(tmp_path / "trace", include_collections="layers")
    estimator.train(toy.train_input, [hook], steps=1)
    names = create_trial(tmp_path / "trace").tensor_names(collection="layers")
    assert {"layers/net/attention", "layers/net/gru"} <= set(names)


def test_regexes_reductions_and_values_of_your_own(tmp_path):
    reductions = debug.ReductionConfig(reductions=["max"], abs_reductions=["mean"], norms=["l2"])
    hook = EstimatorHook(tmp_path, include_regex=["^weights/.*#2"], reduction_config=reductions)
    assert debug.get_hook() is hook
    hook.get_collection("inputs").reduction_config = debug.ReductionConfig()
    hook.set_mode(modes.PREDICT)
    hook.save_tensor("notes", ["é", "b"])
    estimator = toy.estimator(tmp_path / "run", 2)
    kernel = estimator.networks["net"].weights[1].numpy()
    estimator.train(toy.train_input, [hook], steps=1)
    list(estimator.predict(partial(toy.eval_input, 3), hooks=[hook]))
    trial = create_trial(tmp_path)
    (name,) = trial.tensor_names(collection="weights")
    tensor = trial.tensor(name)
    assert tensor.shape(0) == kernel.shape
    assert tensor.reduction_value(0, "mean", abs=True) == pytest.approx(np.abs(kernel).mean())
    assert tensor.reduction_value(0, "l2") == pytest.approx(np.linalg.norm(kernel))
    with pytest.raises(InputError, match="only abs_mean, l2, max of"):
        tensor.value(0)
    with pytest.raises(InputError, match="not saved at global step 7"):
        tensor.value(7)
    assert trial.tensor("default/notes").values(modes.PREDICT)[0].tolist() == ["é", "b"]
    assert trial.tensor("inputs/features").shape(0, modes.PREDICT) == (2, 4)
    debug.del_hook()
    assert debug.get_hook() is None


def test_a_trial_follows_the_run_and_ignores_a_half_written_step(tmp_path):
    seen = []

    class Reader:
        def begin(self, run):
            self.trial = create_trial(tmp_path / "trace")

        def after_step(self, report):
            seen.append(self.trial.steps())

    hook = EstimatorHook(tmp_path / "trace", save_config=EACH_STEP)
    toy.estimator(tmp_path / "run").train(toy.train_input, [hook, Reader()], steps=2)
    assert seen == [[0], [0, 1]]
    steps = tmp_path / "trace/steps"
    (steps / "000000002-train-2-worker_0.safetensors.tmp").write_bytes(b"half")
    (steps / "000000000-train-0-worker_0.safetensors").write_bytes(b"damaged")
    loss = create_trial(tmp_path / "trace").tensor_names(step=1, collection="losses")
    assert loss == ["losses/loss"]  # without opening step 0
    with pytest.raises(InputError, match="train-0-worker_0.safetensors: cannot be read"):
        create_trial(tmp_path / "trace").tensor_names()


@pytest.mark.slow
def test_a_resumed_run_leaves_the_trace_of_an_unbroken_one(tmp_path):
    def run(name, **more):
        settings = {"train_steps": 9, "steps_per_eval": 3, "debug_save_interval": 2}
        toy.run(tmp_path / name, debug_dir=tmp_path / name / "trace", **settings, **more)
        return create_trial(tmp_path / name / "trace")

    unbroken = run("a")
    run("b")
    for path in (tmp_path / "b").glob("checkpoints/ckpt-[69]*"):  # as a kill would have left it
        path.unlink()
    (tmp_path / "b").rename(tmp_path / "moved")
    resumed = run("moved")
    assert resumed.tensor("losses/loss").values() == unbroken.tensor("losses/loss").values()
    assert [each["global_step"] for each in resumed.evaluations()] == [3, 6, 9]

    before = fingerprint(tmp_path / "a/trace")
    with pytest.raises(InputError, match="holds the tensors of the run in"):
        toy.run(tmp_path / "c", debug_dir=tmp_path / "a/trace")
    assert fingerprint(tmp_path / "a/trace") == before and not (tmp_path / "c").exists()


def test_the_json_file_attaches_the_hook(tmp_path, monkeypatch):
    weights = {"save_steps": "1,2", "reductions": "abs_max"}
    content = {
        "LocalPath": str(tmp_path / "trace"),
        "S3OutputPath": "s3://bucket/tensors",
        "HookParameters": {"train.save_interval": "3", "eval.start_step": "9", "save_all": "False"},
        "CollectionConfigurations": [
            {"CollectionName": "weights", "CollectionParameters": weights},
            {"CollectionName": "mine", "CollectionParameters": {"include_regex": "labels"}},
            {"CollectionName": "biases", "CollectionParameters": {"start_step": "1"}},
        ],
    }
    (tmp_path / "hook.json").write_text(json.dumps(content), encoding="utf-8-sig")
    monkeypatch.setenv("SMDEBUG_CONFIG_FILE_PATH", str(tmp_path / "hook.json"))
    toy.estimator(tmp_path / "run").train(toy.train_input, steps=4)
    trial = create_trial(tmp_path / "trace")
    assert trial.tensor("losses/loss").steps() == [0, 3]
    assert trial.tensor(trial.tensor_names(collection="weights")[0]).steps() == [1, 2]
    assert trial.tensor("biases/net/sequential/dense/bias").steps() == [3]
    assert trial.collections()["mine"] == ["inputs/labels"]


def test_the_json_file_may_hold_all_that_smdebug_takes(tmp_path, log):
    shared = {"export_tensorboard": "True", "reductions": "l1_norm,abs_l2_norm,abs_max"}
    shared |= {"save_interval": 9, "global.save_interval": "4", "eval.save_interval": 7}
    content = {"LocalPath": str(tmp_path), "S3Path": "s3://bucket/a", "HookParameters": shared}
    content |= {"DebugHookSpecification": None, "export_tensorboard": False, "dry_run": False}
    (tmp_path / "hook.json").write_text(json.dumps(content))
    hook = EstimatorHook.create_from_json_file(tmp_path / "hook.json")
    hook.close()
    assert hook.reduction_config.names == ["l1", "abs_l2", "abs_max"]
    assert [hook.save_config.next_step(mode, 1) for mode in ("train", "eval", "infer")] == [4, 7, 4]
    assert log.text.count("has no effect") == 1 and "export_tensorboard has no" in log.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"HookParameters": {"save_intervall": "3"}}, "did you mean 'save_interval'"),
        ({"HookParameters": {"save_interval": "often"}}, "save_interval: Input should be"),
        ({"HookParameters": {"eval.save_interval": "0"}}, "save_interval must be"),
        ({"HookParameters": {"include_regex": "("}}, "not a regular expression"),
        ({"CollectionConfigurations": [{"CollectionName": "weight"}]}, "did you mean 'weights'"),
        ([], "the top level"),
    ],
)
def test_a_bad_json_file_is_named(tmp_path, content, message):
    (tmp_path / "hook.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"hook.json: .*{message}"):
        EstimatorHook.create_from_json_file(tmp_path / "hook.json")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"debug_rules": "all"}, "needs debug_dir"),
        ({"debug_dir": "x", "debug_action": "stop"}, "needs debug_rules"),
        ({"debug_dir": "x", "debug_rules": "overfits"}, "did you mean 'overfit'"),
        ({"debug_dir": "x", "debug_collections": "gradient"}, "did you mean 'gradients'"),
    ],
)
def test_bad_flags_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        toy.run(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_stored_trace_opens_and_a_newer_one_is_refused(tmp_path):
    trial = create_trial(ROOT / "tests/stored/trace_1")
    assert trial.steps() == [0, 1, 2] and len(trial.evaluations()) == 1
    name = "net/sequential/dense/kernel"
    kernel = trial.tensor(f"weights/{name}").values()
    step = 0.1 * trial.tensor(f"gradients/{name}").value(0)
    np.testing.assert_allclose(kernel[1], kernel[0] - step, atol=1e-6)
    (tmp_path / "trace.json").write_text('{"format_version": 2, "evaluations": []}')
    with pytest.raises(InputError, match="has format 2"):
        create_trial(tmp_path)
