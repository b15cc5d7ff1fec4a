"""With bn_recompute_examples, a checkpoint holds the statistics of the weights that it holds."""

from unittest import mock

import numpy as np
import pytest

from official.resnet import cifar10_main, imagenet_main
from official.utils.data.input_fn import InputContext
from official.utils.errors import Preempted
from official.utils.training.weights import checkpoints
from tests import toy

RECOMPUTING = {"batch_norm": True, "bn_recompute_examples": 1000}


def saved(estimator):
    return checkpoints.load(estimator.latest_checkpoint())[1]


@pytest.mark.parametrize(
    ("replicas", "parts", "options"),
    [(1, 1, {}), (1, 1, {"ema_decay": 0.9, "bn_recompute_examples": 32}), (2, 2, {})],
)
def test_the_evaluated_weights_get_the_statistics_of_at_most_one_epoch(
    tmp_path, replicas, parts, options
):
    options = RECOMPUTING | options | {"gradient_accumulation_steps": parts}
    estimator = toy.estimator(tmp_path, replicas, **options).train(toy.train_input, steps=6)
    estimator.restore()
    dense, norm = estimator.networks["net"].layers[:2]
    count = min(options["bn_recompute_examples"], toy.TRAIN_SIZE) // 16
    batches = toy.train_input(context=InputContext(0, 0, 0, 1)).take(count)
    values = np.stack([features for features, _ in batches]) @ dense.kernel.numpy()
    groups = values.reshape(count * replicas, -1, parts, 8)
    np.testing.assert_allclose(norm.moving_mean, groups.mean((0, 1, 2)), atol=1e-5)
    np.testing.assert_allclose(norm.moving_variance, groups.var(1).mean((0, 1)), atol=1e-5)
    assert norm.momentum == 0.5


def test_recomputing_changes_no_other_variable_and_does_not_depend_on_earlier_stops(tmp_path):
    options = {"dropout": 0.3, "ema_decay": 0.9, **RECOMPUTING}
    whole = saved(toy.estimator(tmp_path / "whole", **options).train(toy.train_input, steps=5))
    pieces = toy.estimator(tmp_path / "pieces", **options).train(toy.train_input, steps=2)
    np.testing.assert_equal(saved(pieces.train(toy.train_input, steps=3)), whole)
    options["bn_recompute_examples"] = 0
    moving = saved(toy.estimator(tmp_path / "moving", **options).train(toy.train_input, steps=5))
    changed = {name for name in whole if not np.array_equal(whole[name], moving[name])}
    assert changed == {name for name in whole if name.startswith("averages") and "moving" in name}


@pytest.mark.parametrize("signalled_at", [2, 4])
def test_a_signal_saves_at_once_unless_the_weights_are_to_be_evaluated(tmp_path, signalled_at):
    whole = toy.estimator(tmp_path / "whole", **RECOMPUTING).train(toy.train_input, steps=4)
    stopped = toy.estimator(tmp_path / "stopped", **RECOMPUTING)
    with pytest.raises(Preempted), stopped.training(toy.train_input) as loop:
        loop.run_until(signalled_at - 1)
        loop.recompute_batch_norm = spy = mock.Mock(wraps=loop.recompute_batch_norm)
        loop.stop_request.set()
        loop.run_until(4)
    assert spy.called == (signalled_at == 4)
    np.testing.assert_equal(saved(stopped.train(toy.train_input, max_steps=4)), saved(whole))


@pytest.mark.parametrize(
    ("main", "given", "recomputes"),
    [
        (cifar10_main, {}, True),
        (cifar10_main, {"recipe": "fast"}, False),
        (imagenet_main, {"network": "MobileNetV2"}, True),
        (imagenet_main, {"recipe": "mlperf"}, False),
        (imagenet_main, {"model_dir": "tests/stored/format_1_imagenet"}, False),
    ],
)
def test_new_image_runs_recompute_unless_they_have_rules_of_their_own(main, given, recomputes):
    assert bool(main.recipe.resolve(given).bn_recompute_examples) == recomputes
