"""Every optimizer of Keras, and every option that they share, steps as it does under `fit`."""

import inspect
from functools import partial

import keras
import numpy as np
import pytest
from keras import optimizers

from official.utils import InputError
from tests.keras_walk import comparison, layers

_PLAIN = ("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lamb", "Lion")
_PLAIN += ("Muon", "Nadam", "RMSprop", "SGD", "ScheduleFreeAdamW")
_ADAM = partial(optimizers.Adam, 0.05, epsilon=1e-3)
OPTIMIZERS = {name: partial(getattr(optimizers, name), 0.05) for name in _PLAIN}
OPTIONS = {
    "learning_rate": lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 3), 0.9),
    "weight_decay": partial(_ADAM, weight_decay=0.5),
    "clipnorm": partial(_ADAM, clipnorm=0.01),
    "clipvalue": partial(_ADAM, clipvalue=0.01),
    "global_clipnorm": partial(_ADAM, global_clipnorm=0.01),
    "use_ema": partial(_ADAM, use_ema=True),
    "ema_momentum": partial(_ADAM, use_ema=True, ema_momentum=0.5),
    "ema_overwrite_frequency": partial(_ADAM, use_ema=True, ema_overwrite_frequency=2),
    "name": partial(_ADAM, name="own_name_3"),
}
WHOLE = {
    "LossScaleOptimizer": lambda: optimizers.LossScaleOptimizer(_ADAM(use_ema=True), 8.0, 2),
    "loss_scale_factor": partial(_ADAM, loss_scale_factor=64.0),
}
"""These cannot be inside a MultiOptimizer, which the others share."""
REFUSED = {"gradient_accumulation_steps": partial(_ADAM, gradient_accumulation_steps=2)}


class Mix(keras.Layer):
    """Has a weight that gets no gradient in training, and so must not decay."""

    def build(self, shape):
        self.kernel, self.unused = (self.add_weight(shape=(2, 2), name=n) for n in ("a", "b"))

    def call(self, inputs, training=False):
        outputs = inputs @ self.kernel.value
        return outputs if training else outputs + self.unused.value[0]


def build(makers):
    """For each optimizer an embedding with repeated ids, and a dense weight."""
    ids, outputs = keras.Input((3,), dtype="int64", name="ids"), []
    for name in makers:
        # Keras's `fit` fails on a sparse gradient with this option, and a penalty makes it dense.
        penalty = "l2" if name == "loss_scale_factor" else None
        table = keras.layers.Embedding(9, 2, "uniform", penalty, name=f"{name}.table")
        outputs.append(Mix(name=f"{name}.mix")(table(ids)))
    own = {name: make() for name, make in makers.items()}
    optimizer = optimizers.MultiOptimizer(lambda each: own[each.path.partition(".")[0]])
    model = keras.Model({"ids": ids}, comparison.Columns()(outputs))
    optimizer = optimizer if len(own) > 1 else own[name]
    model.compile(optimizer, comparison.summed_errors, jit_compile=False)
    return model


def batches():
    return comparison.batches({"": layers.LAYERS["Embedding"]})


def differences(folder, makers):
    return comparison.differences(folder, partial(build, makers), batches(), makers)


def test_every_optimizer_and_option_has_a_case():
    kinds = (each for each in vars(optimizers).values() if inspect.isclass(each))
    names = {each.__name__ for each in kinds if issubclass(each, keras.Optimizer)}
    assert not names - {*OPTIMIZERS, *WHOLE, "MultiOptimizer", "Optimizer"}
    base = next(each for each in keras.Optimizer.mro() if each.__name__ == "BaseOptimizer")
    options = {*inspect.signature(base.__init__).parameters} - {"self", "kwargs"}
    assert not options - {*OPTIONS, *WHOLE, *REFUSED}


@pytest.mark.parametrize(
    "makers",
    [
        {"Adagrad": OPTIMIZERS["Adagrad"], "use_ema": OPTIONS["use_ema"]},
        pytest.param(OPTIMIZERS, marks=pytest.mark.exhaustive),
        pytest.param(OPTIONS, marks=pytest.mark.exhaustive),
        *(pytest.param({name: make}, marks=pytest.mark.slow) for name, make in WHOLE.items()),
    ],
    ids=lambda makers: next(iter(makers)),
)
def test_optimizers_agree_with_fit(tmp_path, makers):
    assert differences(tmp_path, makers) == {}


@pytest.mark.parametrize("name", REFUSED)
def test_an_option_that_cannot_be_honoured_is_named(tmp_path, name):
    with pytest.raises(InputError, match=name):
        comparison.estimator(tmp_path, partial(build, {name: REFUSED[name]}))


def test_an_optimizer_that_copies_the_weights_starts_from_those_that_were_put_in(tmp_path):
    make = partial(build, {"free": OPTIMIZERS["ScheduleFreeAdamW"]})
    data = batches()
    estimator, model = comparison.estimator(tmp_path, make), make()
    estimator.networks["model"].set_weights(model.get_weights())
    model.optimizer.build(model.trainable_variables)
    model.fit(data, verbose=0, shuffle=False)
    found = estimator.train(lambda: data).networks["model"].get_weights()
    for own, expected in zip(found, model.get_weights(), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-5)
