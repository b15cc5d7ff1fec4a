"""A ResNet that learns features of MNIST without its labels, from a moving average of itself.

    python examples/moco.py --data_dir DIR

A student sees one distortion of an image. Among what its teacher makes of the whole batch, it must
find another distortion of the same image. That is MoCo v3 (Chen et al., arXiv:2104.02057), without
its predictor. Each evaluation fits a linear probe to the features of half of the test images, and
scores it on the rest. Without DIR, TensorFlow Datasets downloads MNIST.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from official.mnist import mnist_main
from official.models.resnet import ResNet, cifar_architecture
from official.utils import EstimatorSpec, Experiment, InputContext, ModeKeys
from official.utils import Networks, Optimizers, Recipe, RunSettings, Scope, model, setting
from official.utils.data.order import index_batches

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.optimizers.schedules import CosineDecay
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class MocoSettings(RunSettings):
    resnet_size: PositiveInt = setting(8, "The ResNet's depth, 6n+2.", scope=Scope.MODEL)
    learning_rate: NonNegativeFloat = setting(3e-3, "Adam's first rate. 0 keeps a random network.")
    teacher_decay: Fraction = setting(0.95, "The teacher's first decay, which rises to 1.")
    temperature: PositiveFloat = setting(0.1, "What the similarities are divided by.")
    model_dir: str = "runs/moco"
    batch_size: int = 64


def encoder(params: MocoSettings) -> keras.Model:
    """A ResNet without a classifier, and a projection of its features to unit vectors."""
    resnet = ResNet(cifar_architecture(params.resnet_size), num_classes=0, channels=1)
    hidden = [layers.Dense(256, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
    unit = [layers.Dense(64), layers.UnitNormalization(dtype="float32")]
    return keras.Sequential([resnet, *hidden, *unit])


def networks(params: MocoSettings) -> Networks:
    student, teacher = encoder(params), encoder(params)
    teacher.set_weights(student.get_weights())
    return {"student": student, "teacher": teacher}


def optimizers(params: MocoSettings) -> Optimizers:
    """The teacher has none, so no gradient changes it."""
    return {"student": keras.optimizers.Adam(CosineDecay(params.learning_rate, params.total_steps))}


def linear_probe(predictions: Any, labels: np.ndarray, params: MocoSettings) -> dict[str, float]:
    features, half = predictions["features"], len(labels) // 2
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    probe.fit(features[:half], labels[:half])
    return {"probe_accuracy": probe.score(features[half:], labels[half:])}


@model(networks, optimizers, settings=MocoSettings, score_fn=linear_probe)
def model_fn(
    images: Any, labels: Any, mode: ModeKeys, params: MocoSettings, networks: Networks
) -> EstimatorSpec:
    student, teacher = networks["student"], networks["teacher"]
    if mode != ModeKeys.TRAIN:
        return EstimatorSpec(mode, {"features": student.layers[0](images, training=False)})

    def decay() -> tf.Tensor:
        gap = CosineDecay(1 - params.teacher_decay, params.total_steps)
        return 1 - gap(tf.compat.v1.train.get_global_step())

    def follow_student() -> None:
        rate = 1 - decay()
        for old, new in zip(teacher.trainable_weights, student.trainable_weights, strict=True):
            old.assign(old + rate * (new - old))

    queries = student(images["student"], training=True) / params.temperature
    keys = tf.stop_gradient(teacher(images["teacher"], training=True))
    all_keys = tf.distribute.get_replica_context().all_gather(keys, axis=0)  # of every replica
    similarities = tf.matmul(queries, all_keys, transpose_b=True)
    losses = {"student": tf.reduce_logsumexp(similarities, 1) - tf.reduce_sum(queries * keys, 1)}
    scalars = {"teacher_decay": decay()}
    return EstimatorSpec(mode, losses=losses, scalars=scalars, after_update=follow_student)


def distorted(images: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
    """Turns, shears, stretches and moves each image, and changes how much ink it has."""
    draw = partial(tf.random.stateless_uniform, [4, 2], minval=-1, maxval=1)
    draws = tf.map_fn(draw, seeds, fn_output_signature=tf.float32)
    matrix = tf.eye(2) + 0.3 * draws[:, :2]
    shift = 13.5 * (1 - tf.reduce_sum(matrix, 2)) + 3 * draws[:, 2]  # 13.5 is the centre
    affine = tf.reshape(tf.concat([matrix, shift[..., None]], 2), [-1, 6])
    moved = keras.ops.image.affine_transform(images, tf.pad(affine, [[0, 0], [0, 2]]))
    gain, gamma = tf.unstack(2 ** draws[:, 3, :, None, None, None], axis=1)
    return gain * moved**gamma


def input_fn(
    is_training: bool,
    batch_size: int,
    params: MocoSettings,
    num_epochs: int | None = 1,
    context: InputContext | None = None,
) -> tf.data.Dataset:
    """Training gets two distortions of each image. Only evaluation gets the labels."""
    data = mnist_main.load(params.data_dir, params)
    split = data.train if is_training else data.test
    pixels, labels = tf.constant(split.images), tf.constant(split.labels, tf.int64)

    def gather(rows: tf.Tensor, seeds: tf.Tensor) -> Any:
        images = tf.cast(tf.gather(pixels, rows), tf.float32) / 255
        if is_training:
            return {"student": distorted(images, seeds), "teacher": distorted(images, ~seeds)}
        return images, tf.gather(labels, rows)

    return index_batches(
        len(labels), batch_size, is_training=is_training, num_epochs=num_epochs, context=context
    ).map(gather)


def plan(settings: MocoSettings) -> Experiment:
    data = mnist_main.load(settings.data_dir, settings)
    return Experiment.of(
        model_fn,
        input_fn,
        settings.replace(num_train_examples=len(data.train.images)),
        dataset_name="MNIST",
        metric="probe_accuracy",
        eval_examples=len(data.test.images),
        **data.identities(settings.data_origin(settings.data_dir)),  # the train_data and eval_data
    )


small = {"use_synthetic_data": True, "batch_size": 16, "train_steps": 20}
recipe = Recipe(MocoSettings, plan, small=small, model_fn=model_fn)

if __name__ == "__main__":
    recipe.main()
