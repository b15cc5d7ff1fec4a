"""A step must mean the same on any number of replicas, in any number of parts, in any precision."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.utils import EstimatorSpec, InputError, ModeKeys, Subset, Weighted, model
from official.utils.training.devices.strategy import use_logical_cpus
from tests import toy


def trained(folder, replicas=1, steps=4, fn=toy.model_fn, input_fn=toy.train_input, **params):
    return toy.estimator(folder, replicas, fn, **params).train(input_fn, steps=steps)


def local_values(estimator, variable):
    return [
        each.numpy() for each in estimator.cluster.strategy.experimental_local_results(variable)
    ]


def constant_batches(*values):
    return lambda: tf.data.Dataset.from_tensors(tf.constant(values, tf.float32)[:, None]).repeat()


def one_weight(optimizer, loss=lambda y, x: y):
    """y = w * x from w = 0, so that an example's gradient is its x."""

    def networks(_):
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="float32")
        return {"net": keras.Sequential([keras.Input((1,)), dense])}

    @model(networks, lambda _: {"net": optimizer()}, settings=toy.ToySettings)
    def model_fn(features, labels, mode, params, networks):
        return EstimatorSpec(mode, losses={"net": loss(networks["net"](features)[:, 0], features)})

    return model_fn


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return toy.weights(trained(tmp_path_factory.mktemp("reference"), clip=0.1))


@pytest.mark.parametrize(
    "options",
    [
        {"replicas": 2},
        {"replicas": 4},
        {"replicas": 2, "xla": True},
        {"xla": True},
        {"gradient_accumulation_steps": 4},
        {"replicas": 2, "gradient_accumulation_steps": 2, "iterations_per_loop": 3},
        {"replicas": 2, "loss_scale": 1024},
    ],
    ids=str,
)
@pytest.mark.slow
def test_weights_agree_with_one_replica_under_decay_and_clipping(tmp_path, reference, options):
    weights = toy.weights(trained(tmp_path, clip=0.1, **options))
    np.testing.assert_allclose(weights, reference, atol=1e-5)


def test_gradients_are_averaged_over_the_global_batch(tmp_path):
    fn = one_weight(lambda: keras.optimizers.SGD(1.0))
    estimator = trained(tmp_path, 2, 1, fn, constant_batches(1, 2, 4, 5))
    assert toy.weights(estimator) == pytest.approx([-3])


def test_clipping_applies_to_the_summed_gradient(tmp_path):
    fn = one_weight(lambda: keras.optimizers.SGD(1.0, global_clipnorm=1.0))
    assert toy.weights(trained(tmp_path, 2, 1, fn, constant_batches(6, 6))) == pytest.approx([-1])


@pytest.mark.parametrize(("replicas", "parts"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_weighted_losses_are_divided_by_the_global_weight(tmp_path, replicas, parts):
    fn = one_weight(lambda: keras.optimizers.SGD(1.0), lambda y, x: [Weighted(y, x[:, 0]), y])
    batches = constant_batches(1, 2, 3, 10)
    estimator = trained(tmp_path, replicas, 1, fn, batches, gradient_accumulation_steps=parts)
    assert toy.weights(estimator) == pytest.approx([-(114 / 16 + 4)])


@pytest.mark.slow
def test_weighing_a_loss_leaves_batch_norm_and_dropout_alone(tmp_path):
    @toy.model_fn.wrap
    def weighted(features, labels, mode, params, networks):
        loss, l2 = toy.model_fn(features, labels, mode, params, networks).terms("net")
        return EstimatorSpec(mode, losses={"net": [Weighted(loss, tf.ones_like(loss)), l2]})

    options = {"batch_norm": True, "dropout": 0.3}
    plain = trained(tmp_path / "plain", 2, **options)
    other = trained(tmp_path / "weighted", 2, fn=weighted, **options)
    np.testing.assert_allclose(toy.weights(other), toy.weights(plain), atol=1e-6)


def test_replicas_and_steps_draw_their_own_dropout_masks(tmp_path):
    masks = []

    @toy.model_fn.wrap
    def recording(features, labels, mode, params, networks):
        dropped = networks["net"].layers[-2](tf.ones([64]), training=True)
        tf.numpy_function(lambda mask: masks.append(mask.tobytes()), [dropped], [])
        return toy.model_fn(features, labels, mode, params, networks)

    trained(tmp_path, 2, 3, recording, dropout=0.5)
    assert len(masks) == len(set(masks)) == 6


def test_batch_norm_statistics_stay_equal_across_replicas(tmp_path):
    estimator = trained(tmp_path, 2, batch_norm=True)
    assert len(estimator.state.statistics) == 2
    for variable in estimator.state.statistics:
        first, second = local_values(estimator, variable.value)
        assert np.array_equal(first, second)
        assert first.std() > 0


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.slow
def test_synchronized_batch_norm_makes_two_replicas_equal_one(tmp_path, parts):
    options = {"batch_norm": True, "gradient_accumulation_steps": parts}
    one = toy.weights(trained(tmp_path / "1", 1, **options))
    plain = toy.weights(trained(tmp_path / "2", 2, **options))
    synced = trained(tmp_path / "3", 2, sync_batch_norm=True, **options)
    np.testing.assert_allclose(toy.weights(synced), one, atol=1e-5)
    assert np.abs(plain - one).max() > 1e-3


def test_xla_refuses_synchronized_batch_norm(tmp_path):
    with pytest.raises(InputError, match="xla cannot compile"):
        toy.estimator(tmp_path, xla=True, sync_batch_norm=True)


def test_a_batch_too_small_for_the_replicas_stays_finite(tmp_path):
    def batches():
        return tf.data.Dataset.from_tensor_slices(toy.examples(17)).batch(16)

    estimator = toy.estimator(tmp_path, 2, batch_norm=True).train(batches)
    assert estimator.state.step == 2
    assert np.isfinite(toy.weights(estimator)).all()


@pytest.mark.parametrize(
    ("dtype", "replicas", "options"),
    [
        ("fp16", 1, {}),
        ("fp16", 2, {"sync_batch_norm": True}),
        ("fp16", 2, {"xla": True}),
        ("bf16", 2, {}),
    ],
)
@pytest.mark.slow
def test_mixed_precision_trains(tmp_path, dtype, replicas, options):
    estimator = trained(tmp_path, replicas, 30, dtype=dtype, batch_norm=True, **options)
    compute = estimator.networks["net"].layers[0].compute_dtype
    assert compute == {"fp16": "float16", "bf16": "bfloat16"}[dtype]
    assert keras.config.dtype_policy().name == "float32"
    assert estimator.evaluate(toy.eval_input)["accuracy"] > 0.7


def test_overflow_on_the_second_replica_skips_the_update_but_counts_the_step(tmp_path):
    fn = one_weight(lambda: keras.optimizers.SGD(1.0))
    estimator = trained(tmp_path, 2, 1, fn, constant_batches(1, 1e38), dtype="fp16")
    optimizer = estimator.state.updates[0].optimizer
    assert toy.weights(estimator) == [0]
    assert local_values(estimator, optimizer.dynamic_scale.value) == [64, 64]
    assert (optimizer.iterations.numpy(), estimator.state.step) == (0, 1)


def test_weight_averaging_is_what_evaluation_and_the_digest_see(tmp_path):
    fn = one_weight(lambda: keras.optimizers.SGD(1.0))
    estimator = trained(tmp_path, 2, 3, fn, constant_batches(1, 1), ema_decay=0.25)
    average = 0.0
    for step, decay in ((1, 2 / 11), (2, 0.25), (3, 0.25)):
        average = decay * average + (1 - decay) * -step
    assert toy.weights(estimator) == pytest.approx([-3])
    without = toy.estimator(tmp_path, fn=fn)
    assert without.evaluate(constant_batches(1), steps=1)["loss"] == pytest.approx(average)
    assert without.state.weights_sha256() == estimator.state.weights_sha256()


def test_optimizers_may_share_a_loss_and_own_parts_of_a_network(tmp_path):
    def optimizers(_):
        kernels = Subset(keras.optimizers.SGD(0.1), lambda each: each.shape == (4, 8))
        return {"net": [kernels, Subset(keras.optimizers.Adam(), lambda each: each.name == "bias")]}

    estimator = toy.estimator(tmp_path, fn=toy.model_fn.with_optimizers(optimizers))
    estimator.networks["net"].layers[-1].kernel.trainable = False
    before = [each.numpy() for each in estimator.networks["net"].weights]
    estimator.train(toy.train_input, steps=2)
    after = [each.numpy() for each in estimator.networks["net"].weights]
    assert [not np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [
        True,
        False,
        True,
    ]


def test_one_backward_pass_serves_optimizers_whose_loss_scales_differ(tmp_path):
    def optimizers(_):
        first, second = (keras.optimizers.SGD(0.1, loss_scale_factor=each) for each in (64.0, 4.0))
        is_first = lambda each: each.shape == (4, 8)  # noqa: E731
        return {"net": [Subset(first, is_first), Subset(second, lambda each: not is_first(each))]}

    split = trained(tmp_path / "a", fn=toy.model_fn.with_optimizers(optimizers))
    whole = toy.model_fn.with_optimizers(lambda _: {"net": keras.optimizers.SGD(0.1)})
    np.testing.assert_allclose(toy.weights(split), toy.weights(trained(tmp_path / "b", fn=whole)))
    graph = split.train_step._traced.graph
    assert sum(op.type == "TanhGrad" for op in graph.get_operations()) == 1


def test_keras_own_accumulation_is_refused(tmp_path):
    fn = one_weight(lambda: keras.optimizers.SGD(1.0, gradient_accumulation_steps=2))
    with pytest.raises(InputError, match="gradient_accumulation_steps on the run"):
        toy.estimator(tmp_path, fn=fn)


def test_a_scalar_metric_is_refused(tmp_path):
    @toy.model_fn.wrap
    def scalar(features, labels, mode, params, networks):
        spec = toy.model_fn(features, labels, ModeKeys.EVAL, params, networks)
        return EstimatorSpec(mode, losses=spec.losses, metrics={"mean": spec.loss})

    with pytest.raises(InputError, match="'mean' is a scalar"):
        trained(tmp_path, fn=scalar)


def test_more_cpu_replicas_than_were_set_up_is_an_error():
    tf.constant(0)
    with pytest.raises(InputError, match="before TensorFlow runs"):
        use_logical_cpus(5)
