"""What research code does in a model_fn gives the right value, or a helpful refusal."""

import dataclasses
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from official.utils import EstimatorSpec, Every, InputError, ModeKeys, Subset, Weighted, model
from official.utils.check import checks
from official.utils.check.subject import Subject
from tests import toy
from tests.helpers import sampled

SGD = keras.optimizers.SGD
PARTS = {"replicas": 2, "gradient_accumulation_steps": 2, "iterations_per_loop": 2}


def dense():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])


def model_of(body, optimizers=lambda: {"net": SGD(0.1)}, teacher=dense):
    """`body(errors, networks)` gives the fields of the spec that differ from the usual."""

    def networks(params):
        return {"net": dense(), "teacher": teacher()}

    @model(networks, lambda params: optimizers(), settings=toy.ToySettings)
    def model_fn(features, labels, mode, params, networks):
        errors = tf.square(networks["net"](features) - networks["teacher"](features, training=True))
        usual = {"predictions": {"errors": errors}, "losses": {"net": errors}}
        return EstimatorSpec(mode, **usual | (body(errors, networks) or {}))

    return model_fn


class Values(list):
    def after_step(self, report):
        self.append(report.values)


def trained(folder, fn, steps=1, input_fn=toy.train_input, **params):
    estimator = toy.estimator(folder, fn=fn, **params)
    return estimator.train(input_fn, [values := Values()], steps=steps), values


class Noise(keras.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator()

    def call(self, inputs):
        return keras.random.normal(tf.shape(inputs), seed=self.seeds) + keras.random.normal([4])


NOISY = model_of(lambda *_: None, teacher=lambda: keras.Sequential([keras.Input((4,)), Noise()]))


def test_random_numbers_repeat_in_evaluation_and_prediction_and_after_a_resume(tmp_path):
    def same_batches():
        return tf.data.Dataset.from_tensors(tf.zeros([2, 4])).repeat(2)

    def results(estimator):
        errors = [each["errors"].tolist() for each in estimator.predict(same_batches)]
        return estimator.evaluate(toy.eval_input), errors

    first, _ = trained(tmp_path / "a", NOISY, replicas=2)
    score, errors = results(first)
    assert len(np.unique(errors, axis=0)) == 4  # other noise in each batch, and on each replica
    assert results(first) == (score, errors)
    resumed, _ = trained(tmp_path / "a", NOISY, replicas=2)
    unbroken = toy.estimator(tmp_path / "b", 2, NOISY).train(toy.train_input, steps=2)
    assert results(resumed) == results(unbroken)


@pytest.mark.slow
def test_a_model_that_draws_random_numbers_is_exported_and_fails_no_check(tmp_path):
    experiment = dataclasses.replace(toy.plan(toy.ToySettings()), model_fn=NOISY)
    subject = Subject(experiment, str(tmp_path))
    assert checks.evaluation_counts_everything(subject) == "50 examples"
    with pytest.raises(checks.Inapplicable, match="random"):
        checks.export_equals_predict(subject)
    export = tf.saved_model.load(subject.trained.export_saved_model(tmp_path / "export"))
    assert np.any(export.predict([[0.0] * 4])["errors"] != export.predict([[0.0] * 4])["errors"])


def in_a_loop(function):
    def body(count):
        function()
        return [count + 1]

    tf.while_loop(lambda count: count < 2, body, [0])


def follow(networks):
    momentum = 0.5 + 0.1 * tf.cast(tf.compat.v1.train.get_global_step(), tf.float32)
    for own, other in zip(networks["teacher"].weights, networks["net"].weights, strict=True):
        own.assign(momentum * own + (1 - momentum) * other)


def frozen():
    (network := dense()).trainable = False
    return network


def capturing(errors, networks):
    return {"after_update": lambda: networks["teacher"].weights[1].assign(errors[0])}


STRAY_SEEDS, GENERATOR = keras.random.SeedGenerator(1), tf.random.Generator.from_seed(1)
REFUSED = {
    "tf.random": (lambda e, n: {"losses": {"net": tf.nn.dropout(e, 0.5)}}, "keras.random.dropout"),
    "in a loop": (lambda e, n: in_a_loop(lambda: tf.random.normal([])), "RandomStandardNormal"),
    "Generator": (lambda e, n: {"scalars": {"x": GENERATOR.normal([])}}, "tf.random .Rng"),
    "stray seeds": (lambda e, n: {"scalars": {"x": STRAY_SEEDS.next()[0]}}, "no layer holds"),
    "teacher": (lambda e, n: follow(n), "assigns the weight .*kernel.*after_update=FUNCTION"),
    "student": (lambda e, n: in_a_loop(lambda: n["net"].weights[1].assign_add([1.0] * 4)), "bias"),
    "captured": (capturing, "after_update uses a tensor of the model_fn"),
    "vector": (lambda e, n: {"scalars": {"x": e[0]}}, r"scalars\['x'\] has the shape \(4,\)"),
    "name": (lambda e, n: {"scalars": {"loss": 1.0}}, "rename it"),
    "metric": (lambda e, n: {"metrics": {"x": 1.0}}, "scalars={'x': VALUE}"),
    "then": (lambda e, n: {"losses": {"net": Weighted(e, 1.0, tf.exp)}}, "only for a metric"),
}


@pytest.mark.parametrize(
    ("mistake", "params"),
    [*((each, {}) for each in REFUSED), ("teacher", PARTS), ("captured", PARTS)],
)
def test_a_mistake_is_refused_with_the_line_to_write(tmp_path, mistake, params):
    body, message = REFUSED[mistake]
    with pytest.raises(InputError, match=message):
        trained(tmp_path, model_of(body, teacher=frozen), **params)


def test_spectral_normalization_may_rescale_its_own_kernel(tmp_path):
    def teacher():
        layer = keras.layers.SpectralNormalization(keras.layers.Dense(4))
        return keras.Sequential([keras.Input((4,)), layer])

    before = toy.weights(
        estimator := toy.estimator(tmp_path, fn=model_of(lambda *_: None, teacher=teacher))
    )
    assert np.all(toy.weights(estimator.train(toy.train_input, steps=1))[-20:-4] != before[-20:-4])


def halves(make, other="bias"):
    selects = (lambda each: each.name == "kernel", lambda each: each.name == other)
    return {"net": [Subset(make(), select) for select in selects]}


@pytest.mark.parametrize(
    ("optimizers", "message"),
    [
        (lambda: {"net": halves(SGD)["net"][0]}, "no Subset .*bias.*trainable = False"),
        (lambda: halves(SGD, "kernel"), "several optimizers .*kernel"),
    ],
)
def test_each_variable_needs_exactly_one_subset(tmp_path, optimizers, message):
    with pytest.raises(InputError, match=message):
        trained(tmp_path, model_of(lambda *_: None, optimizers))


@pytest.mark.parametrize(
    "params", sampled([{"loss_scale": 1024}, {"replicas": 2}], "loss_scale"), ids=str
)
def test_subsets_are_clipped_together_and_the_norm_is_that_before(tmp_path, params):
    def step(name, **options):
        fn = model_of(lambda *_: None, lambda: halves(partial(SGD, 1.0, **options)))
        before = toy.weights(estimator := toy.estimator(tmp_path / name, fn=fn, **params))
        estimator.train(toy.train_input, [values := Values()], steps=1)
        return toy.weights(estimator) - before, values[0]

    (whole, _), (clipped, values) = step("a"), step("b", global_clipnorm=0.01)
    norm = np.linalg.norm(whole)
    np.testing.assert_allclose(clipped, whole * 0.01 / norm, atol=1e-7)
    assert values["gradient_norm"] == pytest.approx(norm, rel=1e-5)
    assert values["learning_rate"] == values["learning_rate_2"] == 1


def test_the_norm_of_a_sparse_gradient_adds_up_repeated_rows(tmp_path):
    before = toy.weights(estimator := toy.estimator(tmp_path, embedded=True))
    estimator.train(toy.train_input, [values := Values()], steps=1)
    moved = np.linalg.norm(toy.weights(estimator) - before)
    assert values[0]["gradient_norm"] == pytest.approx(moved / 0.1, rel=1e-4)


def test_a_shared_loss_counts_once_and_a_resting_network_keeps_its_norm(tmp_path):
    def body(errors, networks):
        loss = tf.reduce_mean(errors)
        return {"losses": {"net": [loss, 0.5], "teacher": loss}, "metrics": {"error": errors}}

    fn = model_of(body, lambda: {"net": SGD(0.1), "teacher": Every(2, SGD(0.2))})
    estimator, (first, second) = trained(tmp_path, fn, 2)
    spec = fn(tf.ones([2, 4]), None, ModeKeys.EVAL)
    for values in (first, estimator.evaluate(toy.eval_input), spec.eval_metric_ops):
        assert float(values.get("loss", spec.loss)) == pytest.approx(float(values["error"]) + 0.5)
    assert first["teacher_gradient_norm"] == second["teacher_gradient_norm"] > 0
    assert first["net_gradient_norm"] != second["net_gradient_norm"]


def test_a_weight_that_is_tied_between_networks_with_one_loss_takes_one_step(tmp_path):
    def tied(optimizers):
        def networks(params):
            shared, last = dense(), keras.layers.Dense(4, name="last")
            return {"net": shared, "head": keras.Sequential([shared, last])}

        @model(networks, lambda params: optimizers(), settings=toy.ToySettings)
        def model_fn(features, labels, mode, params, networks):
            errors = tf.square(networks["head"](features) - 1)
            return EstimatorSpec(mode, {"errors": errors}, dict.fromkeys(networks, errors))

        return model_fn

    with pytest.raises(InputError, match="'net' and 'head' share .* would train twice"):
        trained(tmp_path / "twice", tied(lambda: {"net": SGD(0.1), "head": SGD(0.1)}))
    whole, _ = trained(tmp_path / "whole", tied(lambda: {"head": SGD(0.1)}))
    own = Subset(SGD(0.1), lambda variable: "last" in variable.path)
    parts, _ = trained(tmp_path / "parts", tied(lambda: {"net": SGD(0.1), "head": own}))
    both = (each.networks["head"].get_weights() for each in (parts, whole))
    for found, expected in zip(*both, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_scalars_are_logged_and_a_perplexity_is_that_of_all_tokens(tmp_path):
    def body(errors, networks):
        weights = tf.cast(errors > 0.3, tf.float32)
        metrics = {"perplexity": Weighted(errors, weights, then=tf.exp)}
        scalars = {"temperature": 1 + tf.compat.v1.train.get_global_step(), "fixed": 0.25}
        return {
            "losses": {"net": Weighted(errors, weights)},
            "metrics": metrics,
            "scalars": scalars,
        }

    estimator, values = trained(tmp_path, model_of(body), 2, **PARTS)
    values.append(estimator.evaluate(toy.eval_input))
    assert [(each["temperature"], each["fixed"]) for each in values] == [
        (n, 0.25) for n in (1, 2, 3)
    ]
    for each in values:
        assert each["perplexity"] == pytest.approx(np.exp(each["loss"]), rel=1e-5)


TAUGHT = model_of(lambda errors, networks: {"after_update": partial(follow, networks)})


@pytest.fixture(scope="module")
def taught_by_hand(tmp_path_factory):
    estimator = toy.estimator(tmp_path_factory.mktemp("by_hand"), fn=TAUGHT)
    student, teacher = (estimator.networks[name] for name in ("net", "teacher"))
    for step, (features, _) in enumerate(toy.train_input().take(3)):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(student(features) - teacher(features)))
        gradients = tape.gradient(loss, student.weights)
        for own, other, gradient in zip(teacher.weights, student.weights, gradients, strict=True):
            other.assign_sub(0.1 * gradient)
            own.assign_add((0.5 - 0.1 * step) * (other - own))
    return toy.weights(estimator)


@pytest.mark.parametrize(
    "params",
    [{}, {"gradient_accumulation_steps": 4, "xla": True}, PARTS, PARTS | {"run_eagerly": True}],
    ids=str,
)
def test_a_teacher_follows_each_step_once_also_after_a_resume(tmp_path, taught_by_hand, params):
    for steps in (1, 2):
        estimator = toy.estimator(tmp_path, fn=TAUGHT, **params).train(toy.train_input, steps=steps)
    np.testing.assert_allclose(toy.weights(estimator), taught_by_hand, atol=1e-6)
    assert tf.compat.v1.train.get_global_step() is None


def test_a_teacher_stays_when_loss_scaling_skips_the_step(tmp_path):
    def body(errors, networks):
        return {"losses": {"net": 1e30 * errors}, "after_update": partial(follow, networks)}

    before = toy.weights(estimator := toy.estimator(tmp_path, 2, model_of(body), loss_scale=1e30))
    estimator.train(toy.train_input, [values := Values()], steps=1)
    np.testing.assert_array_equal(toy.weights(estimator), before)
    assert values[0]["gradient_norm"] == 0


def test_the_replicas_agree_on_a_teachers_statistics(tmp_path):
    def teacher():
        return keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()])

    estimator, _ = trained(tmp_path, model_of(lambda *_: None, teacher=teacher), replicas=2)
    first, second = estimator.networks["teacher"].layers[0].moving_mean.value.values
    assert np.any(first) and np.array_equal(first, second)


def summaries(errors, networks):
    tf.summary.scalar("new", 2.0)
    tf.summary.histogram("errors", errors)
    tf.compat.v1.summary.scalar("old", 3.0)


def steps_of(folder, tag):
    events = [e for path in folder.glob("events.*") for e in EventFileLoader(str(path)).Load()]
    return sorted(e.step for e in events for value in e.summary.value if value.tag == tag)


@pytest.mark.parametrize("params", [PARTS, {"run_eagerly": True}], ids=str)
def test_summaries_reach_tensorboard_once_for_each_due_step(tmp_path, params):
    estimator, _ = trained(tmp_path, model_of(summaries), 5, save_summary_steps=2, **params)
    estimator.evaluate(toy.eval_input, eval_sets={"other": toy.eval_input})
    for tag in ("new", "errors", "old"):
        assert steps_of(tmp_path / "eval/sets/other", tag) == [5]
        assert (steps_of(tmp_path, tag), steps_of(tmp_path / "eval", tag)) == ([1, 2, 4], [5])


def test_xla_says_that_it_leaves_summaries_out(tmp_path, log):
    trained(tmp_path, model_of(summaries), xla=True)
    assert log.text.count("XLA cannot run the model_fn's tf.summary") == 1


@pytest.mark.parametrize("by_setting", [pytest.param(True, marks=pytest.mark.exhaustive), False])
def test_an_eager_run_shows_values_and_gives_the_traced_results(tmp_path, by_setting):
    @toy.model_fn.wrap
    def peeking(features, labels, mode, *rest):
        seen.append((mode, features.numpy()))
        return toy.model_fn(features, labels, mode, *rest)

    def results(folder, **params):
        estimator = toy.estimator(folder, dropout=0.5, **options, **params)
        scores = estimator.train(toy.train_input, steps=3).evaluate(toy.eval_input)
        first = next(estimator.predict(toy.eval_input))["probabilities"]
        return np.concatenate([toy.weights(estimator), [scores["loss"]], first])

    seen, options = [], toy.EVERY_OPTION if by_setting else {"embedded": True}
    tf.config.run_functions_eagerly(not by_setting)
    try:
        eager = results(tmp_path / "eager", fn=peeking, run_eagerly=by_setting)
        assert tf.config.functions_run_eagerly() != by_setting
    finally:
        tf.config.run_functions_eagerly(False)
    assert {mode for mode, _ in seen} == {*ModeKeys}
    np.testing.assert_allclose(eager, results(tmp_path / "traced"), atol=1e-5)
