"""The formulas and the transforms, each alone."""

import keras
import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf

from official.models.resnet import Architecture, ResNet, cifar_architecture
from official.resnet import cifar10_main, imagenet_main
from official.resnet.compression import distillation, pruning, quantization, ranges
from official.utils import InputError
from official.utils.flags import command_line

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(3, 16, 16, 3)).astype(np.float32)


def test_both_logits_are_softened_and_the_loss_is_scaled_back():
    student, teacher = np.random.default_rng(0).normal(size=(2, 3, 5))
    soft = [scipy.special.softmax(each / 4, 1) for each in (teacher, student)]
    found = distillation.soft_targets(student, teacher, 4)
    np.testing.assert_allclose(found, 16 * scipy.stats.entropy(*soft, axis=1), rtol=1e-3)


def test_attention_compares_places_whatever_the_width_and_the_scale():
    student = tf.Variable([[[[3.0, 0.0], [0.0, 0.0]]], [[[1.0, 1.0], [0.0, 0.0]]]])
    teacher = np.float32([[[[0], [5]]], [[[9], [0]]]])
    with tf.GradientTape() as tape:
        found = distillation.attention_transfer(student, teacher)
    np.testing.assert_allclose(found, [2**0.5, 0], atol=1e-5)
    assert np.isfinite(tape.gradient(found, student)).all()


def norms_of(network):
    return [each for each in network.layers if isinstance(each, keras.layers.BatchNormalization)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"version": 2},
        {"version": 2, "bottleneck": True, "resnet_d": True},
        {"torch_layout": True, "large_images": True},
    ],
)
def test_removing_dead_channels_changes_no_logit(options):
    network = ResNet(Architecture(blocks=(2, 1), width=8, **options), num_classes=4)
    random, zeros = np.random.default_rng(0), 0
    for norm in norms_of(network):
        size = norm.gamma.shape[0]
        # Channels 1 and 2 are dead in every layer, and one more in this layer alone.
        alive = ~np.isin(np.arange(size), [1, 2, random.integers(size)])
        gamma, beta, mean, variance = random.uniform(0.5, 1, (4, size))
        norm.set_weights([gamma * alive, (beta - 0.6) * alive, mean - 0.7, variance, np.float32(0)])
        zeros += np.sum(~alive)
    smaller = pruning.pruned(
        network, zeros / sum(each.gamma.shape[0] for each in norms_of(network))
    )
    np.testing.assert_allclose(smaller(IMAGES), network(IMAGES), atol=1e-5, rtol=0)
    assert np.ptp(network(IMAGES), axis=0).min() > 1e-4
    for name, count in smaller.architecture.filters.items():
        assert network.get_layer(name).filters - count in (2, 3)


def test_the_threshold_is_global_and_no_layer_is_emptied():
    network = ResNet(cifar_architecture(8), num_classes=10)
    network.get_layer("stage3_block1_bn1").gamma.assign(-np.arange(64) / 100)
    kept = pruning.channels_to_keep(network, 64 / 352)
    assert kept.pop("stage3_block1_bn1").tolist() == list(range(57, 64))
    assert sum(map(len, kept.values())) == 352 - 64
    assert float(pruning.scale_penalty(network)) == pytest.approx(352 - 64 + 63 * 32 / 100)


def test_the_cost_of_resnet_8():
    kernels = {32: 27 * 16 + 19 * 16 * 16, 16: 10 * 16 * 32 + 9 * 32 * 32, 1: 640}
    kernels[8] = 10 * 32 * 64 + 9 * 64 * 64
    assert pruning.cost(ResNet(cifar_architecture(8), num_classes=10), 32) == {
        "parameters": sum(kernels.values()) + 2 * 352 + 10,
        "flops": 2 * sum(side**2 * count for side, count in kernels.items()),
    }


def test_kernels_are_rounded_by_channel_with_a_straight_gradient():
    kernel = tf.Variable([[7.0, 0.07, 0.0], [2.4, -0.026, 0.0]])
    with tf.GradientTape() as tape:
        rounded = quantization.rounded_kernel(kernel, 4)
    np.testing.assert_allclose(rounded, [[7, 0.07, 0], [2, -0.03, 0]], atol=1e-6)
    np.testing.assert_array_equal(tape.gradient(rounded, kernel), np.ones((2, 3)))


def test_the_three_ranges_treat_an_outlier_differently():
    values = np.maximum(np.random.default_rng(0).normal(size=400_000), 0).astype(np.float32)
    values[0] = 20
    assert ranges.estimate(values, "maximum", 256) == ranges.estimate(values, "kl", 2**16) == 20
    percentile = float(ranges.estimate(values, "percentile", 256))
    assert percentile == pytest.approx(np.percentile(values, 99.999), abs=0.1)

    def divergence(kept, levels=16):
        counts = np.histogram(values[values > 0], 2048, (0, 20))[0].astype(float)
        clipped, level = counts[:kept].copy(), np.arange(kept) * levels // kept
        used = np.sign(clipped)
        spread = (np.bincount(level, clipped) / np.bincount(level, used).clip(1))[level] * used
        clipped[-1] += counts[kept:].sum()
        return scipy.stats.entropy(clipped, spread + 1e-12 * spread.sum())

    best = min(range(160, 2049, 32), key=divergence) * 20 / 2048
    assert float(ranges.estimate(values, "kl", 16)) == pytest.approx(best)
    assert 2 < best < percentile


@pytest.mark.parametrize(("online", "last"), [(False, 15), (True, 15 + (31 - 15) / 8)])
def test_a_range_is_calibrated_and_then_kept_or_followed(online, last):
    layer = quantization.Quantizer(4, "maximum", signed=False, online=online, name="q")
    np.testing.assert_array_equal(layer(tf.constant([0.5, 14.0]), training=True), [0.5, 14])
    for largest in [16.0, *[15.0] * 6, *[31.0] * 17]:
        layer(tf.constant([largest]), training=True)
    values = tf.Variable([0.4, 6.6, 31.0])
    with tf.GradientTape() as tape:
        rounded = layer(values.read_value(), training=True)
    np.testing.assert_allclose(rounded, [0, 7, 15])
    np.testing.assert_array_equal(tape.gradient(rounded, values), [1, 1, 0])
    layer(tf.constant([99.0]))
    assert float(layer.range) == pytest.approx(last)


def test_the_settings_reach_the_quantized_network():
    params = {
        "resnet_size": 8,
        "enable_quantize": True,
        "q_bits": "4",
        "q_mode": 3,
        "dtype": "bf16",
    }
    network = cifar10_main.cifar10_model_fn.networks_fn(params | {"online_quantize": True})[
        "resnet"
    ]
    quantizers = [each for each in network.layers if isinstance(each, quantization.Quantizer)]
    assert [each.bits for each in quantizers] == [8, *[4] * 7, 8]
    assert {(each.mode, each.online) for each in quantizers} == {("percentile", True)}
    assert len(np.unique(network.get_layer("stage3_block1_conv2").kernel[..., 0])) <= 15
    assert np.isfinite([network(IMAGES, training=True) for _ in range(2)]).all()
    assert all(float(each.range) > 0 for each in quantizers)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pickle_model=a.pkl", "give --pruned_dir"),
        ("--version_t=2", "--teacher_dir"),
        ("--kd_size=50", "--teacher_dir"),
        ("--final_size=512", "--resnet_size"),
        ("--gap_start=3", "--gap_train acts from the first step"),
        ("--oss_load", "--data_dir"),
        ("--enable_kd", "enable_kd needs teacher_dir"),
        ("--gap_ft", "gap_ft needs pruned_dir"),
        ("--enable_at", "it needs enable_kd"),
        ("--random_init", "it needs gap_ft"),
        ("--q_bits=4", "it needs enable_quantize"),
        ("--enable_quantize --q_bits=32", "q_bits should be 4, 8 or 16"),
        ("--gap_train --fine_tune", "which fine_tune freezes"),
        ("--gap_ft --pruned_dir=a --pmcp=b", "not both"),
        ("--enable_kd --teacher_dir=nowhere", "teacher_dir nowhere is not a run folder"),
        ("--enable_kd --teacher_dir=a --model_dir=a --clean", "clean would remove teacher_dir"),
    ],
)
def test_refusals(flags, message):
    for recipe in (cifar10_main.recipe, imagenet_main.recipe):
        with pytest.raises(InputError, match=message):
            recipe.resolve(command_line.overrides_from_arguments(recipe.settings, flags.split()))
