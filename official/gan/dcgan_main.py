"""DCGAN on MNIST, CIFAR-10 or your own images, with the recipe of tensorflow/tpu.

    python -m official.gan.dcgan_main --dataset mnist --data_dir DIR --feature_model runs/mnist

Each evaluation writes a grid of samples to generated_images/. With --feature_model, the run folder
of a classifier, it also measures the Frechet distance and how many classes the samples cover.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import tensorflow as tf
from pydantic import Field, PositiveFloat, PositiveInt

from official.gan import inputs, losses, quality, real_images
from official.gan.inputs import Features
from official.gan.settings import GanSettings, Objective
from official.models import dcgan
from official.utils import (
    EstimatorSpec,
    Every,
    Experiment,
    InputContext,
    ModeKeys,
    Networks,
    Optimizers,
    Recipe,
    Scope,
    WarmStart,
    group,
    input_of,
    model,
    setting,
)
from official.utils.flags.fields import Beta
from official.utils.training.optimizers import Adam


@dataclass(frozen=True, kw_only=True)
class DcganSettings(GanSettings):
    noise_dim: Annotated[int, Field(ge=1, le=4096)] = setting(
        64,
        "The length of the random vector that the generator turns into an image.",
        scope=Scope.MODEL,
    )
    width: Annotated[int, Field(ge=1, le=512)] = setting(
        64,
        "The number of filters in the layers next to the image. The other layers grow in "
        "proportion.",
        scope=Scope.MODEL,
    )
    objective = group(Objective)
    learning_rate: PositiveFloat = setting(2e-4, "Adam's learning rate, for both networks.")
    beta_1: Beta = setting(0.5, "The decay of Adam's running mean of the gradient.")
    beta_2: Beta = setting(0.999, "The decay of Adam's running mean of the squared gradient.")
    batch_size: PositiveInt = 1024
    train_steps: PositiveInt | None = 10_000


def networks(params: DcganSettings) -> Networks:
    """Builds the generator and the discriminator.

    Batch norm is left out where it would mix examples whose gradient is penalised, or undo a
    spectral norm.
    """
    return {
        "generator": dcgan.generator(params.architecture, params.noise_dim),
        "discriminator": dcgan.discriminator(
            params.architecture,
            batch_norm=not (params.objective.has_penalty or params.spectral_norm),
            spectral_norm=params.spectral_norm,
        ),
    }


def optimizers(params: DcganSettings) -> Optimizers:
    adam = partial(Adam, params.learning_rate, beta_1=params.beta_1, beta_2=params.beta_2)
    return {"generator": Every(params.discriminator_steps, adam()), "discriminator": adam()}


@model(
    networks,
    optimizers,
    settings=DcganSettings,
    serving_fn=inputs.serving,
    warm_start_fn=partial(WarmStart.whole, main="official.gan.dcgan_main"),
    data_fn=quality.with_scores,
)
def model_fn(
    features: Features, labels: None, mode: ModeKeys, params: DcganSettings, networks: Networks
) -> EstimatorSpec:
    """Generates images, and gives each network its loss.

    The features are `random_noise`, `real_images` in [-1, 1] and, for a penalty, `real_share`.
    """
    training = mode == ModeKeys.TRAIN
    generated = networks["generator"](features["random_noise"], training=training)
    pixels = tf.saturate_cast(tf.round((generated + 1) * 127.5), tf.uint8)
    predictions = {"generated_images": pixels}
    if not (training or (mode == ModeKeys.EVAL and params.eval_loss)):
        return EstimatorSpec(mode, predictions)

    real = features["real_images"]
    discriminator = partial(networks["discriminator"], training=training)
    options = {"label_smoothing": params.label_smoothing} if params.objective.has_labels else {}
    loss = losses.BY_NAME[params.loss](discriminator(real), discriminator(generated), **options)
    penalties = []
    if params.objective.has_penalty:
        penalty = losses.gradient_penalty(discriminator, real, generated, features["real_share"])
        penalties.append(params.gradient_penalty_weight * penalty)
    terms = {"generator": loss.generator, "discriminator": [loss.discriminator, *penalties]}
    return EstimatorSpec(mode, predictions, terms)


@input_of(model_fn)
def input_fn(
    is_training: bool,
    params: Any = None,
    context: InputContext | None = None,
    data: real_images.RealImages | None = None,
) -> tf.data.Dataset:
    """Returns batches of noise and of the images that `params` name, which `data` may hold."""
    data = data or real_images.load(params)
    if is_training:
        return inputs.training(data.train, params, context)
    return inputs.evaluation(data.test, params, context)


def plan(settings: DcganSettings) -> Experiment:
    data = real_images.load(settings)
    judge = quality.Judge.of(settings.feature_model, data.test) if settings.feature_model else None
    return Experiment.of(
        model_fn.with_data(score_fn=judge),
        input_fn,
        settings.with_derived(num_train_examples=len(data.train)),
        data,
        dataset_name=data.name,
        metric="frechet_distance" if judge else None,
        higher_is_better=False,
        eval_examples=settings.eval_samples,
        **data.identities(settings),
        raw_examples=inputs.fixed_noise(2, settings.noise_dim),
        pictures={"generated_images/gen": partial(quality.grid, settings)},
    )


recipe = Recipe(
    DcganSettings,
    plan,
    small={"use_synthetic_data": True, "width": 4, "batch_size": 8, "eval_samples": 13},
    model_fn=model_fn,
)
dcgan_model_fn = model_fn

if __name__ == "__main__":
    recipe.main()
