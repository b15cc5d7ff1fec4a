"""Trains one model with Keras's `fit` and with the Estimator, and names what differs.

Tracing costs more than anything else here, so a model has many cases side by side.
"""

import keras
import numpy as np
import tensorflow as tf

from official.utils import RunConfig, model_to_estimator
from official.utils.export import named_tensors
from tests import toy
from tests.keras_walk.layers import DATA, ROWS, Scale

TARGETS = np.random.default_rng(1).normal(size=(ROWS, 1)).astype(np.float32)
_SIZES = {"photo": 255, "far": 100}


class Columns(keras.Layer):
    """Mixes each of several outputs into one number, with fixed weights."""

    def call(self, outputs):
        def column(values):
            size = int(np.prod(values.shape[1:]))
            mixture = np.cos(np.arange(size, dtype=np.float32))[:, None] / size**0.5
            return tf.reshape(tf.cast(values, tf.float32), [-1, size]) @ mixture

        return tf.concat(list(map(column, outputs)), axis=1)

    def compute_output_spec(self, outputs):
        return keras.KerasTensor((None, len(outputs)))


def names_in(cases):
    names = (each.inputs.replace(",", " ").split() for each in cases.values())
    return sorted({name for each in names for name in each})


def side_by_side(cases, *, adapt=True, batch_size=None):
    """A compiled model with a column of output for each case, and a trained factor for each."""
    inputs = {
        name: keras.Input(DATA[name].shape[1:], batch_size, _dtype(DATA[name]), name=name)
        for name in names_in(cases)
    }

    def source(name, case):
        has_gradient = inputs[name].dtype == "float32" and case.is_smooth and not case.adapts
        return Scale(shape=())(inputs[name]) if has_gradient else inputs[name]

    outputs = []
    for case in cases.values():
        layer = case.make()
        if case.adapts:  # without `adapt`, to other data
            layer.adapt(DATA[case.inputs] if adapt else DATA[case.inputs][:2] * 2)
        given = [[source(n, case) for n in each.split(",")] for each in case.inputs.split()]
        outputs.append(layer(*(each if each[1:] else each[0] for each in given)))
    sizes = [1 if each.adapts else _SIZES.get(each.inputs, 1) for each in cases.values()]
    columns = keras.layers.Rescaling(list(1 / np.array(sizes)))(Columns()(outputs))
    model = keras.Model(inputs, Scale(shape=(len(cases),))(columns))
    model.compile(keras.optimizers.SGD(0.02), summed_errors, jit_compile=False)
    return model


def summed_errors(labels, outputs):
    """So that a case learns as much among many as alone."""
    return tf.reduce_sum(tf.square(tf.tanh(outputs) - labels), axis=1)


def batches(cases, size=4):
    """Three of one size, though their spec leaves it open. `fit` would trace again for another."""
    features = {name: DATA[name] for name in names_in(cases)}
    return tf.data.Dataset.from_tensor_slices((features, TARGETS)).batch(size)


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


def differences(folder, build, data, names, *, build_afresh=None, replicas=2, tolerance=2e-5):
    """The name of each column that is not what Keras gives, with the way that it was asked for."""
    keras.utils.set_random_seed(0)
    model = build()
    # Built inside `fit`'s step, ScheduleFreeAdamW would reset its state at every step.
    model.optimizer.build(model.trainable_variables)
    model.fit(data, verbose=0, shuffle=False)
    expected = model.predict(data, verbose=0)
    estimator(folder / "one", build).train(lambda: data)
    fresh = estimator(folder / "one", build_afresh or build, tf_random_seed=1)
    found = {"fresh": predictions(fresh, data)}
    found["export"] = served(fresh.export_saved_model(folder / "export"), data)
    if replicas > 1:
        several = estimator(folder / "several", build, replicas, sync_batch_norm=True)
        found["replicas"] = predictions(several.train(lambda: data), data)
    return {
        f"{name}: {way}": float(np.max(np.abs(column - wanted)))
        for way, own in found.items()
        for name, column, wanted in zip(names, own["output"].T, expected.T, strict=True)
        if not np.allclose(column, wanted, rtol=tolerance, atol=tolerance)
    }


def _dtype(values):
    return "string" if values.dtype == object else values.dtype.name
