"""A user's own image network."""

import keras


def build(num_classes, width=8):
    convolution = [keras.layers.Conv2D(width, 3, 2), keras.layers.BatchNormalization()]
    pooling = [keras.layers.ReLU(), keras.layers.GlobalAveragePooling2D()]
    return keras.Sequential([*convolution, *pooling, keras.layers.Dense(num_classes)])


def squashed(num_classes):
    return keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(num_classes, "softmax")])
