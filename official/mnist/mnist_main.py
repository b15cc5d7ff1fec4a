"""A convolutional network, or softmax regression, on MNIST.

    python -m official.mnist.mnist_main --model cnn --data_dir DIR

DIR holds the four IDX files, plain or gzipped, or is a TFDS folder. Without it, TFDS downloads
MNIST.
"""

from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from pydantic import PositiveFloat, PositiveInt

from official.models import mnist as architectures
from official.utils import (
    Classes,
    EstimatorSpec,
    Experiment,
    InputContext,
    InputError,
    ModeKeys,
    Networks,
    Optimizers,
    Recipe,
    RunSettings,
    Scope,
    Serving,
    input_of,
    model,
    setting,
)
from official.utils.data.datasets import mnist
from official.utils.data.images import in_memory, transforms
from official.utils.files import PathLike
from official.utils.flags.fields import Path
from official.utils.training.classification import classifier_spec

NETWORKS = {
    "cnn": (architectures.cnn, 1e-3),
    "linear": (architectures.linear, 5e-3),
}
"""By the name that --model takes: the function that builds it, and its default learning rate."""


@dataclass(frozen=True, kw_only=True)
class MnistSettings(RunSettings):
    model: str = setting("cnn", f"The architecture: {' or '.join(NETWORKS)}.", scope=Scope.MODEL)
    learning_rate: PositiveFloat | None = setting(
        None,
        "Adam's first learning rate, which then decays as a cosine. Unset: 0.001, or 0.005 for "
        "linear.",
    )
    model_dir: Path = "runs/mnist"
    batch_size: PositiveInt = 100
    train_epochs: PositiveInt | PositiveFloat = 2
    num_train_examples: PositiveInt | None = mnist.NUM_TRAIN_IMAGES

    def validate(self) -> None:
        super().validate()
        if self.model not in NETWORKS:
            raise InputError(f"model should be one of {', '.join(NETWORKS)}; got {self.model!r}")


def preprocess(batch: tf.Tensor, seeds: tf.Tensor | None = None) -> tf.Tensor:
    return tf.cast(batch, tf.float32) / 255


def networks(params: MnistSettings) -> Networks:
    return {"mnist": NETWORKS[params.model][0]()}


def optimizers(params: MnistSettings) -> Optimizers:
    rate = params.learning_rate or NETWORKS[params.model][1]
    schedule = keras.optimizers.schedules.CosineDecay(rate, params.total_steps)
    return {"mnist": keras.optimizers.Adam(schedule)}


def serving(params: MnistSettings) -> Serving:
    names = in_memory.numbered_classes(mnist.NUM_CLASSES)
    return transforms.fixed_size_serving(mnist.SHAPE, preprocess, names, {"divide_by": [255]})


@model(networks, optimizers, settings=MnistSettings, serving_fn=serving)
def model_fn(
    features: tf.Tensor,
    labels: tf.Tensor | None,
    mode: ModeKeys,
    params: MnistSettings,
    networks: Networks,
) -> EstimatorSpec:
    logits = networks["mnist"](features, training=mode == ModeKeys.TRAIN)
    return classifier_spec(mode, logits, labels, network="mnist")


def load(data_dir: PathLike | None, params: RunSettings) -> in_memory.ImageSet:
    """Returns `train` and `test`, each with uint8 `images` and their `labels`."""
    if params.use_synthetic_data:
        return in_memory.synthetic(mnist.SHAPE, mnist.NUM_CLASSES, mnist.NUM_TRAIN_IMAGES)
    return mnist.load(data_dir)


@input_of(model_fn)
def input_fn(
    is_training: bool,
    data_dir: PathLike | None,
    batch_size: int,
    num_epochs: int | None = 1,
    context: InputContext | None = None,
    params: Any = None,
    data: in_memory.ImageSet | None = None,
) -> tf.data.Dataset:
    """Returns batches of images and labels. `data` is what `load` gave, to save reading again."""
    options: dict[str, Any] = {"num_epochs": num_epochs, "context": context, "expand": preprocess}
    data = data or load(data_dir, params)
    return data.batches(is_training, batch_size, in_memory.unchanged, **options)


def plan(settings: MnistSettings) -> Experiment:
    data = load(settings.data_dir, settings)
    return Experiment.of(
        model_fn,
        input_fn,
        settings.replace(num_train_examples=len(data.train)),
        data,
        dataset_name="MNIST",
        eval_examples=len(data.test),
        **data.identities(settings.data_origin(settings.data_dir)),
        raw_examples=data.test.images[:3],
        classes=Classes(data.label_names, data.test_picture),
    )


recipe = Recipe(
    MnistSettings,
    plan,
    small={"use_synthetic_data": True, "batch_size": 16},
    model_fn=model_fn,
    choices={"--model": list(NETWORKS)},
)
mnist_model_fn = model_fn

if __name__ == "__main__":
    recipe.main()
