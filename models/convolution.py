"""The convolution of our ResNets and of the fast network."""

import keras


@keras.saving.register_keras_serializable(package="official")
class Convolution(keras.layers.Conv2D):
    """Keras's own layer, under the name by which a `.keras` export finds its weights."""
