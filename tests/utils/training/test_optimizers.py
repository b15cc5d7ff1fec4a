import keras
import numpy as np
import pytest

from official.utils.training.optimizers import Adam, AdamWeightDecay, Lamb, Lars, Momentum, Muon
from official.utils.training.schedules import piecewise, with_warmup


def weight_after(optimizer, gradients, start=(0.0,)):
    variable = keras.Variable(list(start))
    for gradient in gradients:
        optimizer.apply([keras.ops.convert_to_tensor(gradient)], [variable])
    return variable.numpy().tolist()


def test_momentum_keeps_the_rate_out_of_the_velocity():
    optimizer = Momentum(piecewise([0], [1.0, 0.1]), momentum=0.5)
    assert weight_after(optimizer, [[1.0], [1.0]]) == pytest.approx([-1 - 0.1 * 1.5])


def test_nesterov_looks_ahead():
    assert weight_after(Momentum(1.0, 0.5, nesterov=True), [[1.0]]) == pytest.approx([-1.5])


def test_lars_scales_kernels_by_their_trust_ratio_and_leaves_biases_plain():
    kernel = weight_after(Lars(2.0, l2=0.2, trust=0.1), [[[0.0, 1.0]]], start=[[3.0, 4.0]])
    rate = 2 * 0.1 * 5 / (1 + 0.2 * 5)
    assert kernel[0] == pytest.approx([3 - rate * 0.6, 4 - rate * 1.8])
    assert weight_after(Lars(2.0, 0.5, l2=0.2), [[1.0], [1.0]], start=[3.0]) == [3 - 2 - 3]


def test_berts_adam_has_no_bias_correction_and_decays_only_kernels():
    step = 0.1 * 2 / (np.sqrt(0.001 * 4) + 1e-6)
    kernel = weight_after(AdamWeightDecay(0.1), [[[2.0]]], start=[[3.0]])
    assert kernel[0] == pytest.approx([3 - 0.1 * (step + 0.01 * 3)], rel=1e-5)
    bias = weight_after(AdamWeightDecay(0.1), [[2.0]], start=[3.0])
    assert bias == pytest.approx([3 - 0.1 * step], rel=1e-5)


def test_the_global_norm_is_clipped_before_the_moments():
    optimizer = AdamWeightDecay(0.1, global_clipnorm=1.0)
    weight_after(optimizer, [[30.0, 40.0]], start=[0.0, 0.0])
    mean, _ = optimizer.variables[-2:]
    assert mean.numpy() == pytest.approx([0.06, 0.08])


def test_lamb_moves_a_kernel_by_a_share_of_its_norm_and_leaves_biases_to_adam():
    kernel = weight_after(Lamb(0.1, decay_rate=0.5), [[[2.0, -7.0]]], start=[[3.0, 4.0]])
    step = np.array([1 + 0.5 * 3, -1 + 0.5 * 4])
    assert kernel[0] == pytest.approx([3, 4] - 0.1 * 5 * step / np.linalg.norm(step), rel=1e-4)
    assert weight_after(Lamb(0.1), [[2.0], [2.0]], start=[3.0]) == pytest.approx([2.8], rel=1e-4)


@pytest.mark.parametrize("shape", [(3, 3, 4, 5), (2, 9)])
def test_muon_steps_along_the_gradients_singular_vectors(shape):
    gradient = np.random.default_rng(0).normal(size=shape).astype(np.float32) * 1000
    step = -np.array(weight_after(Muon(1.0), [gradient], start=np.zeros(shape, np.float32)))
    left, _, right = np.linalg.svd(gradient.reshape(-1, shape[-1]), full_matrices=False)
    inner = left.T @ step.reshape(-1, shape[-1]) @ right.T
    np.testing.assert_allclose(inner, np.diag(np.diag(inner)), atol=1e-4)
    assert np.diag(inner).min() > 0.65 and np.diag(inner).max() < 1.25


def test_muon_renormalizes_and_refuses_vectors():
    kernel = weight_after(Muon(1.0, renormalize=True), [[[0.0], [0.0]]], start=[[3.0], [4.0]])
    assert np.ravel(kernel) == pytest.approx([0.6, 0.8])
    with pytest.raises(ValueError, match="another optimizer"):
        weight_after(Muon(1.0), [[1.0]])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Momentum, {"momentum": 0.5, "nesterov": True}),
        (Lars, {"momentum": 0.5, "l2": 0.2, "trust": 0.1}),
        (Muon, {"momentum": 0.5, "newton_steps": 3, "renormalize": True}),
        (Adam, {"decay_rate": 0.3, "beta_1": 0.5, "beta_2": 0.6, "epsilon": 0.1}),
    ],
)
def test_an_optimizer_is_rebuilt_from_its_config(kind, options):
    rebuilt = kind.from_config(kind(0.1, **options).get_config())
    assert {name: getattr(rebuilt, name) for name in options} == options


def test_warmup_replaces_the_first_steps():
    schedule = with_warmup(piecewise([6], [1.0, 0.1]), 1.0, 4)
    rates = [float(schedule(step)) for step in (0, 2, 4, 6, 7)]
    assert rates == pytest.approx([0, 0.5, 1, 1, 0.1])


def test_the_fused_adam_equals_kerass():
    gradients, options = [[1.0], [-2.0], [0.1]], {"beta_1": 0.5, "epsilon": 1e-8}
    expected = weight_after(keras.optimizers.Adam(0.1, **options), gradients)
    assert weight_after(Adam(0.1, **options), gradients) == pytest.approx(expected, rel=1e-5)


def test_a_plain_function_of_the_step_may_be_the_decay():
    for warmup, first in ((0, 1.0), (2, 0.0)):
        optimizer = keras.optimizers.SGD(with_warmup(lambda step: 0.5**step, 1, warmup))
        assert float(optimizer.learning_rate) == first
        optimizer.iterations.assign(3)
        assert float(optimizer.learning_rate) == 0.125
