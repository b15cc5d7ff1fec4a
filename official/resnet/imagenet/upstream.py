"""The names that imagenet_main has in tensorflow/models. Ours offers them too."""

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from official.models.resnet import imagenet_architecture
from official.resnet import resnet_run_loop
from official.resnet.classifier import upstream
from official.resnet.classifier.settings import ResNetSettings
from official.resnet.imagenet.image_settings import NUM_IMAGES
from official.resnet.imagenet.preprocessing import Preprocessing
from official.utils import InputContext, InputError, files
from official.utils.data.datasets import records
from official.utils.data.images import labels

__all__ = [
    *("DATASET_NAME", "DEFAULT_IMAGE_SIZE", "NUM_CHANNELS", "NUM_CLASSES", "NUM_IMAGES"),
    *("_DEFAULT_IMAGE_SIZE", "_NUM_CHANNELS", "_NUM_CLASSES", "_NUM_IMAGES"),
    *("ImagenetModel", "get_filenames", "parse_record"),
]

DEFAULT_IMAGE_SIZE = 224
NUM_CHANNELS = 3
NUM_CLASSES = len(labels.UNNAMED_IMAGENET)
DATASET_NAME = "ImageNet"
_DEFAULT_IMAGE_SIZE, _NUM_CHANNELS = DEFAULT_IMAGE_SIZE, NUM_CHANNELS  # their names before r1.13
_NUM_CLASSES, _NUM_IMAGES = NUM_CLASSES, NUM_IMAGES
_SHUFFLE_BUFFER = 10_000


class ImagenetModel(upstream.UpstreamResNet):
    """ImageNet's ResNet, with 1,001 classes by default."""

    architecture_of, default_classes = imagenet_architecture, NUM_CLASSES


def get_filenames(is_training: bool, data_dir: files.PathLike) -> list[str]:
    """Returns the paths of the training or the validation shards."""
    split = "train" if is_training else "validation"
    if shards := records.find_shards(os.fspath(data_dir), split):
        return shards
    raise InputError(f"{data_dir} has no {split}-*-of-* shards")


def parse_record(
    raw_record: tf.Tensor, is_training: bool, dtype: tf.DType = tf.float32
) -> tuple[tf.Tensor, tf.Tensor]:
    """Turns one record of a shard into a preprocessed image and its label."""
    example = records.parse_example(raw_record)
    image = Preprocessing()(example, upstream.random_seeds() if is_training else None)
    return tf.cast(image, dtype), tf.cast(example.label, tf.int32)


def from_records(
    parse: Callable[..., Any],
    dtype: tf.DType,
    is_training: bool,
    data_dir: files.PathLike,
    batch_size: int,
    num_epochs: int | None,
    context: InputContext | None,
    params: ResNetSettings,
) -> tf.data.Dataset | None:
    """Gives `parse` each record of the shards. The order does not survive a restart."""
    if parse is parse_record:
        return None
    shards = tf.data.Dataset.from_tensor_slices(get_filenames(is_training, data_dir))
    shards = shards.shuffle(len(shards), seed=0) if is_training else shards
    return resnet_run_loop.process_record_dataset(
        shards.interleave(tf.data.TFRecordDataset, cycle_length=10 if is_training else 1),
        *(is_training, batch_size, _SHUFFLE_BUFFER, parse, num_epochs, dtype),
        num_parallel_batches=params.num_parallel_calls or 1,
        context=context,
    )
