"""Trains one model with Keras's `fit` and with the Estimator, and names what differs.

Tracing costs more than anything else here, so a model has many cases side by side.
"""

import keras
import numpy as np
import tensorflow as tf

from official.utils import RunConfig, model_to_estimator
from official.utils.export import named_tensors
from tests import toy
from tests.keras_walk.layers import DATA, ROWS

TARGETS = np.random.default_rng(1).normal(size=(ROWS, 1)).astype(np.float32)
_SIZES = {"photo": 255, "far": 100}


class Column(keras.Layer):
    """Makes floats of a moderate size from any layer's output."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def call(self, inputs):
        values = tf.reshape(tf.cast(inputs, tf.float32), [-1, int(np.prod(inputs.shape[1:]))])
        return tf.tanh(values / self.size)


def names_in(cases):
    names = (each.inputs.replace(",", " ").split() for each in cases.values())
    return sorted({name for each in names for name in each})


def side_by_side(cases, *, adapt=True, batch_size=None, optimizer=None):
    """A compiled model with an output for each case."""
    inputs = {
        name: keras.Input(DATA[name].shape[1:], batch_size, _dtype(DATA[name]), name=name)
        for name in names_in(cases)
    }

    def source(name, case):
        is_float = inputs[name].dtype == "float32"
        before = keras.layers.Dense(DATA[name].shape[-1]) if is_float and case.is_smooth else None
        return before(inputs[name]) if before and not case.adapts else inputs[name]

    outputs = {}
    for name, case in cases.items():
        layer = case.make()
        if case.adapts and adapt:
            layer.adapt(DATA[case.inputs])
        elif case.adapts:  # to other data
            layer.adapt(DATA[case.inputs][:2] * 2)
        given = [[source(n, case) for n in each.split(",")] for each in case.inputs.split()]
        result = layer(*(each if each[1:] else each[0] for each in given))
        column = Column(1 if case.adapts else _SIZES.get(case.inputs, 1))(result)
        outputs[name] = keras.layers.Dense(1)(column)
    model = keras.Model(inputs, outputs)
    model.compile(optimizer or keras.optimizers.Adam(0.01, epsilon=1e-3), "mse", jit_compile=False)
    return model


def batches(cases, size=4):
    """The last one is shorter."""
    features = {name: DATA[name] for name in names_in(cases)}
    return tf.data.Dataset.from_tensor_slices((features, dict.fromkeys(cases, TARGETS))).batch(size)


def estimator(folder, build, replicas=1, **config):
    return model_to_estimator(
        build, folder, RunConfig(train_distribute=toy.mirrored(replicas), **config)
    )


def predictions(trained, data):
    found = list(trained.predict(lambda: data, yield_single_examples=False))
    return {name: np.concatenate([each[name] for each in found]) for name in found[0]}


def served(export, data):
    signature = (model := tf.saved_model.load(export)).signatures["serving_default"]
    found = [signature(**named_tensors.request(features)) for features, *_ in data]
    del model
    return {name: np.concatenate([each[name] for each in found]) for name in found[0]}


def differences(folder, build, data, *, build_afresh=None, replicas=2, tolerance=2e-5):
    """Each output that is not what Keras gives, with the way in which it was asked for."""
    keras.utils.set_random_seed(0)
    model = build()
    # Built inside `fit`'s step, ScheduleFreeAdamW would reset its state at every step.
    model.optimizer.build(model.trainable_variables)
    model.fit(data, verbose=0, shuffle=False)
    weights = model.get_weights()
    expected = model.predict(data, verbose=0)
    model.set_weights(weights)  # a stateful layer has moved on
    estimator(folder / "one", build).train(lambda: data)
    fresh = estimator(folder / "one", build_afresh or build, tf_random_seed=1)
    found = {"fresh": predictions(fresh, data)}
    found["export"] = served(fresh.export_saved_model(folder / "export"), data)
    if replicas > 1:
        several = estimator(folder / "several", build, replicas, sync_batch_norm=True)
        found["replicas"] = predictions(several.train(lambda: data), data)
    expected = expected if isinstance(expected, dict) else {"output": expected}
    return {
        f"{name}: {way}": float(np.max(np.abs(own[name] - values)))
        for way, own in found.items()
        for name, values in expected.items()
        if not np.allclose(own[name], values, rtol=tolerance, atol=tolerance)
    }


def _dtype(values):
    return "string" if values.dtype == object else values.dtype.name
