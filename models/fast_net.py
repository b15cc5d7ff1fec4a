"""A shallow network that learns CIFAR-10 in a few epochs.

Its ideas come from Keller Jordan's airbench (arXiv:2404.00498): a frozen convolution that whitens
the image, filters that start as the identity, batch norm without a scale, and max-pooling.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers

from official.models.batch_norm import FusedBatchNorm
from official.models.convolution import Convolution
from official.models.resnet import HEAD

_DEVIATIONS = (
    (3.170, 0.914, 0.439),
    (0.574, 0.122, 0.071),
    (0.626, 0.132, 0.075),
    (0.236, 0.046, 0.034),
)
"""The standard deviation of each Haar pattern in each colour, on normalised CIFAR-10."""


def fast_net(
    widths: Sequence[int], depth: int, *, num_classes: int, bn_momentum: float
) -> keras.Model:
    """Builds a network that maps RGB images, normalised by channel, to float32 logits.

    Each width has a group of `depth` convolutions, which halves the resolution after its first. A
    shortcut goes round any that follow the first, if they are two or more.
    """
    images = keras.Input((None, None, 3), name="images")
    whiten = layers.Conv2D(24, 2, use_bias=False, trainable=False, name="whiten")
    x = layers.Activation("silu")(whiten(images))
    whiten.set_weights([whitening_filters()])
    for group, width in enumerate(widths, 1):
        for number in range(1, depth + 1):
            name = f"group{group}_conv{number}"
            conv = partial(Convolution, width, 3, use_bias=False, kernel_initializer=_identity)
            if number == 1:
                # The sizes are odd, so the pool would drop the last row and column of "same".
                x = layers.ZeroPadding2D(((1, 0), (1, 0)))(x)
                x = layers.MaxPooling2D()(conv(name=name)(x))
            else:
                x = conv(padding="same", name=name)(x)
            norm = FusedBatchNorm(
                scale=False, momentum=bn_momentum, epsilon=1e-4, name=f"{name}_bn"
            )
            x = layers.Activation("silu")(norm(x))
            if number == 1:
                shortcut = x
        x = layers.Add()([x, shortcut]) if depth > 2 else x
    features = layers.Rescaling(1 / widths[-1], dtype="float32")(layers.GlobalMaxPooling2D()(x))
    start = keras.initializers.RandomNormal(stddev=1)
    head = layers.Dense(
        num_classes, use_bias=False, kernel_initializer=start, dtype="float32", name=HEAD
    )
    return keras.Model(images, head(features), name="fast_net")


def whitening_filters() -> np.ndarray:
    """Returns twelve 2x2 filters that nearly whiten an image, followed by their negatives.

    A photograph's patches have nearly the same principal components as any other's: Haar's four
    patterns, each in brightness, red against blue, and green against both. So no data is needed.
    """
    haar = np.array([[1, 1], [1, -1]]) / np.sqrt(2)
    colours = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
    filters = np.kron(np.kron(haar, haar), colours).T / np.ravel(_DEVIATIONS)
    return np.concatenate([filters, -filters], axis=1).reshape(2, 2, 3, 24)


@keras.saving.register_keras_serializable(package="official")
def _identity(shape: Sequence[int], dtype: Any = None) -> Any:
    """Initialises a filter for each input channel as the identity, and any others at random."""
    *_, inputs, outputs = shape
    passed = np.zeros(shape, np.float32)
    passed[1, 1] = np.eye(inputs, outputs)
    random = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")(shape, dtype)
    return keras.ops.where(np.arange(outputs) < inputs, passed, random)
