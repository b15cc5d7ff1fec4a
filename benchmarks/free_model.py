"""A main whose model costs nothing, so that its speed is that of the driver and the input."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import keras
import tensorflow as tf

from official.resnet import cifar10_main
from official.utils import EstimatorSpec, Experiment, ModeKeys, Networks, Recipe, model, setting


@dataclass(frozen=True, kw_only=True)
class FreeSettings(cifar10_main.Cifar10Settings):
    input: Literal["constant", "cifar10", "cifar10_read"] = setting(
        "constant",
        "One number for each example, or CIFAR-10's training input. With cifar10_read the model "
        "also reads a pixel, so that the devices' share of the preprocessing runs too.",
    )


def networks(params: FreeSettings) -> Networks:
    return {"net": keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])}


@model(networks, lambda params: {"net": keras.optimizers.SGD(1e-6)}, settings=FreeSettings)
def model_fn(
    features: tf.Tensor, labels: Any, mode: ModeKeys, params: FreeSettings, networks: Networks
) -> EstimatorSpec:
    reads_pixel = params.input == "cifar10_read" or labels is None
    numbers = features[:, 0, 0, :1] if reads_pixel else tf.cast(labels[:, None], tf.float32)
    outputs = networks["net"](numbers)[:, 0]
    return EstimatorSpec(mode, {"outputs": outputs}, {"net": outputs})


def plan(settings: FreeSettings) -> Experiment:
    def constant() -> tf.data.Dataset:
        size = settings.batch_size
        batch = tf.ones([size, 1, 1, 1]), tf.ones([size], tf.int32)
        return tf.data.Dataset.from_tensors(batch).repeat()

    experiment = dataclasses.replace(
        cifar10_main.plan(settings), model_fn=model_fn, eval_input_fn=None
    )
    if settings.input == "constant":
        return dataclasses.replace(experiment, train_input_fn=constant)
    return experiment


recipe = Recipe(FreeSettings, plan)

if __name__ == "__main__":
    recipe.main()
