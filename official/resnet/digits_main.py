"""A small ResNet on the handwritten digits that scikit-learn ships. Nothing is downloaded.

    python -m official.resnet.digits_main

It stops at 97% accuracy on 360 held-out images, and exports.
The digits are from the UCI repository, by Alpaydin and Kaynak.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import keras
import numpy as np
import tensorflow as tf
from pydantic import PositiveFloat, PositiveInt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from official.models.resnet import ResNet, cifar_architecture
from official.utils import (
    Classes,
    EstimatorSpec,
    Experiment,
    InputContext,
    ModeKeys,
    Networks,
    Optimizers,
    Recipe,
    RunSettings,
    Serving,
    model,
    setting,
)
from official.utils.data.images import transforms
from official.utils.data.images.in_memory import ImageSet, Split, numbered_classes, unchanged
from official.utils.flags.fields import Path
from official.utils.training.classification import classifier_spec

SHAPE = (8, 8, 1)
LABEL_NAMES = numbered_classes(10)


@dataclass(frozen=True, kw_only=True)
class DigitsSettings(RunSettings):
    refused: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ["data_dir", "use_synthetic_data"], "the digits come with scikit-learn"
    )

    learning_rate: PositiveFloat = setting(
        0.05, "The first learning rate, which then decays as a cosine.", "learn_rate"
    )
    model_dir: Path = "runs/digits"
    train_epochs: PositiveInt | PositiveFloat = 20
    stop_threshold: float | None = 0.97
    num_train_examples: PositiveInt | None = 1437


def networks(params: DigitsSettings) -> Networks:
    return {"resnet": ResNet(cifar_architecture(8), num_classes=len(LABEL_NAMES), channels=1)}


def optimizers(params: DigitsSettings) -> Optimizers:
    schedule = keras.optimizers.schedules.CosineDecay(params.learning_rate, params.total_steps)
    return {"resnet": keras.optimizers.SGD(schedule, momentum=0.9)}


def serving(params: DigitsSettings) -> Serving:
    """Standardising makes scikit-learn's pixels, 0 to 16, and a PNG's, 0 to 255, alike."""
    return transforms.fixed_size_serving(SHAPE, transforms.standardize, LABEL_NAMES)


@model(networks, optimizers, settings=DigitsSettings, serving_fn=serving)
def model_fn(
    features: tf.Tensor,
    labels: tf.Tensor | None,
    mode: ModeKeys,
    params: DigitsSettings,
    networks: Networks,
) -> EstimatorSpec:
    logits = networks["resnet"](features, training=mode == ModeKeys.TRAIN)
    return classifier_spec(mode, logits, labels, network="resnet")


def load() -> ImageSet:
    digits = load_digits()
    images = digits.images.astype(np.uint8)[..., None]
    train, test = train_test_split(
        np.arange(len(images)), test_size=0.2, stratify=digits.target, random_state=0
    )
    train, test = (Split(images[rows], digits.target[rows]) for rows in (train, test))
    return ImageSet(train, test, LABEL_NAMES)


def input_fn(
    is_training: bool,
    batch_size: int,
    num_epochs: int | None = 1,
    context: InputContext | None = None,
) -> tf.data.Dataset:
    return load().batches(
        is_training,
        batch_size,
        unchanged,
        num_epochs=num_epochs,
        context=context,
        expand=transforms.standardize,
    )


def plan(settings: DigitsSettings) -> Experiment:
    data = load()
    return Experiment.of(
        model_fn,
        input_fn,
        settings.replace(num_train_examples=len(data.train)),
        dataset_name="digits",
        eval_examples=len(data.test),
        **data.identities("scikit-learn's digits"),
        raw_examples=data.test.images[:3],
        classes=Classes(LABEL_NAMES, data.test_picture),
    )


recipe = Recipe(DigitsSettings, plan, model_fn=model_fn)
digits_model_fn = model_fn

if __name__ == "__main__":
    recipe.main()
