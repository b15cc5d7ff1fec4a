"""The networks of `keras.applications`, as classifiers from normalised RGB images to logits."""

import inspect
from typing import Any

import keras
import numpy as np

from official.models.resnet import HEAD

NAMES = tuple(name for name in dir(keras.applications) if name[0].isupper())
_DECIDED_HERE = (
    *("include_top", "input_tensor", "input_shape", "pooling", "classes", "name", "kwargs"),
    "classifier_activation",
)


def classifier(
    name: str, num_classes: int, image_size: int, bn_momentum: float, **options: Any
) -> keras.Model:
    """Its input is normalised as `pixel_scaling` says. It has no weights unless `options` do."""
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
    is_bgr = not _response(name)[1][0, 0]
    features = body(keras.ops.flip(images, 3) if is_bgr else images)
    return keras.Model(
        images, keras.layers.Dense(num_classes, dtype="float32", name=HEAD)(features)
    )


def options_of(name: str) -> list[str]:
    """The arguments of Keras's function that are the user's to give, such as `weights`."""
    parameters = inspect.signature(getattr(keras.applications, name)).parameters
    return [each for each in parameters if each not in _DECIDED_HERE]


def pixel_scaling(name: str) -> tuple[list[float], list[float]]:
    """The mean and the deviation for red, green and blue that its `preprocess_input` applies."""
    black, slopes = _response(name)
    channel = np.abs(slopes).argmax(1)
    deviation = 1 / slopes[range(3), channel]
    return (0 - black[channel] * deviation).round(3).tolist(), deviation.round(3).tolist()


def _response(name: str) -> tuple[np.ndarray, np.ndarray]:
    """What `preprocess_input` makes of black, and what one level of each colour adds to that."""
    module: Any = inspect.getmodule(getattr(keras.applications, name))
    colours = np.vstack([np.zeros(3), 255 * np.eye(3)])[:, None, None]
    black, *pure = np.asarray(module.preprocess_input(colours))[:, 0, 0]
    return black, (np.array(pure) - black) / 255
