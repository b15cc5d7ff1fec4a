"""Two small classifiers for 28x28 greyscale images. Both return float32 logits."""

import keras
from keras import layers

_INPUT_SHAPE = (28, 28, 1)


def cnn(num_classes: int = 10) -> keras.Model:
    """Builds a CNN: two convolutions with max-pooling, and a wide dense layer with dropout."""
    return _classifier(
        [
            layers.Conv2D(32, 5, padding="same", activation="relu", name="conv1"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 5, padding="same", activation="relu", name="conv2"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(1024, activation="relu", name="hidden"),
            layers.Dropout(0.4),
            layers.Dense(num_classes, dtype="float32", name="dense"),
        ],
        name="cnn",
    )


def linear(num_classes: int = 10) -> keras.Model:
    """Builds a softmax regression on the pixels."""
    return _classifier(
        [
            layers.Flatten(),
            layers.Dense(num_classes, dtype="float32", name="dense"),
        ],
        name="linear",
    )


def _classifier(stack: list[keras.Layer], name: str) -> keras.Model:
    network = keras.Sequential([keras.Input(_INPUT_SHAPE), *stack], name=name)
    # Unlike other models, a Sequential one does not check the shape of its input by itself.
    network.input_spec = keras.InputSpec(shape=(None, *_INPUT_SHAPE), allow_last_axis_squeeze=True)
    return network
