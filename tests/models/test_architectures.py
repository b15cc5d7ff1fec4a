import keras
import numpy as np
import pytest
import tensorflow as tf

from official import _internals as internals
from official.models.batch_norm import FusedBatchNorm
from official.models.resnet import ResNet, cifar_architecture, imagenet_architecture
from official.models.transformer import LayerNorm
from tests import toy

IMAGES = np.random.default_rng(0).normal(3, 2, size=(4, 8, 8, 3)).astype(np.float32)


def trainable_parameters(network):
    return sum(np.prod(variable.shape) for variable in network.trainable_variables)


@pytest.mark.parametrize(
    ("depth", "version", "count"),
    [
        *[(20, 1, 272_762), (20, 2, 272_538), (32, 1, 467_194), (32, 2, 466_970)],
        *[(56, 1, 856_058), (56, 2, 855_834), (110, 1, 1_731_002), (110, 2, 1_730_778)],
    ],
)
@pytest.mark.slow
def test_cifar_parameter_counts_are_upstreams(depth, version, count):
    network = ResNet(cifar_architecture(depth, version=version), num_classes=10)
    assert trainable_parameters(network) == count


@pytest.mark.parametrize(
    ("depth", "options", "count"),
    [
        (18, {}, 11_694_249),
        (18, {"version": 2}, 11_692_329),
        (50, {}, 25_559_081),
        (50, {"version": 2}, 25_551_401),
        (101, {}, 44_551_209),
        (101, {"version": 2}, 44_543_529),
        (18, {"torch_layout": True}, 11_689_512 + 513),  # torchvision's, and one class more
        (50, {"resnet_d": True}, 25_559_081 - 9408 + 864 + 9216 + 18_432 + 128),  # the stems
    ],
)
@pytest.mark.slow
def test_imagenet_parameter_counts_are_upstreams(depth, options, count):
    network = ResNet(imagenet_architecture(depth, **options), num_classes=1001)
    assert trainable_parameters(network) == count


def test_resnet_d_shortcuts_pool_and_fit_odd_sizes():
    network = ResNet(imagenet_architecture(18, resnet_d=True), num_classes=2)
    assert sum(isinstance(each, keras.layers.AveragePooling2D) for each in network.layers) == 3
    assert network(np.ones((1, 37, 50, 3), np.float32)).shape == (1, 2)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.slow
def test_layout_and_precision_leave_the_logits_alone(version):
    architecture = cifar_architecture(8, version=version)
    plain = ResNet(architecture, num_classes=10)
    for options, tolerance in (
        ({"data_format": "channels_first"}, 1e-4),
        ({"dtype": "mixed_float16"}, 0.03),
        ({"dtype": "mixed_bfloat16"}, 0.2),
    ):
        other = ResNet(architecture, num_classes=10, **options)
        other.set_weights(plain.get_weights())
        logits = tf.function(other, autograph=False)(IMAGES, True)
        assert logits.dtype == tf.float32
        np.testing.assert_allclose(logits, plain(IMAGES, True), atol=tolerance)


def test_fused_batch_norm_equals_keras_and_uses_the_fused_op():
    fused, stock = FusedBatchNorm(), keras.layers.BatchNormalization()
    np.testing.assert_allclose(
        fused(IMAGES, training=True), stock(IMAGES, training=True), atol=1e-5
    )
    stock.set_weights(fused.get_weights()[:4])
    np.testing.assert_allclose(fused(IMAGES), stock(IMAGES), atol=1e-5)
    traced = tf.function(lambda: fused(IMAGES, training=True)).get_concrete_function()
    assert "FusedBatchNormV3" in {op.type for op in traced.graph.get_operations()}


def test_statistics_are_fresh_after_a_few_steps_and_slow_after_many():
    layer = FusedBatchNorm(momentum=0.997)
    for _ in range(5):
        layer(IMAGES, training=True)
    mean = IMAGES.mean(axis=(0, 1, 2))
    np.testing.assert_allclose(layer.moving_mean, mean, rtol=1e-3)
    layer.updates.assign(10_000)
    before = layer.moving_mean.numpy()
    layer(IMAGES + 100, training=True)
    np.testing.assert_allclose(layer.moving_mean - before, 0.3, rtol=1e-3)


def test_synchronized_statistics_are_those_of_the_whole_batch():
    alone, strategy = FusedBatchNorm(), toy.mirrored(2)
    internals.give_own_collective_keys(strategy)
    expected = alone(IMAGES, training=True)
    with strategy.scope():
        shared = FusedBatchNorm(synchronized=True)
        shared.build(IMAGES.shape)
    halves = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(np.split(IMAGES, 2)[context.replica_id_in_sync_group])
    )
    found = tf.function(lambda: strategy.run(lambda x: shared(x, training=True), (halves,)))()
    np.testing.assert_allclose(strategy.gather(found, 0), expected, atol=1e-5)
    np.testing.assert_allclose(shared.moving_variance, alone.moving_variance, rtol=1e-5)


def test_our_layer_norm_has_the_values_and_the_gradients_of_kerass():
    inputs, slope = (tf.random.stateless_normal([2, 3, 5], [seed, 0]) for seed in (0, 1))
    found = []
    for layer in (LayerNorm(), keras.layers.LayerNormalization()):
        layer.build(inputs.shape)
        layer.set_weights([np.arange(5), np.ones(5)])
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = layer(inputs)
        found.append([outputs, *tape.gradient(outputs, [inputs, *layer.weights], slope)])
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
