"""The names that cifar10_main has in tensorflow/models. Ours offers them too."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from official.models.resnet import cifar_architecture
from official.resnet.cifar10 import inputs
from official.resnet.classifier import upstream
from official.resnet.classifier.settings import ResNetSettings, with_mixup
from official.utils import InputContext, InputError, files
from official.utils.data.datasets import cifar10
from official.utils.data.images import in_memory

__all__ = [
    *("DATASET_NAME", "DEFAULT_IMAGE_SIZE", "HEIGHT", "NUM_CHANNELS", "NUM_CLASSES", "NUM_IMAGES"),
    *("WIDTH", "_HEIGHT", "_NUM_CHANNELS", "_NUM_CLASSES", "_NUM_IMAGES", "_WIDTH"),
    *("Cifar10Model", "get_filenames"),
]

HEIGHT, WIDTH, NUM_CHANNELS = cifar10.SHAPE
DEFAULT_IMAGE_SIZE = HEIGHT
NUM_CLASSES = len(cifar10.LABEL_NAMES)
NUM_IMAGES = cifar10.NUM_IMAGES
DATASET_NAME = "CIFAR-10"
_HEIGHT, _WIDTH, _NUM_CHANNELS = HEIGHT, WIDTH, NUM_CHANNELS  # their names before r1.13
_NUM_CLASSES, _NUM_IMAGES = NUM_CLASSES, NUM_IMAGES
R1_8 = {
    "resnet_size": 32,
    "resnet_version": 2,
    "train_epochs": 250,
    "decay_points": (100 / 250, 150 / 250, 200 / 250),
}
"""Where the recipe of tensorflow/models r1.8 differs."""


class Cifar10Model(upstream.UpstreamResNet):
    """CIFAR-10's ResNet, whose depth is 6n+2."""

    architecture_of, default_classes = cifar_architecture, NUM_CLASSES


def get_filenames(is_training: bool, data_dir: files.PathLike) -> list[str]:
    """Returns the paths of the training or the test files of CIFAR-10's binary version."""
    folder, suffix = cifar10.find_batches(os.fspath(data_dir)) or ("", "")
    if not suffix:
        raise InputError(f"{data_dir} does not hold CIFAR-10's binary version")
    names = cifar10.TRAIN_FILES if is_training else [cifar10.TEST_FILE]
    return [files.join(folder, name + suffix) for name in names]


@dataclass(frozen=True)
class RecordParser:
    """Preprocesses one example as the recipe's `method` does with its default settings."""

    method: Callable[[Any], inputs.Method]
    settings: type[ResNetSettings]

    def __call__(
        self, raw_record: tf.Tensor, is_training: bool, dtype: tf.DType = tf.float32
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Turns one record of the binary version into a preprocessed image and its label."""
        record = tf.io.decode_raw(raw_record, tf.uint8)
        image = tf.transpose(tf.reshape(record[1:], [NUM_CHANNELS, HEIGHT, WIDTH]), [1, 2, 0])
        features = self.preprocess_image(image, is_training)
        return tf.cast(features, dtype), tf.cast(record[0], tf.int32)

    @tf.autograph.experimental.do_not_convert
    def preprocess_image(self, image: tf.Tensor, is_training: bool) -> tf.Tensor:
        params, batch = self.settings(), tf.ensure_shape(image, cifar10.SHAPE)[None]
        if is_training:
            batch = self.method(params).augment(batch, upstream.random_seeds()[None], params)
        return self.method(params).normalize(batch)[0]


def from_records(
    parse: Callable[..., Any],
    dtype: tf.DType,
    is_training: bool,
    data_dir: files.PathLike | None,
    batch_size: int,
    num_epochs: int | None,
    context: InputContext | None,
    params: ResNetSettings,
) -> tf.data.Dataset | None:
    """Gives `parse` each example as a record of the binary version, whatever `data_dir` holds."""
    if isinstance(parse, RecordParser):
        return None
    batches = inputs.load(data_dir, params).batches(
        is_training, batch_size, in_memory.unchanged, num_epochs=num_epochs, context=context
    )
    records, length = batches.map(cifar10.to_records).unbatch(), batches.element_spec[1].shape[0]
    examples = records.map(lambda each: parse(each, is_training, dtype), params.num_parallel_calls)
    batches = examples.batch(length or batch_size, drop_remainder=bool(length))
    return with_mixup(batches, params, context) if is_training else batches
