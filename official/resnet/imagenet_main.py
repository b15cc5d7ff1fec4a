"""An image classifier for ImageNet or for images of your own, by default a ResNet.

    python -m official.resnet.imagenet_main --num_gpus 8 --batch_size 1024 --data_dir DIR
    python -m official.resnet.imagenet_main --data_dir DIR --fine_tune \\
        --pretrained_model_checkpoint_path timm/resnet18.a1_in1k

DIR holds a folder for each class, or train/ and val/ with those, or TFRecord shards. It may also be
a table of paths and labels. The defaults are the recipe of tensorflow/models r1.13: ResNet-50 v1.5
for 90 epochs, for which it published 76.53% top-1.
"""

import dataclasses
import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from official.models import applications
from official.models.resnet import DataFormat, ResNet, imagenet_architecture
from official.resnet import (
    head_fitting,
    hub,
    imagenet_data,
    imagenet_splits,
    mlperf_rules,
    resnet_run_loop,
)
from official.resnet.compression import techniques
from official.resnet.imagenet_preprocessing import Preprocessing
from official.resnet.imagenet_settings import NUM_IMAGES, ImagenetSettings, implied_in_main
from official.resnet.networks import NETWORKS
from official.resnet.optimization import NETWORK, optimizers
from official.utils import (
    Classes,
    EstimatorSpec,
    Experiment,
    InputContext,
    InputError,
    ModeKeys,
    Networks,
    Recipe,
    Serving,
    files,
    model,
)
from official.utils.data import decoding, encoded, labels, records, transforms
from official.utils.data.input_fn import running_params, sent_compactly
from official.utils.flags import command_line
from official.utils.training.classification import classifier_spec, multi_label_spec

_log = logging.getLogger(__name__)

DEFAULT_IMAGE_SIZE = 224
NUM_CHANNELS = 3
NUM_CLASSES = len(labels.UNNAMED_IMAGENET)
DATASET_NAME = "ImageNet"
_DEFAULT_IMAGE_SIZE, _NUM_CHANNELS = DEFAULT_IMAGE_SIZE, NUM_CHANNELS  # their names before r1.13
_NUM_CLASSES, _NUM_IMAGES = NUM_CLASSES, NUM_IMAGES


class ImagenetModel(ResNet):
    """ImageNet's ResNet, with the arguments of tensorflow/models. It maps images to logits."""

    def __init__(
        self,
        resnet_size: int,
        data_format: DataFormat | None = None,
        num_classes: int = NUM_CLASSES,
        resnet_version: int = 2,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            imagenet_architecture(resnet_size, version=resnet_version),
            num_classes=num_classes,
            data_format=data_format,
            dtype=resnet_run_loop.keras_policy(dtype),
        )


def serving(params: ImagenetSettings) -> Serving:
    """The export takes a batch of uint8 images of any one size, or image files."""
    return Serving(
        tf.TensorSpec([None, None, None, NUM_CHANNELS], tf.uint8),
        params.preprocessing.centre,
        params.label_names,
        partial(transforms.decode_image, channels=NUM_CHANNELS),
        files_by_default=params.image_bytes_as_serving_input,
        description=params.preprocessing.describe(),
    )


@techniques.compressible
@model(resnet_run_loop.networks, optimizers, settings=ImagenetSettings, serving_fn=serving)
def imagenet_model_fn(
    features: tf.Tensor,
    labels: tf.Tensor | None,
    mode: ModeKeys,
    params: ImagenetSettings,
    networks: Networks,
) -> EstimatorSpec:
    """Classifies preprocessed images. Weight decay leaves batch norm out."""
    single = partial(classifier_spec, class_weights=getattr(params, "class_weights", None))
    return resnet_run_loop.resnet_spec(
        features,
        labels,
        mode,
        networks[NETWORK],
        weight_decay=params.l2_in_loss,
        decays=resnet_run_loop.is_not_batch_norm,
        label_smoothing=params.label_smoothing,
        spec_fn=multi_label_spec if getattr(params, "multi_label", False) else single,
    )


def input_fn(
    is_training: bool,
    data_dir: files.PathLike,
    batch_size: int,
    num_epochs: int | None = 1,
    dtype: tf.DType = tf.float32,
    datasets_num_private_threads: int | None = None,
    num_parallel_batches: int = 1,
    parse_record_fn: Callable[..., Any] | None = None,
    context: InputContext | None = None,
    params: Any = None,
) -> tf.data.Dataset:
    """Returns batches of channels-last images and their labels, from shards or class folders.

    `params` decide the image size and the preprocessing. An Estimator supplies its own.
    `parse_record_fn(raw_record, is_training, dtype)` replaces those, for shards; the order then
    does not survive a restart.
    """
    data_dir = os.fspath(data_dir)
    if parse_record_fn is not None and parse_record_fn is not parse_record:
        shards = tf.data.Dataset.from_tensor_slices(get_filenames(is_training, data_dir))
        shards = shards.shuffle(len(shards), seed=0) if is_training else shards
        return resnet_run_loop.process_record_dataset(
            shards.interleave(tf.data.TFRecordDataset, cycle_length=10 if is_training else 1),
            *(is_training, batch_size, 10_000, parse_record_fn, num_epochs, dtype),
            *(datasets_num_private_threads, num_parallel_batches, context),
        )
    settings = resnet_run_loop.settings_of_input(imagenet_model_fn, params)
    split = imagenet_splits.for_input_fn(settings.settled(data_dir=data_dir), is_training)
    found, outputs = len(split.class_ids), len(settings.label_names)
    if (params is not None or settings is running_params()) and found != outputs:
        _log.warning(
            "%s has %d classes and the model %d; see label_names", data_dir, found, outputs
        )
    dataset = _batches(split, is_training, batch_size, settings, num_epochs, context)
    dataset = resnet_run_loop.cast_images(dataset, dtype)
    return resnet_run_loop.with_threads(dataset, datasets_num_private_threads)


def get_synth_input_fn(dtype: tf.DType = tf.float32) -> Callable[..., tf.data.Dataset]:
    """Returns an input_fn of noise, which reads no data_dir."""

    def synthetic_input_fn(
        is_training: bool,
        data_dir: Any,
        batch_size: int,
        num_epochs: int | None = 1,
        context: InputContext | None = None,
    ) -> tf.data.Dataset:
        size = NUM_IMAGES["train"] if is_training else batch_size
        settings = resnet_run_loop.settings_of_input(imagenet_model_fn, None)
        split = encoded.synthetic(size, settings.label_names)
        dataset = _batches(split, is_training, batch_size, settings, num_epochs, context)
        return resnet_run_loop.cast_images(dataset, dtype)

    return synthetic_input_fn


def get_filenames(is_training: bool, data_dir: files.PathLike) -> list[str]:
    split = "train" if is_training else "validation"
    if shards := records.find_shards(os.fspath(data_dir), split):
        return shards
    raise InputError(f"{data_dir} has no {split}-*-of-* shards")


def parse_record(
    raw_record: tf.Tensor, is_training: bool, dtype: tf.DType = tf.float32
) -> tuple[tf.Tensor, tf.Tensor]:
    """Turns one record of a shard into a preprocessed image and its label."""
    example = records.parse_example(raw_record)
    seed = tf.random.uniform([2], maxval=2**31 - 1, dtype=tf.int32) if is_training else None
    return tf.cast(Preprocessing()(example, seed), dtype), tf.cast(example.label, tf.int32)


def _batches(
    split: encoded.EncodedSplit,
    is_training: bool,
    batch_size: int,
    settings: ImagenetSettings,
    num_epochs: int | None = 1,
    context: InputContext | None = None,
) -> tf.data.Dataset:
    options: dict[str, Any] = {"num_epochs": num_epochs, "context": context}
    options["across_epochs"] = settings.across_epochs
    options["balanced"] = settings.class_balance == "sampling"
    options["parallel_calls"], preprocessing = settings.num_parallel_calls, settings.preprocessing
    dataset = split.batches(is_training, batch_size, preprocessing, **options)
    if not is_training:
        return dataset
    pixels = split.batches(is_training, batch_size, preprocessing.random_pixels, **options)
    dataset = sent_compactly(pixels, preprocessing.normalization, whole=dataset)
    return resnet_run_loop.mixed(dataset, settings, context)


def plan(settings: ImagenetSettings) -> Experiment:
    data = imagenet_data.load(settings)
    resnet_run_loop.warn_if_body_is_random(settings)
    params = settings.with_derived(
        class_ids=data.validation.class_ids, label_names=data.label_names
    )
    if data.train:
        counts = data.train.class_counts().tolist() if params.class_balance == "weights" else ()
        params = params.with_derived(num_train_examples=len(data.train), class_counts=counts)
    train, validation = data.train or data.validation, data.validation
    first = validation.read(tf.constant(validation.numbers[0]))
    return Experiment(
        model_fn=imagenet_model_fn,
        params=params,
        train_input_fn=partial(_batches, train, True, params.batch_size, params, None),
        eval_input_fn=partial(_batches, validation, False, params.eval_batch, params),
        dataset_name=params.dataset
        or (DATASET_NAME if len(data.label_names) in (1000, 1001) else "images"),
        eval_examples=len(validation),
        train_data=train.identify(),
        eval_data=validation.identify(),
        raw_examples=decoding.plain_file(first.content)[0][None]
        if params.image_bytes_as_serving_input
        else decoding.as_viewed(first.content)[None],
        mlperf=mlperf_rules.benchmark(params),
        metric="f1" if params.multi_label else "accuracy",
        files=data.files,
        classes=Classes(
            data.label_names, validation.picture if validation.blocks is None else None
        ),
        fitted_weights=partial(_fit_head, train, params) if params.fit_head else None,
    )


def _fit_head(train: encoded.EncodedSplit, params: ImagenetSettings, networks: Networks) -> Any:
    """On evaluation's view of the training images, or of a sample of a large set."""
    if train.labels is None:  # synthetic data, of which a batch does as well as all
        train = dataclasses.replace(train, numbers=train.numbers[: params.batch_size])
    elif len(train) > head_fitting.MAX_IMAGES:
        train = train.part(head_fitting.sample(train.labels, params.seed))
        _log.info("The head is fitted to %d images; --train_epochs goes on with all", len(train))
    batches = _batches(train, False, params.eval_batch, params)
    return head_fitting.fitted(batches, len(train), params.class_balance != "none", networks)


recipe = Recipe(
    ImagenetSettings,
    plan,
    small={
        "resnet_size": 18,
        "image_size": 40,
        "batch_size": 8,
        "train_steps": 100,
        "use_synthetic_data": True,
    },
    implied=implied_in_main,
    model_fn=imagenet_model_fn,
    choices={
        "--network": [*NETWORKS, "MODULE:FUNCTION", *applications.NAMES],
        "--pretrained_model_checkpoint_path": hub.TESTED,
    },
)


def define_imagenet_flags() -> None:
    """Defines the flags in absl's global FLAGS, for a main of your own."""
    command_line.define_flags(ImagenetSettings)


def run_imagenet(flags_obj: Any) -> dict[str, Any]:
    """Runs on parsed flags, settings or a dict of overrides. Returns the last evaluation."""
    return resnet_run_loop.last_evaluation(recipe.run(flags_obj))


if __name__ == "__main__":
    recipe.main()
