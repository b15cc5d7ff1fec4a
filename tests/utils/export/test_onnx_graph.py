"""Networks and preprocessing give the same numbers in ONNX Runtime as in TensorFlow."""

import inspect

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

from official.models import applications
from official.models.vit import vision_transformer
from official.resnet.imagenet.preprocessing import Preprocessing
from official.utils.export import onnx_graph

FAMILIES = {
    "ConvNeXtTiny": (32, {}),
    "DenseNet121": (32, {}),
    "EfficientNetB0": (32, {}),
    "EfficientNetV2B0": (32, {}),
    "InceptionResNetV2": (75, {}),
    "InceptionV3": (75, {}),
    "MobileNet": (32, {"alpha": 0.25}),
    "MobileNetV2": (32, {"alpha": 0.35}),
    "MobileNetV3Small": (32, {}),
    "NASNetMobile": (32, {}),
    "ResNet50": (32, {}),
    "ResNet50V2": (32, {}),
    "VGG16": (32, {}),
    "VGG19": (32, {}),
    "Xception": (71, {}),
}
"""The smallest network of each module of keras.applications, with its smallest size and options."""
IN_CI = ("ConvNeXtTiny", "EfficientNetB0", "MobileNetV3Small")
"""They have grouped convolutions, captured constants, and scalars added to convolutions."""


def through_onnx(network, images):
    """The file also has an antialiased resize, as most do, which here changes nothing."""

    def function(inputs):
        return {
            "out": network(tf.image.resize(inputs["images"], images.shape[1:3], antialias=True))
        }

    spec = {"images": tf.TensorSpec([None, None, None, 3])}
    content = onnx_graph.convert(function, spec, network.weights)
    assert [each.name for each in onnx.load_from_string(content).graph.input] == ["images"]
    return onnx_graph.run(content, {"images": images})["out"]


def test_the_walk_has_every_family():
    def modules(names):
        return {inspect.getmodule(getattr(keras.applications, name)) for name in names}

    assert modules(FAMILIES) == modules(applications.NAMES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in IN_CI else pytest.mark.exhaustive) for x in FAMILIES],
)
def test_a_network_of_each_family_converts(name, caplog):
    keras.utils.set_random_seed(0)
    size, options = FAMILIES[name]
    network = applications.classifier(name, 5, size, bn_momentum=0.0, **options)
    images = np.random.default_rng(0).uniform(0, 255, (8, size, size, 3)).astype(np.float32)
    # An untrained network would give every image the same logits, and so hide a wrong layer.
    network(images, training=True)
    for each in network.weights:
        if "layer_scale" in each.path:
            each.assign(np.ones(each.shape))
    expected = network(images).numpy()
    spread = np.ptp(expected, axis=0).max()
    assert spread > 1e-3
    np.testing.assert_allclose(through_onnx(network, images), expected, atol=2e-3 * spread)
    assert "Failed to apply" not in caplog.text  # as the converter says of a skipped optimizer


@pytest.mark.slow
def test_a_vit_and_a_network_that_normalizes_and_upsamples_convert():
    images = np.random.default_rng(0).normal(size=(2, 16, 16, 3)).astype(np.float32)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 16}
    network = keras.Sequential(
        [
            keras.layers.Normalization(mean=[1, 2, 3], variance=[4, 5, 6]),
            keras.layers.UpSampling2D(interpolation="bilinear"),
            vision_transformer(3, 32, **sizes),
        ]
    )
    expected = network(images)
    np.testing.assert_allclose(through_onnx(network, images), expected, atol=1e-5)


@pytest.mark.parametrize(
    "view",
    [
        Preprocessing(32),
        Preprocessing(32, 0.95, "pil_bicubic", framing="torchvision"),
        Preprocessing(32, resize="pil_bilinear", framing="whole"),
    ],
    ids=lambda view: view.resize,
)
def test_pixels_of_any_size_are_resized_and_cropped_alike(view):
    spec = {"images": tf.TensorSpec([None, None, None, 3], tf.uint8)}
    content = onnx_graph.convert(lambda x: {"out": view.centre(x["images"])}, spec, [])
    # With 33 by 35 pixels, torchvision's rounding moves the crop. The last image is over 20 to 1.
    for height, width in ((33, 35), (35, 33), (1, 1), (20, 27), (301, 200), (9, 400)):
        pixels = np.random.default_rng(0).integers(0, 256, (2, height, width, 3), np.uint8)
        found = onnx_graph.run(content, {"images": pixels})["out"]
        errors = np.abs(found - view.centre(tf.constant(pixels)))
        assert errors.max() < 1.01 and errors.mean() < 0.02  # a tie may be rounded the other way
