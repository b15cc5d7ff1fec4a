"""DCGAN on MNIST, CIFAR-10 or your own images, with the recipe of tensorflow/tpu.

    python -m official.gan.dcgan_main --dataset mnist --data_dir DIR --feature_model runs/mnist

Each evaluation writes a grid of samples to generated_images/. With --feature_model, the run folder
of a classifier, it also measures the Frechet distance and how many classes the samples cover.
"""

from functools import partial

import numpy as np
import tensorflow as tf

from official.gan import inputs, losses, quality, real_images
from official.gan.inputs import Features
from official.gan.settings import DcganSettings
from official.models import dcgan
from official.utils import (
    DataIdentity,
    EstimatorSpec,
    Every,
    Experiment,
    InputContext,
    ModeKeys,
    Networks,
    Optimizers,
    Outcome,
    Recipe,
    Serving,
    WarmStart,
    model,
)
from official.utils.training.optimizers import Adam

GRID_ROWS, GRID_COLUMNS = 10, 8


def networks(params: DcganSettings) -> Networks:
    """Builds the generator and the discriminator.

    Batch norm is left out where it would mix examples whose gradient is penalised, or undo a
    spectral norm.
    """
    return {
        "generator": dcgan.generator(params.architecture, params.noise_dim),
        "discriminator": dcgan.discriminator(
            params.architecture,
            batch_norm=not (params.has_penalty or params.spectral_norm),
            spectral_norm=params.spectral_norm,
        ),
    }


def optimizers(params: DcganSettings) -> Optimizers:
    adam = partial(Adam, params.learning_rate, beta_1=params.beta_1, beta_2=params.beta_2)
    return {"generator": Every(params.discriminator_steps, adam()), "discriminator": adam()}


def serving(params: DcganSettings) -> Serving:
    return Serving(
        tf.TensorSpec([None, params.noise_dim], tf.float32),
        lambda noise: {"random_noise": noise},
        draw=partial(tf.random.stateless_normal, [params.noise_dim]),
    )


def warm_start(params: DcganSettings) -> WarmStart | None:
    """Initial weights load whole, since neither network has a head to replace."""
    source = params.pretrained_model_checkpoint_path
    return WarmStart(source, reset_head=False) if source else None


@model(networks, optimizers, settings=DcganSettings, serving_fn=serving, warm_start_fn=warm_start)
def dcgan_model_fn(
    features: Features, labels: None, mode: ModeKeys, params: DcganSettings, networks: Networks
) -> EstimatorSpec:
    """Generates images, and gives each network its loss.

    The features are `random_noise`, `real_images` in [-1, 1] and, for a penalty, `real_share`.
    """
    training = mode == ModeKeys.TRAIN
    generated = networks["generator"](features["random_noise"], training=training)
    predictions = {
        "generated_images": tf.saturate_cast(tf.round((generated + 1) * 127.5), tf.uint8)
    }
    if not (training or (mode == ModeKeys.EVAL and params.eval_loss)):
        return EstimatorSpec(mode, predictions)

    real, discriminator = (
        features["real_images"],
        partial(networks["discriminator"], training=training),
    )
    options = {"label_smoothing": params.label_smoothing} if params.has_labels else {}
    loss = losses.BY_NAME[params.loss](discriminator(real), discriminator(generated), **options)
    penalties = []
    if params.has_penalty:
        penalty = losses.gradient_penalty(discriminator, real, generated, features["real_share"])
        penalties.append(params.gradient_penalty_weight * penalty)
    terms = {"generator": loss.generator, "discriminator": [loss.discriminator, *penalties]}
    return EstimatorSpec(mode, predictions, terms)


def input_fn(
    is_training: bool, params: DcganSettings, context: InputContext | None = None
) -> tf.data.Dataset:
    """Returns batches of noise and of the images that `params` name. An Estimator passes both."""
    data = real_images.load(params)
    if is_training:
        return inputs.training(data.train, params, context)
    return inputs.evaluation(data.test, params.eval_samples, params, context)


def grid(params: DcganSettings, outcome: Outcome) -> np.ndarray:
    """Samples of the same noise each time, as one image."""
    noise = {"random_noise": inputs.fixed_noise(GRID_ROWS * GRID_COLUMNS, params.noise_dim)}
    rows = outcome.predict(lambda: tf.data.Dataset.from_tensors(noise))
    samples = np.array([row["generated_images"] for row in rows])
    return np.vstack([np.hstack(list(row)) for row in np.split(samples, GRID_ROWS)])


def plan(settings: DcganSettings) -> Experiment:
    data, count, judge = real_images.load(settings), settings.eval_samples, None
    # Evenly spaced, since a set may be sorted by class or by writer.
    real = data.test[np.linspace(0, len(data.test) - 1, min(count, len(data.test)), dtype=int)]
    if settings.feature_model:
        judge = quality.Judge(quality.load_extractor(settings.feature_model, real.shape[-1]), real)
    origin = settings.data_origin(", ".join(settings.train_data_file) or settings.data_dir)
    return Experiment(
        model_fn=dcgan_model_fn.with_data(score_fn=judge),
        params=settings.replace(num_train_examples=len(data.train)),
        train_input_fn=partial(inputs.training, data.train, settings),
        eval_input_fn=partial(inputs.evaluation, real, count, settings),
        dataset_name=data.name,
        metric="frechet_distance" if judge else None,
        higher_is_better=False,
        eval_examples=count,
        train_data=DataIdentity.of(origin, len(data.train), data.train),
        eval_data=DataIdentity.of(", ".join(settings.test_data_file) or origin, len(real), real),
        raw_examples=inputs.fixed_noise(2, settings.noise_dim),
        pictures={"generated_images/gen": partial(grid, settings)},
    )


recipe = Recipe(
    DcganSettings,
    plan,
    small={"use_synthetic_data": True, "width": 4, "batch_size": 8, "eval_samples": 13},
)

if __name__ == "__main__":
    recipe.main()
