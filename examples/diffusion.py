"""A small diffusion model that learns to draw MNIST's digits.

    python examples/diffusion.py --data_dir DIR

A U-Net learns the velocity that turns an image into noise (Salimans and Ho, arXiv:2202.00512).
Prediction walks back from noise to an image, by DDIM (Song et al., arXiv:2010.02502). Each
evaluation draws a grid of samples. Without DIR, TensorFlow Datasets downloads MNIST.
"""

from dataclasses import dataclass
from typing import Any

from official.mnist import mnist_main
from official.utils import EstimatorSpec, Experiment, InputContext, ModeKeys
from official.utils import Networks, Optimizers, Outcome, Recipe, RunSettings, Scope, model, setting
from official.utils.data.order import index_batches

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

SHAPE = (28, 28, 1)


@dataclass(frozen=True, kw_only=True)
class DiffusionSettings(RunSettings):
    width: PositiveInt = setting(32, "The U-Net's channels at 14x14.", scope=Scope.MODEL)
    depth: NonNegativeInt = setting(3, "The number of its blocks at 7x7.", scope=Scope.MODEL)
    learning_rate: PositiveFloat = setting(3e-3, "Adam's highest rate.")
    sampling_steps: PositiveInt = setting(20, "The steps from noise to an image.", scope=Scope.FREE)
    model_dir: str = "runs/diffusion"
    train_epochs: float = 3


def block(x: Any, time: Any) -> Any:
    """A residual block that is told the time, and starts as the identity."""
    width = x.shape[-1]
    y = layers.Conv2D(width, 3, padding="same")(ops.silu(x)) + layers.Dense(width)(time)
    return x + layers.Conv2D(width, 3, padding="same", kernel_initializer="zeros")(ops.silu(y))


def networks(params: DiffusionSettings) -> Networks:
    images, angle = keras.Input(SHAPE), keras.Input((1, 1, 1))
    waves = ops.cos(angle * np.arange(1, 33, dtype=np.float32))
    time = layers.Dense(2 * params.width, "silu")(waves)
    skip = block(layers.Conv2D(params.width, 2, strides=2)(images), time)
    x = layers.Conv2D(2 * params.width, 2, strides=2)(skip)
    for _ in range(params.depth):
        x = block(x, time)
    x = block(skip + layers.Conv2DTranspose(params.width, 2, strides=2)(x), time)
    velocity = layers.Conv2DTranspose(1, 2, strides=2, dtype="float32")(x)
    return {"unet": keras.Model([images, angle], velocity)}


def optimizers(params: DiffusionSettings) -> Optimizers:
    warmup = params.total_steps // 20
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, params.total_steps - warmup, warmup_target=params.learning_rate, warmup_steps=warmup
    )
    return {"unet": keras.optimizers.Adam(rate, beta_2=0.99, global_clipnorm=1.0)}


def denoised(unet: keras.Model, noise: tf.Tensor, steps: int) -> tf.Tensor:
    """Turns the angle from a right one, which is pure noise, back to zero, which is an image."""
    turn = np.pi / 2 / steps

    def step(angle: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return angle - turn, np.cos(turn) * x - np.sin(turn) * unet([x, angle])

    start = tf.fill([tf.shape(noise)[0], 1, 1, 1], np.pi / 2)
    return tf.while_loop(lambda *_: True, step, (start, noise), maximum_iterations=steps)[1]


@model(networks, optimizers, settings=DiffusionSettings)
def model_fn(
    images: tf.Tensor, labels: None, mode: ModeKeys, params: DiffusionSettings, networks: Networks
) -> EstimatorSpec:
    """`images` have pixels from -1 to 1. To predict, give normal noise in their place."""
    if mode == ModeKeys.PREDICT:
        drawn = denoised(networks["unet"], images, params.sampling_steps)
        return EstimatorSpec(mode, {"images": tf.clip_by_value((drawn + 1) / 2, 0, 1)})
    # keras.random follows the run's seed and step, and repeats itself in every evaluation.
    noise = keras.random.normal(tf.shape(images))
    angle = keras.random.uniform([tf.shape(images)[0], 1, 1, 1], 0, np.pi / 2)
    noisy = tf.cos(angle) * images + tf.sin(angle) * noise
    velocity = tf.cos(angle) * noise - tf.sin(angle) * images
    errors = networks["unet"]([noisy, angle], training=mode == ModeKeys.TRAIN) - velocity
    return EstimatorSpec(mode, losses={"unet": tf.reduce_mean(errors**2, [1, 2, 3])})


def input_fn(
    is_training: bool,
    batch_size: int,
    params: DiffusionSettings,
    num_epochs: int | None = 1,
    context: InputContext | None = None,
) -> tf.data.Dataset:
    data = mnist_main.load(params.data_dir, params)
    images = tf.constant((data.train if is_training else data.test).images)
    batches = index_batches(
        len(images), batch_size, is_training=is_training, num_epochs=num_epochs, context=context
    )
    return batches.map(lambda rows, seeds: tf.cast(tf.gather(images, rows), tf.float32) / 127.5 - 1)


def grid(outcome: Outcome, side: int = 8) -> np.ndarray:
    """Draws a square of samples, from the same noise at each evaluation."""
    noise = tf.random.stateless_normal([side * side, *SHAPE], seed=(0, 0))
    rows = outcome.predict(lambda: tf.data.Dataset.from_tensors(noise))
    images = [row["images"] for row in rows]
    square = np.vstack([np.hstack(images[n * side : (n + 1) * side]) for n in range(side)])
    return (255 * square).round().astype(np.uint8)


def plan(settings: DiffusionSettings) -> Experiment:
    data = mnist_main.load(settings.data_dir, settings)
    return Experiment.of(
        model_fn,
        input_fn,
        settings.replace(num_train_examples=len(data.train.images)),
        dataset_name="MNIST",
        metric="loss",
        higher_is_better=False,
        eval_examples=len(data.test.images),
        **data.identities(settings.data_origin(settings.data_dir)),  # the train_data and eval_data
        pictures={"samples": grid},
    )


small = {"use_synthetic_data": True, "width": 4, "depth": 0, "sampling_steps": 2, "train_steps": 20}
recipe = Recipe(DiffusionSettings, plan, small=small, model_fn=model_fn)

if __name__ == "__main__":
    recipe.main()
