"""ResNet on CIFAR-10, with the recipe of tensorflow/models r1.13.

    python -m official.resnet.cifar10_main --num_gpus 2 --data_dir DIR

DIR is the binary or the Python version, their parent, the downloaded .tar.gz, or a TFDS folder.
Without it, TFDS downloads CIFAR-10. The defaults train ResNet-56 for 182 epochs, for which
tensorflow/models published 92.6% to 93.8%. A shorter run keeps the schedule's shape.
`--recipe fast` trains a network that is built for speed, in minutes on a CPU.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import tensorflow as tf
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from official.models.resnet import DataFormat, ResNet, cifar_architecture
from official.resnet import fast, mlperf_rules, optimization, resnet_run_loop
from official.resnet.compression import origins, techniques
from official.resnet.networks import NETWORKS
from official.resnet.optimization import NETWORK
from official.resnet.settings import DecayPoints, Depth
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
    Serving,
    files,
    model,
    setting,
)
from official.utils.data import cifar10, images, transforms
from official.utils.flags import command_line
from official.utils.flags.fields import Path

HEIGHT, WIDTH, NUM_CHANNELS = cifar10.SHAPE
DEFAULT_IMAGE_SIZE = HEIGHT
NUM_CLASSES = len(cifar10.LABEL_NAMES)
NUM_IMAGES = cifar10.NUM_IMAGES
DATASET_NAME = "CIFAR-10"
_HEIGHT, _WIDTH, _NUM_CHANNELS = HEIGHT, WIDTH, NUM_CHANNELS  # their names before r1.13
_NUM_CLASSES, _NUM_IMAGES = NUM_CLASSES, NUM_IMAGES
_OF_EVALUATION_INPUT = ("recipe", "network", "holdout")


@dataclass(frozen=True, kw_only=True)
class Cifar10Settings(fast.FastSettings):
    """The settings of cifar10_main."""

    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **fast.RECIPES,
        "r1.8": {
            "resnet_size": 32,
            "resnet_version": 2,
            "train_epochs": 250,
            "decay_points": (100 / 250, 150 / 250, 200 / 250),
        },
    }
    refused: ClassVar[Mapping[str, str]] = {
        **fast.FastSettings.refused,
        "image_bytes_as_serving_input": "the export's predict_bytes signature takes image files",
    }

    evaluation_settings: ClassVar[tuple[str, ...]] = ("holdout",)

    shift: Annotated[int, Field(ge=0, le=16)] = setting(
        4, "Move each training image by a random number of pixels, up to this many each way."
    )
    holdout: PositiveInt | None = setting(
        None, "Set this many training images aside, and evaluate on them in place of the test set."
    )
    model_dir: Path = "runs/cifar10"
    resnet_size: Depth = 56
    batch_size: PositiveInt = 128
    train_epochs: PositiveInt | PositiveFloat = 182
    epochs_between_evals: PositiveInt | PositiveFloat = 10
    weight_decay: NonNegativeFloat = 2e-4
    decay_points: DecayPoints = (91 / 182, 136 / 182, 1.0)
    num_train_examples: PositiveInt | None = NUM_IMAGES["train"]
    label_names: tuple[str, ...] = cifar10.LABEL_NAMES

    def implied(self, *, in_model_dir: bool) -> Mapping[str, Any]:
        """Initial weights bring their architecture, and `holdout` shortens an epoch."""
        held_out = 0 if self.use_synthetic_data else self.holdout or 0
        size = {"num_train_examples": max(1, NUM_IMAGES["train"] - held_out)}
        return {**origins.implied(self, in_model_dir=in_model_dir), **size}


class Cifar10Model(ResNet):
    """CIFAR-10's ResNet, with the arguments of tensorflow/models. It maps images to logits."""

    def __init__(
        self,
        resnet_size: int,
        data_format: DataFormat | None = None,
        num_classes: int = NUM_CLASSES,
        resnet_version: int = 2,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            cifar_architecture(resnet_size, version=resnet_version),
            num_classes=num_classes,
            data_format=data_format,
            dtype=resnet_run_loop.keras_policy(dtype),
        )


def preprocess(batch: tf.Tensor, seeds: tf.Tensor | None = None, *, shift: int = 4) -> tf.Tensor:
    """Pad, crop and flip if there are seeds; then standardise each image."""
    return transforms.standardize(_augment(batch, seeds, shift=shift))


def _augment(
    batch: tf.Tensor, seeds: tf.Tensor | None, *, shift: int, flip: bool = True
) -> tf.Tensor:
    return batch if seeds is None else transforms.shift_and_flip(batch, seeds, pad=shift, flip=flip)


def _augmentation(params: Cifar10Settings) -> dict[str, Any]:
    """The arguments of `ImageSet.batches` that preprocess images for the chosen network."""
    is_fast = fast.is_chosen(params)
    options: Any = {"shift": getattr(params, "shift", 4), "flip": getattr(params, "mirror", True)}
    augment = partial(fast.augment if is_fast else _augment, **options)
    expand = fast.normalize if is_fast else transforms.standardize
    return {"preprocess": augment, "expand": expand, "alternate": is_fast}


def networks(params: Cifar10Settings) -> Networks:
    return resnet_run_loop.networks(params)


def optimizers(params: Cifar10Settings) -> Optimizers:
    return (fast if fast.is_chosen(params) else optimization).optimizers(params)


def serving(params: Cifar10Settings) -> Serving:
    normalize = _augmentation(params)["expand"]
    of_fast = {"subtract": fast.CHANNEL_MEANS, "divide_by": fast.CHANNEL_DEVIATIONS}
    return transforms.fixed_size_serving(cifar10.SHAPE, normalize, params.label_names, of_fast)


@techniques.compressible
@model(networks, optimizers, settings=Cifar10Settings, serving_fn=serving)
def cifar10_model_fn(
    features: tf.Tensor,
    labels: tf.Tensor | None,
    mode: ModeKeys,
    params: Cifar10Settings,
    networks: Networks,
) -> EstimatorSpec:
    """Classifies preprocessed images. Unlike on ImageNet, weight decay covers batch norm too."""
    return resnet_run_loop.resnet_spec(
        tf.reshape(features, [-1, *cifar10.SHAPE]),
        labels,
        mode,
        networks[NETWORK],
        weight_decay=params.l2_in_loss,
        decays=lambda path: True,
        label_smoothing=params.label_smoothing,
    )


def input_fn(
    is_training: bool,
    data_dir: files.PathLike | None,
    batch_size: int,
    num_epochs: int | None = 1,
    dtype: tf.DType = tf.float32,
    datasets_num_private_threads: int | None = None,
    num_parallel_batches: int = 1,
    parse_record_fn: Callable[..., Any] | None = None,
    context: InputContext | None = None,
    params: Any = None,
) -> tf.data.Dataset:
    """Returns batches of standardised channels-last images, and their labels.

    `params` decide on the augmentation and `holdout`. An Estimator supplies its own.
    `parse_record_fn(raw_record, is_training, dtype)` replaces the preprocessing. It gets each
    example as a record of the binary version, whichever version `data_dir` holds.
    """
    if isinstance(params, Mapping) and not is_training:  # they may be another model_fn's
        params = {name: params[name] for name in _OF_EVALUATION_INPUT if name in params}
    params = resnet_run_loop.settings_of_input(cifar10_model_fn, params)
    is_synthetic = params.use_synthetic_data and data_dir is None
    data = _split(_synthetic() if is_synthetic else cifar10.load(data_dir), params)
    batches = partial(data.batches, num_epochs=num_epochs, context=context)
    if parse_record_fn in (None, parse_record):
        dataset = batches(
            is_training, batch_size, parallel_batches=num_parallel_batches, **_augmentation(params)
        )
    else:
        dataset = batches(is_training, batch_size, lambda batch, _: batch)
        length = dataset.element_spec[1].shape[0]
        records = dataset.map(cifar10.to_records).unbatch()
        dataset = records.map(
            lambda record: parse_record_fn(record, is_training, dtype),
            num_parallel_calls=num_parallel_batches,
        ).batch(length or batch_size, drop_remainder=bool(length))
    if is_training:
        dataset = resnet_run_loop.mixed(dataset, params, context)
    dataset = resnet_run_loop.cast_images(dataset, dtype)
    return resnet_run_loop.with_threads(dataset, datasets_num_private_threads)


def get_synth_input_fn(dtype: tf.DType = tf.float32) -> Callable[..., tf.data.Dataset]:
    """Returns an input_fn of random images, which reads no data_dir."""

    def synthetic_input_fn(
        is_training: bool,
        data_dir: Any,
        batch_size: int,
        num_epochs: int | None = 1,
        context: InputContext | None = None,
    ) -> tf.data.Dataset:
        params = resnet_run_loop.settings_of_input(cifar10_model_fn, None)
        synthetic = params.settled(use_synthetic_data=True)
        return input_fn(
            is_training, None, batch_size, num_epochs, dtype, context=context, params=synthetic
        )

    return synthetic_input_fn


def get_filenames(is_training: bool, data_dir: files.PathLike) -> list[str]:
    """Returns the paths of the training or the test files of CIFAR-10's binary version."""
    folder, suffix = cifar10.find_batches(os.fspath(data_dir)) or ("", "")
    if not suffix:
        raise InputError(f"{data_dir} does not hold CIFAR-10's binary version")
    names = cifar10.TRAIN_FILES if is_training else [cifar10.TEST_FILE]
    return [files.join(folder, name + suffix) for name in names]


def parse_record(
    raw_record: tf.Tensor, is_training: bool, dtype: tf.DType = tf.float32
) -> tuple[tf.Tensor, tf.Tensor]:
    """Turns one record of the binary version into a preprocessed image and its label."""
    record = tf.io.decode_raw(raw_record, tf.uint8)
    image = tf.transpose(tf.reshape(record[1:], [NUM_CHANNELS, HEIGHT, WIDTH]), [1, 2, 0])
    return tf.cast(preprocess_image(image, is_training), dtype), tf.cast(record[0], tf.int32)


def preprocess_image(image: tf.Tensor, is_training: bool) -> tf.Tensor:
    seeds = tf.random.uniform([1, 2], maxval=2**31 - 1, dtype=tf.int32) if is_training else None
    return preprocess(tf.ensure_shape(image, cifar10.SHAPE)[None], seeds)[0]


def _synthetic() -> images.ImageSet:
    return images.synthetic(cifar10.SHAPE, NUM_CLASSES, NUM_IMAGES["train"])


def _split(data: images.ImageSet, params: Cifar10Settings) -> images.ImageSet:
    count = getattr(params, "holdout", None)
    return data.holding_out(count) if count and not data.train.repeated_to else data


def plan(settings: Cifar10Settings) -> Experiment:
    data = _synthetic() if settings.use_synthetic_data else cifar10.load(settings.data_dir)
    data = _split(data, settings)
    resnet_run_loop.warn_if_body_is_random(settings)
    params = settings.replace(num_train_examples=len(data.train))
    batches: Callable[..., tf.data.Dataset] = partial(
        data.batches, parallel_batches=params.num_parallel_calls, **_augmentation(params)
    )

    origin = settings.data_origin(settings.data_dir) + ", held out" * bool(settings.holdout)

    def train_input_fn(context: InputContext) -> tf.data.Dataset:
        plain = batches(True, params.batch_size, num_epochs=None, context=context)
        return resnet_run_loop.mixed(plain, params, context)

    return Experiment(
        model_fn=cifar10_model_fn,
        params=params,
        train_input_fn=train_input_fn,
        eval_input_fn=partial(batches, False, params.eval_batch),
        mlperf=mlperf_rules.benchmark(params),
        dataset_name=DATASET_NAME,
        eval_examples=len(data.test),
        **data.identities(origin),
        raw_examples=data.test.images[:3],
        classes=Classes(params.label_names, data.test_picture),
    )


recipe = Recipe(
    Cifar10Settings,
    plan,
    small={"resnet_size": 8, "batch_size": 8, "use_synthetic_data": True},
    model_fn=cifar10_model_fn,
    choices={"--network": [*NETWORKS, "those of imagenet_main"]},
)


def define_cifar_flags() -> None:
    """Defines the flags in absl's global FLAGS, for a main of your own."""
    command_line.define_flags(Cifar10Settings)


def run_cifar(flags_obj: Any) -> dict[str, Any]:
    """Runs on parsed flags, settings or a dict of overrides. Returns the last evaluation."""
    return resnet_run_loop.last_evaluation(recipe.run(flags_obj))


if __name__ == "__main__":
    recipe.main()
