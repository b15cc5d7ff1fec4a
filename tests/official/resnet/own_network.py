"""A user's own image network."""

import keras


def build(num_classes, width=8):
    convolution = [keras.layers.Conv2D(width, 3, 2), keras.layers.BatchNormalization()]
    pooling = [keras.layers.ReLU(), keras.layers.GlobalAveragePooling2D()]
    return keras.Sequential([*convolution, *pooling, keras.layers.Dense(num_classes)])


def squashed(num_classes):
    return keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(num_classes, "softmax")])


def of_pixels(num_classes):
    """Its features keep where things are, as those of `build` do not."""
    body = [keras.layers.AveragePooling2D(8), keras.layers.Conv2D(4, 1)]
    body += [keras.layers.BatchNormalization(), keras.layers.Flatten()]
    return keras.Sequential([*body, keras.layers.Dense(num_classes)])
