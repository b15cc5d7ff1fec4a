"""An example of every built-in Keras layer, and of every option that all layers have."""

import atexit
import functools
import shutil
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

ROWS = 12
_random = np.random.default_rng(0)


def _floats(*shape):
    return _random.normal(size=(ROWS, *shape)).astype(np.float32)


DATA = {
    "vector": _floats(4),
    "far": 100 + 10 * _floats(2),
    "steps": _floats(4, 3) * (_random.random((ROWS, 4, 1)) < [[2], [2], [0.6], [0.3]]).astype("f"),
    "grid": _floats(4, 4, 2),
    "cube": _floats(4, 4, 4, 2),
    "cubes": _floats(2, 3, 3, 3, 1),
    "photo": _random.uniform(0, 255, (ROWS, 8, 8, 3)).astype(np.float32),
    "sound": _floats(64),
    "ids": _random.integers(1, 6, (ROWS, 3)) * (_random.random((ROWS, 3)) < [2, 0.7, 0.4]),
    "id": _random.integers(6, size=(ROWS, 1)),
    "word": _random.choice(["red", "two\nlines", "grün", "", "a b"], (ROWS, 1)).astype(object),
    "text": _random.choice(["a red fox", "the hen", "a hen, a fox"], (ROWS, 1)).astype(object),
}


class Case(NamedTuple):
    make: Callable[[], keras.Layer]
    inputs: str
    """Names in DATA. With commas the layer gets a list, and with spaces several arguments."""
    adapts: bool = False
    """Whether it learns from the data first, which a fresh Estimator's builder leaves out."""
    is_smooth: bool = True
    """Whether a gradient passes through it, to a Dense layer that is put before it."""


def case(kind, inputs, *arguments, **options):
    return Case(lambda: getattr(L, kind)(*arguments, **options), inputs)


def fixed(*arguments, **options):
    return case(*arguments, **options)._replace(is_smooth=False)


def adapted(*arguments, **options):
    return fixed(*arguments, **options)._replace(adapts=True)


class NotTraining(keras.Layer):
    """Turns off the randomness of a layer that has no factor of zero."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def build(self, shape):
        self.layer.build(shape)

    def call(self, inputs):
        return self.layer(inputs, training=False)


class Scale(keras.Layer):
    """Has one weight with the options of `add_weight`."""

    def __init__(self, **options):
        super().__init__()
        self.scale = self.add_weight(**{"shape": (4,), "initializer": "ones"} | options)

    def call(self, inputs):
        return inputs * tf.cast(self.scale, inputs.dtype)


class Counter(keras.Layer):
    """Counts its training calls in a weight, beside one that is infinite on purpose."""

    def __init__(self, **options):
        super().__init__()
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False, **options)
        floor = keras.initializers.Constant(-np.inf)
        self.floor = self.add_weight(shape=(), initializer=floor, trainable=False)

    def call(self, inputs, training=False):
        outputs = tf.maximum(inputs, self.floor) + tf.cast(self.calls, inputs.dtype) / 10
        if training:
            self.calls.assign_add(1)
        return outputs


class Penalized(keras.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def call(self, inputs):
        self.add_loss(0.1 * self.reduce(tf.square(inputs)))
        return inputs


class Shifted(keras.Layer):
    """Keeps what it learns outside of any weight, and saves it as Keras's guide describes."""

    def __init__(self):
        super().__init__()
        self.shift, self.factor = np.zeros(2, np.float32), 1.0

    def adapt(self, data):
        self.shift, self.factor = np.mean(data, 0), float(1 / np.std(data))

    def call(self, inputs):
        return (inputs - self.shift) * self.factor

    def save_own_variables(self, store):
        store["shift"] = self.shift

    def load_own_variables(self, store):
        self.shift = store["shift"]

    def save_assets(self, folder):
        with open(f"{folder}/factor.txt", "w") as file:
            file.write(str(self.factor))

    def load_assets(self, folder):
        with open(f"{folder}/factor.txt") as file:
            self.factor = float(file.read())


class Positions(keras.Layer):
    """Looks up rows that are the same for every example."""

    def __init__(self):
        super().__init__()
        self.table = L.Embedding(9, 3)
        self.table.build()

    def call(self, inputs):
        return inputs + self.table(tf.range(tf.shape(inputs)[1]))


@functools.cache
def _saved_model():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    with tf.init_scope():
        ones = keras.initializers.Constant(0.3)
        model = keras.Sequential([keras.Input((4,)), L.Dense(2, kernel_initializer=ones)])
    model.export(folder, verbose=False)
    return folder


def _changed(layer, change):
    layer.build((None, 4))
    change(layer)
    return layer


def _after_embedding(make):
    return Case(lambda: keras.Sequential([L.Embedding(6, 3, mask_zero=True), make()]), "ids")


LAYERS = {
    **{kind: case(kind, "vector") for kind in ("ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax")},
    "Activation": case("Activation", "vector", "tanh"),
    "Dense": case("Dense", "vector", 3),
    "TernaryDense": case("TernaryDense", "vector", 3),
    "EinsumDense": case("EinsumDense", "steps", "abc,cd->abd", (4, 2), bias_axes="d"),
    "Embedding": case("Embedding", "ids", 6, 3),
    "ReversibleEmbedding": case("ReversibleEmbedding", "ids", 6, 3),
    "Identity": case("Identity", "vector"),
    "Lambda": case("Lambda", "vector", tf.sin, output_shape=(4,)),
    "Masking": Case(lambda: keras.Sequential([L.Masking(), L.GRU(2)]), "steps", is_smooth=False),
    "TFSMLayer": Case(lambda: L.TFSMLayer(_saved_model()), "vector"),
    "Attention": case("Attention", "steps,steps", use_scale=True),
    "AdditiveAttention": case("AdditiveAttention", "steps,steps"),
    "MultiHeadAttention": case("MultiHeadAttention", "steps steps", 2, 2),
    "GroupQueryAttention": case("GroupQueryAttention", "steps steps", 2, 2, 1),
    **{
        kind: case(kind, "vector,vector")
        for kind in ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract")
    },
    "Dot": case("Dot", "vector,vector", 1),
    "BatchNormalization": case("BatchNormalization", "vector", momentum=0.5),
    "GroupNormalization": case("GroupNormalization", "vector", 2),
    "LayerNormalization": case("LayerNormalization", "vector"),
    "RMSNormalization": case("RMSNormalization", "vector"),
    "UnitNormalization": case("UnitNormalization", "vector"),
    "SpectralNormalization": Case(lambda: L.SpectralNormalization(L.Dense(3)), "vector"),
    "ActivityRegularization": case("ActivityRegularization", "vector", 0.1, 0.1),
    "Flatten": case("Flatten", "steps"),
    "Permute": case("Permute", "steps", (2, 1)),
    "RepeatVector": case("RepeatVector", "vector", 2),
    "Reshape": case("Reshape", "vector", (2, 2)),
    **{kind: case(kind, "steps", 2) for kind in ("SimpleRNN", "GRU", "LSTM")},
    "SimpleRNNCell": Case(lambda: L.RNN(L.SimpleRNNCell(2)), "steps"),
    "GRUCell": Case(lambda: L.RNN(L.GRUCell(2), go_backwards=True), "steps"),
    "LSTMCell": Case(lambda: L.RNN(L.LSTMCell(2), unroll=True), "steps"),
    "StackedRNNCells": Case(lambda: L.RNN([L.SimpleRNNCell(2), L.SimpleRNNCell(2)]), "steps"),
    "RNN": _after_embedding(lambda: L.RNN(L.SimpleRNNCell(2))),
    "Bidirectional": Case(lambda: L.Bidirectional(L.SimpleRNN(2)), "steps"),
    "TimeDistributed": Case(lambda: L.TimeDistributed(L.Dense(2)), "steps"),
    "ConvLSTM1D": case("ConvLSTM1D", "grid", 1, 2),
    "ConvLSTM2D": case("ConvLSTM2D", "cube", 1, 2),
    "ConvLSTM3D": case("ConvLSTM3D", "cubes", 1, 2),
    "Normalization": adapted("Normalization", "far"),
    "Discretization": adapted("Discretization", "far", num_bins=4),
    "IntegerLookup": adapted("IntegerLookup", "ids", 9),
    "StringLookup": adapted("StringLookup", "word", 9),
    "TextVectorization": adapted(
        "TextVectorization", "text", 9, output_mode="tf_idf", pad_to_max_tokens=True
    ),
    "CategoryEncoding": fixed("CategoryEncoding", "ids", 6, "count"),
    "Hashing": fixed("Hashing", "word", 5),
    "HashedCrossing": fixed("HashedCrossing", "word,id", 5, "one_hot"),
    "Rescaling": case("Rescaling", "vector", 0.5, 1),
    "Resizing": fixed("Resizing", "photo", 4, 4),
    "CenterCrop": fixed("CenterCrop", "photo", 4, 4),
    "AutoContrast": fixed("AutoContrast", "photo"),
    "Equalization": fixed("Equalization", "photo"),
    "ContrastLimitedAdaptiveHistogramEqualization": fixed(
        "ContrastLimitedAdaptiveHistogramEqualization", "photo", tile_grid_size=(2, 2)
    ),
    "MaxNumBoundingBoxes": fixed("MaxNumBoundingBoxes", "photo", 2),
    "MelSpectrogram": fixed("MelSpectrogram", "sound", 32, 16, num_mel_bins=4),
    "STFTSpectrogram": Case(
        lambda: keras.Sequential([L.Reshape((64, 1)), L.STFTSpectrogram("real", 32, 16)]), "sound"
    ),
    "Pipeline": Case(lambda: L.Pipeline([L.Rescaling(0.5), L.CenterCrop(4, 4)]), "photo"),
}
for _rank, _input in enumerate(("steps", "grid", "cube"), 1):
    _kinds = {"Conv{}D": (2, 2), "Conv{}DTranspose": (2, 2), "Cropping{}D": (1,)}
    _kinds |= {"UpSampling{}D": (), "ZeroPadding{}D": ()}
    _kinds |= {"DepthwiseConv{}D": (2,), "SeparableConv{}D": (2, 2)} if _rank < 3 else {}
    for _way in ("Average", "Max"):
        _kinds |= {f"{_way}Pooling{{}}D": (2,), f"Global{_way}Pooling{{}}D": ()}
        _kinds |= {f"Adaptive{_way}Pooling{{}}D": (2,)}
    LAYERS |= {k.format(_rank): case(k.format(_rank), _input, *v) for k, v in _kinds.items()}

RANDOM = {
    **{kind: case(kind, "vector", 0.5) for kind in ("Dropout", "AlphaDropout", "GaussianDropout")},
    "GaussianNoise": case("GaussianNoise", "vector", 0.5),
    "SpatialDropout1D": case("SpatialDropout1D", "steps", 0.5),
    "SpatialDropout2D": case("SpatialDropout2D", "grid", 0.5),
    "SpatialDropout3D": case("SpatialDropout3D", "cube", 0.5),
    **{kind: fixed(kind, "photo") for kind in ("CutMix", "MixUp", "Mosaic", "RandomFlip")},
    "AugMix": fixed("AugMix", "photo", num_chains=1, chain_depth=1, all_ops=False),
    "RandAugment": fixed("RandAugment", "photo", num_ops=1),
    "RandomCrop": fixed("RandomCrop", "photo", 4, 4),
    "RandomColorJitter": fixed("RandomColorJitter", "photo", brightness_factor=0.2),
    "RandomPosterization": fixed("RandomPosterization", "photo", (2, 6)),
    "RandomTranslation": fixed("RandomTranslation", "photo", 0.2, 0.2),
    "Solarization": fixed("Solarization", "photo", 0.2, 0.5),
    **{
        f"Random{kind}": fixed(f"Random{kind}", "photo", 0.5)
        for kind in (
            *("Brightness", "ColorDegeneration", "Contrast", "ElasticTransform", "Erasing"),
            *("GaussianBlur", "Grayscale", "Hue", "Invert", "Perspective", "Rotation"),
            *("Saturation", "Sharpness", "Shear", "Zoom"),
        )
    },
}
"""These are compared with their randomness off, and must resume exactly with it on."""
LAYERS |= {
    name: each._replace(make=lambda make=each.make: NotTraining(make()))
    for name, each in RANDOM.items()
}

NOT_FOR_TENSORFLOW = {"FlaxLayer", "JaxLayer", "TorchModuleWrapper"}
"""These wrap the modules of another framework, which is not installed."""
ABSTRACT = {"Layer", "Wrapper", "InputLayer"}

_L2, _MAX_NORM = keras.regularizers.L2(0.3), keras.constraints.MaxNorm(0.5)
OPTIONS = {
    "activity_regularizer": case("Dense", "vector", 3, activity_regularizer=_L2),
    "trainable": case("BatchNormalization", "vector", trainable=False),
    "dtype": case("Dense", "vector", 3, dtype="float64"),
    "autocast": case("Dense", "vector", 3, autocast=False),
    "name": case("Dense", "vector", 3, name="layer_7"),
    "add_weight_shape": Case(lambda: Scale(shape=()), "vector"),
    "add_weight_initializer": Case(lambda: Scale(initializer="random_normal"), "vector"),
    "add_weight_dtype": Case(lambda: Counter(dtype="int32"), "vector"),
    "add_weight_trainable": Case(Counter, "vector"),
    "add_weight_autocast": Case(lambda: Scale(autocast=False), "vector"),
    "add_weight_regularizer": Case(lambda: Scale(regularizer=_L2), "vector"),
    "add_weight_constraint": Case(lambda: Scale(constraint=_MAX_NORM), "vector"),
    "add_weight_aggregation": Case(lambda: Counter(aggregation="only_first_replica"), "vector"),
    "add_weight_layout": Case(lambda: Scale(layout=None), "vector"),
    "add_weight_name": Case(lambda: Scale(name="scale_2"), "vector"),
    "add_loss_of_a_mean": Case(lambda: Penalized(tf.reduce_mean), "vector"),
    "add_loss_of_a_sum": Case(lambda: Penalized(tf.reduce_sum), "vector"),
    "add_loss_of_a_tensor": Case(lambda: Penalized(tf.identity), "vector"),
    "save_own_variables": Case(Shifted, "far", adapts=True),
    "supports_masking": _after_embedding(L.GlobalAveragePooling1D),
    "enable_lora": Case(lambda: _changed(L.Dense(3), lambda each: each.enable_lora(2)), "vector"),
    "quantize": Case(lambda: _changed(L.Dense(3), lambda each: each.quantize("int8")), "vector"),
    "embeddings_regularizer": case("Embedding", "ids", 6, 3, embeddings_regularizer=_L2),
    "embeddings_of_positions": Case(Positions, "steps"),
    "renorm": case("BatchNormalization", "vector", renorm=True),
}
ON_ONE_REPLICA = {
    "add_weight_overwrite_with_gradient": Case(
        lambda: Scale(overwrite_with_gradient=True), "vector"
    ),
    "stateful": case("SimpleRNN", "steps", 2, stateful=True),
}
"""These agree with `fit` on one replica, and are refused on several."""
