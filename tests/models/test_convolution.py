"""The convolution that chooses by shape equals Keras's own, and only trains otherwise."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.models import convolution
from official.models.convolution import Convolution


def traced(layer, shape, training, jit_compile=False):
    """Gives the outputs, and the gradients to the images and the kernel, for any batch size."""

    @tf.function(input_signature=[tf.TensorSpec([None, *shape])], jit_compile=jit_compile)
    def step(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = layer(images, training=training)
            loss = tf.reduce_sum(tf.cast(outputs, tf.float32) ** 2)
        return outputs, *tape.gradient(loss, [images, layer.kernel])

    return step


def uses_the_plain_op(step):
    return any(op.type == "Conv2D" for op in step.get_concrete_function().graph.get_operations())


@pytest.mark.parametrize(
    ("shape", "jit_compile"),
    [
        ((1, 1, 3), False),
        ((2, 1, 3), False),
        ((2, 2, 3), False),
        ((3, 3, 128), False),
        ((8, 4, 128), False),
        ((7, 10, 130), False),
        ((5, 5, 128), True),
    ],
)
def test_outputs_and_gradients_equal_the_plain_ops(shape, jit_compile):
    layer = Convolution(129, 3, padding="same", use_bias=False)
    layer.build((None, *shape))
    images = tf.random.stateless_normal([3, *shape], [0, 1])
    ours, plain = traced(layer, shape, True, jit_compile), traced(layer, shape, False)
    assert uses_the_plain_op(plain) and not uses_the_plain_op(ours)
    for found, expected in zip(ours(images), plain(images), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    "options",
    [{"filters": 64}, {"strides": 2}, {"use_bias": True}, {"dtype": "mixed_bfloat16"}, "GPU"],
    ids=str,
)
def test_other_layers_and_accelerators_keep_the_plain_op(options, monkeypatch):
    if options == "GPU":
        devices, options = [tf.config.LogicalDevice("/device:GPU:0", "GPU")], {}
        monkeypatch.setattr(convolution.tf.config, "list_logical_devices", lambda: devices)
    usual = {"filters": 128, "kernel_size": 3, "padding": "same", "use_bias": False}
    layer = Convolution(**usual | options)
    assert isinstance(layer, keras.layers.Conv2D)
    assert uses_the_plain_op(traced(layer, (8, 8, 128), True))
