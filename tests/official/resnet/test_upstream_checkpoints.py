"""Checkpoints under tf.estimator's names, from a ResNet that is written here in plain ops."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from official.resnet import cifar10_main, imagenet_main
from official.utils import Estimator, InputError, WarmStart
from tests import toy

IMAGES = np.random.default_rng(0).normal(size=(2, 32, 32, 3)).astype(np.float32)


class OldResNet:
    """Numbers its layers as it makes them, as `tf.layers` did."""

    def __init__(self):
        self.variables, self.counts, self.random = {}, Counter(), np.random.default_rng(1)

    def layer(self, kind, **shapes):
        scope = f"resnet_model/{kind}_{self.counts[kind]}".removesuffix("_0")
        self.counts[kind] += 1
        for name, shape in shapes.items():
            is_scale, spread = name in ("gamma", "moving_variance"), np.prod(shape[:-1]) ** -0.5
            values = self.random.uniform(-0.5, 0.5, shape) * spread + is_scale
            self.variables[f"{scope}/{name}"] = values.astype(np.float32)
        return [self.variables[f"{scope}/{name}"] for name in shapes]

    def conv(self, x, filters, size, stride=1):
        (kernel,) = self.layer("conv2d", kernel=(size, size, x.shape[-1], filters))
        return tf.nn.conv2d(x, kernel, stride, [[0, 0], *[[size // 2] * 2] * 2, [0, 0]])

    def norm(self, x):
        names = ("moving_mean", "moving_variance", "beta", "gamma")
        moments = self.layer("batch_normalization", **dict.fromkeys(names, x.shape[-1:]))
        return tf.nn.batch_normalization(x, *moments, 1e-5)

    def block(self, x, filters, stride, projects, version):
        inner = x if version == 1 else tf.nn.relu(self.norm(x))
        shortcut = self.conv(inner, filters, 1, stride) if projects else x
        shortcut = self.norm(shortcut) if projects and version == 1 else shortcut
        inner = self.conv(tf.nn.relu(self.norm(self.conv(inner, filters, 3, stride))), filters, 3)
        return tf.nn.relu(self.norm(inner) + shortcut) if version == 1 else inner + shortcut

    def logits(self, version, *, large=False):
        """ResNet-14 for CIFAR-10, or ResNet-18 for ImageNet."""
        width, stages, classes = (64, 4, 1001) if large else (16, 3, 10)
        x = self.conv(IMAGES, width, *((7, 2) if large else (3, 1)))
        x = tf.nn.relu(self.norm(x)) if version == 1 else x
        x = tf.nn.max_pool2d(x, 3, 2, "SAME") if large else x
        for stage in range(stages):
            x = self.block(x, width << stage, 2 if stage else 1, True, version)
            x = self.block(x, width << stage, 1, False, version)
        x = tf.reduce_mean(x if version == 1 else tf.nn.relu(self.norm(x)), [1, 2])
        kernel, bias = self.layer("dense", kernel=(x.shape[-1], classes), bias=(classes,))
        return x @ kernel + bias


def save(folder, variables):
    variables = variables | {f"{name}/Momentum": np.zeros(1, np.float32) for name in variables}
    variables["global_step"] = np.int64(7)
    tf.raw_ops.SaveV2(
        prefix=f"{folder}/model.ckpt-7",
        tensor_names=list(variables),
        shape_and_slices=[""] * len(variables),
        tensors=list(variables.values()),
    )
    return str(folder)


@pytest.mark.parametrize(("version", "large"), [(1, False), (2, False), (2, True)])
def test_upstreams_resnet_gives_its_logits_and_its_architecture(tmp_path, version, large):
    expected = (old := OldResNet()).logits(version, large=large)
    params = {"pretrained_model_checkpoint_path": save(tmp_path, old.variables), "eval_only": True}
    model_fn = imagenet_main.imagenet_model_fn if large else cifar10_main.cifar10_model_fn
    network = model_fn(IMAGES, None, "infer", params).networks["resnet"]
    np.testing.assert_allclose(network(IMAGES), expected, atol=1e-4)
    assert float(network.get_layer("stage1_block1_bn1").updates.numpy()) == 1e6


def test_a_resnet_of_another_depth_is_refused(tmp_path):
    (old := OldResNet()).logits(1)
    source = f"{save(tmp_path, old.variables)}/model.ckpt-7"
    estimator = Estimator(cifar10_main.cifar10_model_fn, None, None, {"resnet_size": 8}, source)
    with pytest.raises(InputError, match="another architecture than this model: .* is only there"):
        estimator.initialize()


def test_any_other_model_takes_a_map_of_names(tmp_path):
    stored = {"a/w": np.full((4, 8), 2, "f"), "b/w": np.ones((8, 3), "f"), "b/b": np.ones(3, "f")}
    ours = (f"net/sequential/dense/{each}" for each in ("kernel", "kernel#2", "bias"))
    names, source = dict(zip(stored, ours, strict=True)), save(tmp_path, stored)
    (estimator := toy.estimator(None, warm_start=WarmStart(source, names=names))).initialize()
    assert toy.weights(estimator).tolist() == [2] * 32 + [1] * 27
    with pytest.raises(InputError, match=r"the model has no variable 'net/dense/bias'.*closest"):
        toy.estimator(
            None, warm_start=WarmStart(source, names={"b/b": "net/dense/bias"})
        ).initialize()
