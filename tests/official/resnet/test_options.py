"""The recipe options that CIFAR-10 and ImageNet share."""

import numpy as np
import pytest
import tensorflow as tf

from official.resnet import cifar10_main
from official.resnet.cifar10_main import Cifar10Settings
from official.resnet.classifier import optimization
from official.resnet.imagenet_main import ImagenetSettings
from official.utils import InputContext, InputError, ModeKeys
from official.utils.data.images import transforms
from official.utils.training.optimizers import Lars

SHORT = {"train_steps": 900, "batch_size": 256}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            ImagenetSettings(**SHORT),
            {0: 0, 25: 0.064, 50: 0.128, 300: 0.128, 301: 0.0128, 601: 0.00128, 899: 0.000128},
        ),
        (ImagenetSettings(**SHORT, fine_tune=True), {0: 0.8}),
        (ImagenetSettings(**SHORT, warm_up=False, learn_rate=0.3), {0: 0.3}),
        (ImagenetSettings(batch_size=1024, base_learning_rate=0.1), {5 * 1251: 0.4}),
        (Cifar10Settings(**SHORT, warm_up=True), {25: 0.1, 50: 0.2}),
        (Cifar10Settings(warmup_epochs=1), {195: 0.05, 390: 0.1}),
        (Cifar10Settings(**SHORT, enable_cos=True, cos_alpha=0.1), {0: 0.2, 450: 0.11, 900: 0.02}),
        (
            Cifar10Settings(**SHORT, lr_schedule="polynomial", end_learning_rate=0.04),
            {0: 0.2, 450: 0.08, 900: 0.04},
        ),
        (Cifar10Settings(**SHORT, lr_schedule="linear"), {0: 0.2, 450: 0.1, 900: 0}),
        (Cifar10Settings(**SHORT, enable_lars=True), {25: 2.5, 50: 5, 475: 1.250075, 900: 1e-4}),
        (ImagenetSettings(train_steps=900, batch_size=32768, enable_lars=True), {70: 16, 140: 32}),
    ],
    ids=range(11),
)
def test_schedules(settings, expected):
    schedule = optimization.schedule(settings)
    assert {step: float(schedule(step)) for step in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"cos_alpha": 0.1},
        {"mx_mode": 1},
        {"head_rate": 1},
        {"network": "fast", "resnet_size": 20},
        {"network": "fast", "gap_train": True},
        {"train_steps": 5, "train_epochs": 1},
        {"enable_cos": True, "decay_points": [0.5]},
        {"mlperf_org": "us"},
        {"enable_lars": True, "nesterov": True},
        {"enable_cos": True, "lr_schedule": "step"},
        {"learn_rate": 1, "base_learning_rate": 1},
    ],
    ids=str,
)
def test_an_option_that_would_be_ignored_is_refused(options):
    with pytest.raises(InputError, match="would have no effect"):
        Cifar10Settings(**options)


def test_the_optimizer_follows_its_flags():
    momentum = optimization.optimizers(Cifar10Settings(nesterov=True, momentum=0.5))["resnet"]
    assert (momentum.nesterov, momentum.momentum) == (True, 0.5)
    settings = Cifar10Settings(enable_lars=True, weight_decay=0.3)
    lars = optimization.optimizers(settings)["resnet"]
    assert (type(lars), lars.l2, settings.optimization.l2_in_loss) == (Lars, 0.3, 0)


def test_bn_momentum_reaches_the_layers():
    networks = cifar10_main.cifar10_model_fn.networks_fn({"resnet_size": 8, "bn_momentum": 0.5})
    assert networks["resnet"].get_layer("stem_bn").momentum == 0.5


def test_label_smoothing_applies_to_training_alone():
    images, labels = tf.random.stateless_normal([4, 32, 32, 3], [0, 0]), np.array([1, 2, 3, 4])
    params = {"resnet_size": 8, "label_smoothing": 0.2, "weight_decay": 0}
    networks = cifar10_main.cifar10_model_fn.networks_fn(params)
    for mode, smoothing in ((ModeKeys.TRAIN, 0.2), (ModeKeys.EVAL, 0)):
        spec = cifar10_main.cifar10_model_fn(images, labels, mode, params, networks)
        targets = np.eye(10)[labels] * (1 - smoothing) + smoothing / 10
        expected = -(targets * np.log(spec.predictions["probabilities"])).sum() / 4
        assert spec.loss.numpy() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_mixup_blends_images_and_labels_alike_and_resumes(reverse):
    count = 400
    batch = (np.eye(count, dtype=np.float32)[:, None, None], np.arange(count))
    plain = tf.data.Dataset.from_tensors(batch).repeat(2)

    def mixed(start):
        dataset = transforms.mixup(plain, count, InputContext(start_step=start), reverse=reverse)
        return list(dataset.as_numpy_iterator())

    (first, _), (images, targets) = mixed(0)
    np.testing.assert_allclose(images[:, 0, 0], targets, atol=1e-6)
    np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
    shares = np.diag(targets)
    assert shares.var() == pytest.approx(0.04 / (0.16 * 1.4), abs=0.02)  # that of Beta(0.2, 0.2)
    assert np.allclose(np.diag(targets[:, ::-1]), 1 - shares, atol=1e-6) == reverse
    assert np.array_equal(mixed(1)[0][0], images) and not np.array_equal(first, images)


@pytest.mark.slow
def test_the_options_train_together_on_two_replicas(tmp_path, one_block):
    options = {"mix_up": True, "enable_lars": True, "resnet_d": True, "label_smoothing": 0.1}
    settings = cifar10_main.recipe.settings.create(cifar10_main.recipe.small | options)
    targets = next(iter(cifar10_main.plan(settings).train_input_fn(context=InputContext())))[1]
    assert targets.shape == (8, 10)
    settings = settings.replace(model_dir=tmp_path, num_gpus=2, train_steps=4, eval_batch_size=7)
    result = cifar10_main.recipe.run(settings.replace(max_eval_steps=2))
    assert result["eval_examples"] == 14 and np.isfinite(result["metrics"]["loss"])
