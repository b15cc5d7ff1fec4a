"""Between the ImageNet recipe and its data: the split to batch, and what a run says of the data."""

import logging
import os
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from official.resnet.classifier.settings import ResNetSettings
from official.resnet.imagenet import splits
from official.resnet.imagenet.image_settings import NUM_IMAGES
from official.resnet.imagenet.loading import Data
from official.resnet.imagenet.view import view_from_data
from official.resnet.networks import NETWORK
from official.utils import Classes, InputError, files
from official.utils.data.images import decoding, encoded, labels
from official.utils.data.input_fn import InputFn, running_params
from official.utils.data.overlap import Overlap
from official.utils.run.experiment import bound_input
from official.utils.training import head_fitting, transfer

_log = logging.getLogger(__name__)


def split_of(
    data: Data | None, data_dir: files.PathLike | None, params: ResNetSettings, is_training: bool
) -> encoded.EncodedSplit:
    """The training or the validation images of `data`. Without that, it reads just those."""
    if data:
        return data.train if is_training and data.train else data.validation
    if params.use_synthetic_data:
        size = NUM_IMAGES["train"] if is_training else splits.SYNTHETIC_EVAL_IMAGES
        return encoded.synthetic(size, params.label_names)
    settings = params.settled(data_dir=data_dir and os.fspath(data_dir))
    split = splits.for_input_fn(settings, is_training)
    if split.background_is_empty and params.num_label_classes == len(split.class_ids) - 1:
        split = labels.with_classes(split, split.class_ids[1:], "num_label_classes")
    found, outputs = len(split.class_ids), len(params.label_names)
    if found != outputs and params == running_params():
        message = f"{data_dir} has {found} classes and the model {outputs}; see label_names"
        if params.eval_only and params.pretrained_model_checkpoint_path:
            raise InputError(f"{message}, or use recipe.run, which matches the classes")
        _log.warning(message)
    return split


def completed(settings: ResNetSettings, data: Data) -> ResNetSettings:
    """The settings with what the data says: its classes, and the number of training images."""
    facts: dict[str, Any] = {"class_ids": data.validation.class_ids}
    if data.train:
        is_weighted = settings.class_balance == "weights"
        facts["class_counts"] = data.train.class_counts().tolist() if is_weighted else ()
        facts["num_train_examples"] = len(data.train)
    facts |= view_from_data(settings, data)
    return transfer.with_length(settings.with_derived(label_names=data.label_names, **facts))


def described(data: Data, params: ResNetSettings, input_fn: InputFn) -> dict[str, Any]:
    """The fields of an Experiment that describe its data."""
    validation, names = data.validation, data.label_names
    first = validation.read(tf.constant(validation.numbers[0])).content
    looks, seen = validation.looks, data.train.looks if data.train else None
    as_file = params.image_bytes_as_serving_input
    pixels = decoding.as_viewed(first, None, params.bit_depth)
    example = decoding.as_png(pixels) if as_file else pixels
    picture = partial(validation.picture, bit_depth=params.bit_depth)
    return _for_transfer(data, params, input_fn) | {
        "dataset_name": params.dataset or ("ImageNet" if len(names) in (1000, 1001) else "images"),
        "eval_examples": len(validation),
        "train_data": (data.train or validation).identify(),
        "eval_data": validation.identify(),
        "raw_examples": example[None],
        "files": data.files,
        "overlap": None if seen is None or looks is None else Overlap(np.isin(looks, seen)),
        "classes": Classes(names, picture if validation.blocks is None else None),
    }


def _for_transfer(data: Data, params: ResNetSettings, input_fn: InputFn) -> dict[str, Any]:
    """The fields that fit and calibrate the head, and score the test split."""

    def as_evaluated(split: encoded.EncodedSplit) -> InputFn:
        return bound_input(input_fn, False, params, replace(data, validation=split))

    def examples(split: encoded.EncodedSplit, most: int) -> tuple[tf.data.Dataset, int]:
        if split.labels is None:  # synthetic data, of which a batch does as well as all
            split = replace(split, numbers=split.numbers[: params.batch_size])
        elif len(split) > most:
            split = split.part(head_fitting.sample(split.labels, params.seed, most))
        return as_evaluated(split)(), len(split)

    test = data.test if params.recipe == transfer.NAME else None
    stages = transfer.Stages(
        params=params,
        network=NETWORK,
        training=partial(examples, data.train or data.validation),
        held_out=partial(examples, data.validation),
        balanced=params.class_balance != "none",
        mirrored=tf.image.flip_left_right,
    )
    return {
        "stages": stages,
        "test_input_fn": test and as_evaluated(test),
        "test_data": test and test.identify(),
    }
