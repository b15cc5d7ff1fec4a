"""The networks of `keras.applications`, as classifiers from normalised RGB images to logits."""

import inspect
from typing import Any

import keras
import numpy as np

from official.models.resnet import HEAD

NAMES = tuple(name for name in dir(keras.applications) if name[0].isupper())
_FIXED_ARGUMENTS = (
    *("include_top", "input_tensor", "input_shape", "pooling", "classes", "name", "kwargs"),
    "classifier_activation",
)


def classifier(
    name: str, num_classes: int, image_size: int, bn_momentum: float, **options: Any
) -> keras.Model:
    """Builds the named network, untrained by default. `pixel_scaling` describes its input."""
    images = keras.Input((image_size, image_size, 3), name="images")
    body = getattr(keras.applications, name)(
        include_top=False,
        input_shape=images.shape[1:],
        pooling="avg",
        **{"weights": None} | options,
    )
    for layer in body.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = bn_momentum
    is_bgr = not _measure_preprocessing(name)[1][0, 0]
    features = body(keras.ops.flip(images, 3) if is_bgr else images)
    return keras.Model(
        images, keras.layers.Dense(num_classes, dtype="float32", name=HEAD)(features)
    )


def options_of(name: str) -> list[str]:
    """Returns the arguments of Keras's function that a user may set, such as `weights`."""
    parameters = inspect.signature(getattr(keras.applications, name)).parameters
    return [each for each in parameters if each not in _FIXED_ARGUMENTS]


def pixel_scaling(name: str) -> tuple[list[float], list[float]]:
    """Returns the RGB mean and standard deviation that the network's `preprocess_input` uses."""
    black, slopes = _measure_preprocessing(name)
    channel = np.abs(slopes).argmax(1)
    deviation = 1 / slopes[range(3), channel]
    return (0 - black[channel] * deviation).round(3).tolist(), deviation.round(3).tolist()


def _measure_preprocessing(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns what `preprocess_input` gives for black, and its slope in each colour."""
    module: Any = inspect.getmodule(getattr(keras.applications, name))
    colours = np.vstack([np.zeros(3), 255 * np.eye(3)])[:, None, None]
    black, *pure = np.asarray(module.preprocess_input(colours))[:, 0, 0]
    return black, (np.array(pure) - black) / 255
