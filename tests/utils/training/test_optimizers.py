import keras
import pytest

from official.utils.training.optimizers import Lars, Momentum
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


def test_warmup_replaces_the_first_steps():
    schedule = with_warmup(piecewise([6], [1.0, 0.1]), 1.0, 4)
    rates = [float(schedule(step)) for step in (0, 2, 4, 6, 7)]
    assert rates == pytest.approx([0, 0.5, 1, 1, 0.1])
