"""A recipe that trains in milliseconds. `python -m tests.toy` is a main like any other."""

from dataclasses import dataclass
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from official.utils import (
    Estimator,
    Every,
    Experiment,
    ModeKeys,
    Recipe,
    RunConfig,
    RunSettings,
    Scope,
    Subset,
    Weighted,
    model,
    setting,
)
from official.utils.data.order import index_batches
from official.utils.training.classification import classifier_spec

TRAIN_SIZE, EVAL_SIZE = 64, 50


@dataclass(frozen=True, kw_only=True)
class ToySettings(RunSettings):
    classes: int = setting(3, "", scope=Scope.MODEL)
    batch_norm: bool = setting(False, "", scope=Scope.MODEL)
    dropout: float = 0.0
    learning_rate: float = 0.1
    adam: bool = False
    clip: float | None = None
    decay: bool = False
    weighted: bool = False
    embedded: bool = setting(False, "Look up a row for each positive feature.", scope=Scope.MODEL)
    every: int = 1
    """The last layer learns once in this many steps."""
    one_epoch: bool = False
    """The training input ends after each epoch."""
    poison_step: int | None = setting(None, "This step's batch is NaN.", scope=Scope.FREE)
    batch_size: int = 16
    num_train_examples: int | None = TRAIN_SIZE


class PositiveRows(keras.Layer):
    """Its gradient is sparse, with a number of rows that depends on the data."""

    def build(self, shape):
        self.table = self.add_weight(shape=(8, 4), name="table")

    def call(self, inputs):
        example, column = tf.unstack(tf.where(inputs > 0), axis=1)
        found = tf.gather(self.table, column)
        return inputs + tf.math.unsorted_segment_sum(found, example, tf.shape(inputs)[0])


def networks(params):
    layers = [keras.Input((4,)), *([PositiveRows()] if params.embedded else [])]
    layers += [keras.layers.Dense(8, use_bias=False)]
    layers += [keras.layers.BatchNormalization(momentum=0.5)] if params.batch_norm else []
    layers += [keras.layers.Activation("tanh"), keras.layers.Dropout(params.dropout)]
    return {"net": keras.Sequential([*layers, keras.layers.Dense(params.classes)])}


def optimizers(params):
    rate = params.learning_rate
    if params.decay:
        rate = keras.optimizers.schedules.CosineDecay(rate, params.total_steps)
    kind = keras.optimizers.Adam if params.adam else partial(keras.optimizers.SGD, momentum=0.9)
    make = partial(kind, rate, global_clipnorm=params.clip)
    if params.every == 1:
        return {"net": make()}
    body = Subset(make(), lambda each: each.shape[-1] != params.classes)
    head = Subset(make(), lambda each: each.shape[-1] == params.classes)
    return {"net": [body, Every(params.every, head)]}


@model(networks, optimizers, settings=ToySettings)
def model_fn(features, labels, mode, params, networks):
    logits = networks["net"](features, training=mode == ModeKeys.TRAIN)
    l2 = 0.01 * tf.add_n([tf.nn.l2_loss(each) for each in networks["net"].trainable_variables])
    terms = [l2]
    if params.weighted:
        terms.append(Weighted(tf.cast(logits, tf.float32) ** 2, tf.abs(features[:, :1])))
    return classifier_spec(mode, logits, labels, network="net", regularizers=terms)


def examples(size):
    features = np.random.default_rng(size).normal(size=(size, 4)).astype(np.float32)
    return features, features[:, :3].argmax(axis=1)


def input_fn(is_training, batch_size=16, poison_step=None, context=None, epochs=None):
    features, labels = examples(TRAIN_SIZE if is_training else EVAL_SIZE)
    first_step = context.start_step + 1 if context else 1

    def load(step, batch):
        rows, seeds = batch
        noise = tf.cast(seeds[:, :1] % 100, tf.float32) / 1000
        noise = tf.where(tf.equal(step, poison_step or -1), np.nan, noise)
        return tf.gather(features, rows) + noise, tf.gather(labels, rows)

    epochs = epochs if is_training else 1
    batches = index_batches(
        len(labels), batch_size, is_training=is_training, num_epochs=epochs, context=context
    )
    return batches.enumerate(first_step).map(load)


train_input = partial(input_fn, True)
eval_input = partial(input_fn, False)


def plan(settings):
    train = partial(input_fn, True, settings.batch_size, settings.poison_step)
    return Experiment(
        model_fn=model_fn,
        params=settings,
        train_input_fn=partial(train, epochs=1) if settings.one_epoch else train,
        eval_input_fn=partial(input_fn, False, settings.batch_size),
        dataset_name="toy",
        eval_examples=EVAL_SIZE,
    )


recipe = Recipe(ToySettings, plan)

EVERY_OPTION = {"iterations_per_loop": 5, "every": 2, "gradient_accumulation_steps": 2}
EVERY_OPTION |= {"weighted": True, "clip": 0.5, "loss_scale": 1024}
EVERY_OPTION |= {"batch_norm": True, "sync_batch_norm": True}
"""Everything that changes how replicas work together."""


def mirrored(replicas, reduction=None):
    if replicas == 1:
        return None
    devices = [f"CPU:{index}" for index in range(replicas)]
    return tf.distribute.MirroredStrategy(devices, reduction)


def estimator(folder, replicas=1, fn=model_fn, warm_start=None, **params):
    return Estimator(fn, folder, RunConfig(train_distribute=mirrored(replicas)), params, warm_start)


def weights(estimator):
    return np.concatenate([each.numpy().ravel() for each in estimator.state.weights.values()])


def run(folder, **overrides):
    return recipe.run({"model_dir": folder, "hooks": (), **overrides})


if __name__ == "__main__":
    recipe.main()
