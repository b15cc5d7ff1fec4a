"""A model_fn's mistakes are named when it is traced, and a reduced loss is taken apart."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.utils import Estimator, EstimatorSpec, InputError, RunConfig, model
from tests import toy

v1 = tf.compat.v1


def line(**options):
    return keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="line", **options)


def estimator(folder, loss, *, layer=line, replicas=1, metrics=None, **config):
    """`loss(outputs, labels, network)` for y = w * x, under SGD at a rate of 0.1."""

    def networks(params):
        return {"net": keras.Sequential([keras.Input((1,)), layer()])}

    @model(networks, lambda params: {"net": keras.optimizers.SGD(0.1)})
    def model_fn(features, labels, mode, params, networks):
        outputs = networks["net"](features)
        if labels is None:
            return EstimatorSpec(mode, {"y": outputs})
        scores = {"score": metrics(outputs, labels)} if metrics else {}
        return EstimatorSpec(mode, {}, {"net": loss(outputs, labels, networks["net"])}, scores)

    return Estimator(model_fn, folder, RunConfig(train_distribute=toy.mirrored(replicas), **config))


def data(count=7, drop_remainder=False):
    """x is 1, and y counts from 1."""
    both = tf.ones([count, 1]), tf.range(1.0, count + 1)
    return lambda: tf.data.Dataset.from_tensor_slices(both).batch(4, drop_remainder)


def errors(outputs, labels, network=None):
    return tf.square(outputs[:, 0] - labels)


def slope(trained):
    return trained.networks["net"].get_weights()[0].item()


def warnings_in(log):
    return [
        each.message
        for each in log.records
        if each.levelname == "WARNING" and "official" in each.name
    ]


@pytest.mark.parametrize("drop_remainder", [False, True])
@pytest.mark.parametrize(
    "mistake",
    [
        {"loss": lambda outputs, labels, _: tf.square(outputs - labels)},
        {"loss": lambda outputs, labels, _: tf.reduce_mean(tf.abs(2 * labels - outputs))},
        {"loss": lambda outputs, labels, _: tf.square(outputs[:, :1] - labels)},
        {"loss": errors, "metrics": lambda outputs, labels: tf.equal(outputs, labels)},
    ],
    ids=["loss", "reduced", "sliced", "metric"],
)
def test_a_broadcast_is_refused_with_its_shapes(tmp_path, mistake, drop_remainder):
    trainer, rows = estimator(tmp_path, **mistake), 4 if drop_remainder else None
    for _ in range(2):
        with pytest.raises(InputError, match=rf"shapes \({rows}, 1\) and \({rows},\).*tf.squeeze"):
            trainer.train(data(8, drop_remainder))


@pytest.mark.parametrize(
    "loss",
    [
        lambda outputs, labels, _: tf.square(outputs[:, 0][:, None] - labels),
        lambda outputs, labels, _: tf.square(outputs * tf.ones([4]) - labels[:, None]),
        lambda outputs, labels, _: errors(outputs, labels)[:, None] * tf.sign(labels)[:, None],
        lambda *given: tf.custom_gradient(lambda x: (x, lambda slope: slope))(errors(*given)),
    ],
    ids=["all pairs on purpose", "tokens", "weights", "custom gradient"],
)
def test_right_losses_get_no_warning(tmp_path, log, loss):
    assert slope(estimator(tmp_path, loss).train(data(8, True))) > 0
    assert warnings_in(log) == []


@pytest.mark.parametrize(
    "loss",
    [
        lambda *given: tf.reduce_mean(errors(*given)),
        lambda outputs, labels, _: (
            2 * tf.reduce_mean(tf.square(tf.squeeze(outputs) - labels))
            - tf.reduce_mean(errors(outputs, labels))
        ),
        lambda *given: tf.reduce_sum(errors(*given)) / tf.cast(tf.size(given[1]), tf.float32),
        lambda *given: tf.nn.compute_average_loss(errors(*given)),
        lambda outputs, labels, _: keras.losses.MeanSquaredError()(labels, outputs),
    ],
    ids=["mean", "difference of unknown rank", "sum over count", "compute_average_loss", "keras"],
)
def test_a_mean_over_the_batch_counts_no_padding(tmp_path, log, loss):
    trainer = estimator(tmp_path, loss, replicas=2)
    assert trainer.evaluate(data())["loss"] == pytest.approx(20)
    log.clear()
    assert slope(trainer.train(data())) == pytest.approx(1.6)
    assert warnings_in(log) == []


@pytest.mark.parametrize("parts", [{"replicas": 2}, {"gradient_accumulation_steps": 2}], ids=str)
def test_a_sum_over_the_batch_is_that_of_all_parts(tmp_path, parts):
    trainer = estimator(tmp_path, lambda *given: tf.reduce_sum(errors(*given)), **parts)
    assert trainer.evaluate(data(4, True))["loss"] == pytest.approx(30)
    assert slope(trainer.train(data(4, True))) == pytest.approx(2)


def gathered_pairs(outputs, labels, network):
    keys = tf.distribute.get_replica_context().all_gather(labels[:, None], axis=0)
    return -tf.reduce_mean(outputs @ tf.transpose(keys), 1)


def test_gathering_from_replicas_is_refused_under_xla(tmp_path):
    with pytest.raises(InputError, match="as all_gather does. That cannot be done with xla"):
        estimator(tmp_path, gathered_pairs, replicas=2, xla=True).train(data(4, True))


@pytest.mark.parametrize("steps", [1, 2])
def test_pairs_gathered_from_all_replicas_are_named_only_with_accumulation(tmp_path, log, steps):
    trainer = estimator(tmp_path, gathered_pairs, replicas=2, gradient_accumulation_steps=steps)
    assert slope(trainer.train(data(4, True))) == pytest.approx(0.25)
    assert ["pairs" in each for each in warnings_in(log)] == [True] * (steps - 1)


@pytest.mark.parametrize(
    ("loss", "warning"),
    [
        (lambda *given: tf.reduce_sum(tf.stack([errors(*given)] * 2, 1)) / 4, "is divided by 4"),
        (lambda outputs, labels, _: errors(outputs @ tf.transpose(outputs + 1), labels), "pairs"),
    ],
    ids=["a number that may be a size", "pairs"],
)
def test_a_loss_that_may_depend_on_the_replicas_is_named(tmp_path, log, loss, warning):
    estimator(tmp_path, loss, replicas=2).train(data(4, True))
    assert [warning in each for each in warnings_in(log)] == [True]


def test_a_reduced_loss_that_cannot_be_taken_apart_is_named(tmp_path, log):
    estimator(tmp_path, lambda *given: tf.sqrt(tf.reduce_mean(errors(*given)))).train(data())
    (warning,) = warnings_in(log)
    assert "already reduced over the batch, and then goes through Sqrt" in warning


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("kernel_regularizer", "regularizer of sequential.*/line/kernel"),
        ("activity_regularizer", "layer 'line'"),
    ],
)
def test_a_layers_loss_that_is_left_out_is_named(tmp_path, log, option, named):
    def layer():
        return line(**{option: keras.regularizers.L2(1.0)})

    def listed(outputs, labels, network):
        return [errors(outputs, labels), *network.losses]

    assert slope(estimator(tmp_path / "a", listed, layer=layer).train(data())) == pytest.approx(1.5)
    assert warnings_in(log) == []
    estimator(tmp_path / "b", errors, layer=layer).train(data())
    with pytest.raises(InputError, match=rf"{named}.*\[loss, \*networks\['net'\].losses\]"):
        raise InputError(*warnings_in(log))


def test_a_variable_that_the_model_fn_creates_is_refused(tmp_path):
    def loss(outputs, labels, network):
        return errors(outputs + v1.get_variable("b", []), labels)

    with pytest.raises(InputError, match="creates the variable 'b'.*add_weight"):
        estimator(tmp_path, loss).train(data())


def test_a_weight_that_is_built_too_late_is_refused(tmp_path):
    def loss(outputs, labels, network):
        return errors(network.layers[0].late(outputs), labels)

    def layer():
        (built := line()).late = keras.layers.Dense(1)
        return built

    with pytest.raises(InputError, match="neither trained nor saved"):
        estimator(tmp_path, loss, layer=layer).train(data())


def test_a_variable_outside_the_networks_is_named(tmp_path, log):
    outside = tf.Variable(0.0, name="outside")
    estimator(tmp_path, lambda outputs, labels, _: errors(outputs + outside, labels)).train(data())
    assert "'outside:0', which is not a weight of any network" in warnings_in(log)[0]


@pytest.mark.parametrize("read", [v1.train.get_global_step, v1.train.get_or_create_global_step])
def test_the_global_step_is_the_runs(tmp_path, read):
    def steps(outputs, labels):
        return tf.cast(read(), tf.float32) + 0 * labels

    class Watcher(list):
        def after_step(self, report):
            self.append(float(report.values["score"]))

    trainer = estimator(tmp_path, errors, metrics=steps, replicas=2)
    trainer.train(data(12), [seen := Watcher()])
    assert (seen, trainer.evaluate(data())["score"]) == ([0, 1, 2], 3)
    assert v1.train.get_global_step() is None


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        (lambda loss: v1.trainable_variables(), "Write networks[NAME].trainable_variables"),
        (lambda loss: v1.losses.get_regularization_loss(), "*networks[NAME].losses"),
        (lambda loss: v1.add_to_collection("losses", 2 * loss), "which nothing reads"),
    ],
    ids=["variables", "regularization", "adding"],
)
def test_collections_are_named(tmp_path, log, habit, message):
    def loss(*given):
        habit(values := errors(*given))
        return values

    estimator(tmp_path, loss).train(data())
    assert [message in each for each in warnings_in(log)] == [True]


def test_a_normalization_that_is_adapted_late_counts_everywhere(tmp_path):
    def layer():
        return keras.Sequential([keras.layers.Normalization(), line()])

    def predicted(trainer):
        return next(trainer.predict(lambda: tf.data.Dataset.from_tensors([[110.0]])))["y"].item()

    x = np.array([[90.0], [110.0]] * 2, np.float32)
    trainer = estimator(tmp_path / "run", errors, layer=layer)
    trainer.evaluate(lambda: tf.data.Dataset.from_tensors((x, x[:, 0])))  # traces the old moments
    trainer.networks["net"].layers[0].layers[0].adapt(x)
    trainer.train(lambda: tf.data.Dataset.from_tensors((x, 0.3 * (x[:, 0] - 100))).repeat(60))
    export = tf.saved_model.load(trainer.export_saved_model(tmp_path / "export"))
    fresh = estimator(tmp_path / "run", errors, layer=layer)
    warm = Estimator(fresh.model_fn, tmp_path / "warm", warm_start_from=tmp_path / "run")
    found = [*map(predicted, (trainer, fresh, warm)), export.predict([[110.0]])["y"].numpy().item()]
    assert found == pytest.approx([3] * 4, abs=1e-4)
