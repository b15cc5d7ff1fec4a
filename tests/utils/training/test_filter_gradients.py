"""The references are in float64, which oneDNN does not compute."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from official.utils import model_to_estimator
from official.utils.training.step import onednn_workarounds


def gradient_function(layer, shape):
    @tf.function(input_signature=[tf.TensorSpec([None, *shape], layer.compute_dtype)])
    def gradient(images):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(images) ** 2)
        return tape.gradient(loss, layer.kernel)

    return gradient


@pytest.mark.parametrize(
    ("kind", "size", "stride", "shape"),
    [
        (layers.Conv2D, 1, 2, (32, 32, 3)),
        (layers.Conv2D, 1, 2, (32, 32, 12)),
        (layers.Conv2D, 1, (3, 2), (7, 8, 4)),
        (layers.Conv1D, 1, 2, (64, 4)),
        (layers.Conv3D, 1, 2, (8, 8, 8, 4)),
        (layers.Conv2DTranspose, 1, 2, (16, 16, 9)),
        (layers.Conv2D, 3, 1, (2, 2, 8)),
        (layers.Conv2D, 3, 2, (2, 1, 8)),
        (layers.Conv2D, (4, 5), (2, 3), (3, 8, 8)),
        (layers.Conv2DTranspose, 5, 2, (2, 2, 8)),
    ],
)
def test_the_gradient_is_right_and_avoids_the_faulty_shapes(kind, size, stride, shape):
    ours, exact = (kind(5, size, stride, "same", dtype=each) for each in ("float32", "float64"))
    for layer in (ours, exact):
        layer.build((None, *shape))
    exact.set_weights(ours.get_weights())
    images = np.random.default_rng(0).normal(size=(8, *shape))
    with onednn_workarounds.avoiding_onednn_bugs():
        traced = gradient_function(ours, shape).get_concrete_function()
    (op,) = (each for each in traced.graph.get_operations() if "BackpropFilter" in each.type)
    assert max(op.get_attr("strides")) == 1 if size == 1 else op.get_attr("padding") == b"VALID"
    expected = gradient_function(exact, shape)(images)
    found = traced(tf.constant(images, tf.float32))
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


def test_the_driver_trains_a_narrow_strided_shortcut_rightly(tmp_path):
    def build():
        shortcut = layers.Conv2D(4, 1, 2, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((32, 32, 3)), shortcut, layers.Flatten()])
        model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=False)
        return model

    random = np.random.default_rng(0)
    images, targets = (
        random.normal(size=shape).astype(np.float32) for shape in ((8, 32, 32, 3), (8, 16, 16, 4))
    )
    batch = tf.data.Dataset.from_tensors((images, targets.reshape(8, -1)))
    (kernel,) = model_to_estimator(build, tmp_path).train(lambda: batch).networks["model"].weights
    expected = 2 * np.einsum("bhwi,bhwo->io", images[:, ::2, ::2], targets) / targets.size
    np.testing.assert_allclose(kernel.numpy()[0, 0], expected, atol=1e-6)
