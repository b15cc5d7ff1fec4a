"""The CIFAR-10 recipe's data, and the settings that only it has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import tensorflow as tf
from pydantic import Field, PositiveInt

from official.resnet.classifier.settings import ImageInput
from official.utils import Classes, Optimizers, RunSettings, files, setting
from official.utils.data.datasets import cifar10
from official.utils.data.images import transforms
from official.utils.data.images.in_memory import ImageSet, synthetic


class Method(NamedTuple):
    """How a network is trained on CIFAR-10."""

    augment: Callable[..., tf.Tensor]
    """From a training batch of uint8 images, two seeds for each, and params, to uint8 images."""
    normalize: Callable[[tf.Tensor], tf.Tensor]
    """From uint8 images to the network's input, in training, evaluation and the export alike."""
    optimizers: Callable[[Any], Optimizers]
    scaling: Mapping[str, Any] | None = None
    """What `normalize` does, for the export's description, unless it standardises each image."""
    alternates_mirroring: bool = False
    """Whether an image is mirrored in every other epoch, and not at random."""

    def training_view(
        self, params: Any, own: transforms.Augment | None, batch: tf.Tensor, seeds: tf.Tensor
    ) -> tf.Tensor:
        """Augments a batch in this method's way, and then in the user's `own`."""
        return transforms.augmented(own, self.augment(batch, seeds, params), seeds)


@dataclass(frozen=True, kw_only=True)
class Cifar10Input(ImageInput):
    """How CIFAR-10's images are augmented, and how many are held out."""

    refused: ClassVar[Mapping[str, str]] = {
        "image_bytes_as_serving_input": "the export's predict_bytes signature takes image files",
    }
    evaluation_settings: ClassVar[tuple[str, ...]] = ("holdout",)
    input_settings: ClassVar[tuple[str, ...]] = ("shift", "holdout")

    shift: Annotated[int, Field(ge=0, le=16)] = setting(
        4, "Move each training image by a random number of pixels, up to this many each way."
    )
    holdout: PositiveInt | None = setting(
        None, "Set this many training images aside, and evaluate on them in place of the test set."
    )


def as_images(features: tf.Tensor) -> tf.Tensor:
    """A batch of images. As in tensorflow/models, CIFAR-10's may come as flat rows, or alone."""
    is_cifar = tuple(features.shape) == cifar10.SHAPE or features.shape[1:] == (3072,)
    return tf.reshape(features, [-1, *cifar10.SHAPE]) if is_cifar else features


def training_images(params: RunSettings) -> int:
    """How many of CIFAR-10's training images are not held out."""
    held_out = 0 if params.use_synthetic_data else params.holdout or 0
    return max(1, cifar10.NUM_IMAGES["train"] - held_out)


def load(data_dir: files.PathLike | None, params: RunSettings) -> ImageSet:
    """Reads the images. Any that are held out take the place of the test set."""
    if params.use_synthetic_data:
        return synthetic(cifar10.SHAPE, len(cifar10.LABEL_NAMES), cifar10.NUM_IMAGES["train"])
    data = cifar10.load(data_dir)
    return data.holding_out(params.holdout) if params.holdout else data


def described(data: ImageSet, params: RunSettings) -> dict[str, Any]:
    """The fields of an Experiment that describe its data."""
    origin = params.data_origin(params.data_dir) + (", held out" if params.holdout else "")
    return data.identities(origin) | {
        "dataset_name": "CIFAR-10",
        "eval_examples": len(data.test),
        "raw_examples": data.test.images[:3],
        "classes": Classes(params.label_names, data.test_picture),
    }
