"""An image classifier for ImageNet or for images of your own, by default a ResNet.

    python -m official.resnet.imagenet_main --num_gpus 8 --batch_size 1024 --data_dir DIR
    python -m official.resnet.imagenet_main --data_dir DIR --recipe transfer \\
        --pretrained_model_checkpoint_path timm/resnet18.a1_in1k

DIR holds a folder for each class, or train/ and val/ with those, or TFRecord shards. It may also be
a table of paths and labels. The defaults are the recipe of tensorflow/models r1.13: ResNet-50 v1.5
for 90 epochs, for which it published 76.53% top-1.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf
from pydantic import PositiveFloat, PositiveInt

from official.resnet.classifier import mlperf_rules, optimization, options, upstream
from official.resnet.classifier.optimization import Optimization, is_not_batch_norm, optimizers
from official.resnet.classifier.pretrained import require_body_to_fine_tune
from official.resnet.classifier.settings import IMAGENET_MAIN, ResNetSettings, with_mixup
from official.resnet.compression.settings import Compression
from official.resnet.imagenet import image_settings, inputs, loading
from official.resnet.imagenet.upstream import *  # noqa: F403
from official.resnet.imagenet.upstream import from_records
from official.resnet.networks import NETWORK, networks
from official.utils import Experiment, InputContext, Recipe, Serving, group, input_of, model
from official.utils.data.images.labels import UNNAMED_IMAGENET
from official.utils.data.input_fn import sent_compactly
from official.utils.flags import command_line, fields
from official.utils.training.classification import classifier_spec, multi_label_spec
from official.utils.training.contract import EstimatorSpec, ModeKeys, Networks
from official.utils.training.earlier_runs import OwnData
from official.utils.training.transfer import Transfer


@dataclass(frozen=True, kw_only=True)
class ImagenetSettings(ResNetSettings):
    """The hyperparameters. Each group has more settings, which --helpfull lists."""

    main = IMAGENET_MAIN
    recipes = image_settings.RECIPES

    classifier = group(
        image_settings.ImagenetNetwork,
        resnet_size=50,
        image_size=224,
        crop_area=(0.05, 1.0),  # the share of an image that a training crop covers
        label_names=UNNAMED_IMAGENET,
    )
    optimization = group(
        Optimization, momentum=0.9, weight_decay=1e-4, decay_points=(30 / 90, 60 / 90, 80 / 90, 1.0)
    )
    images_and_labels = group(image_settings.ImagesAndLabels)
    own_data = group(OwnData)
    transfer = group(Transfer)
    compression = group(Compression)
    train_epochs: PositiveInt | PositiveFloat = 90
    num_train_examples: PositiveInt | None = image_settings.NUM_IMAGES["train"]
    model_dir: fields.Path = "runs/imagenet"

    @property
    def default_base_rate(self) -> float:
        """For a batch of 256. Upstream fine-tunes at 0.1, which is too slow for a short run."""
        return 0.8 if self.fine_tune else 0.128

    @property
    def warms_up_by_default(self) -> bool:
        return not self.fine_tune

    @property
    def steps_per_epoch(self) -> int:
        """With `across_epochs`, the batch that is filled up counts too."""
        if self.across_epochs and self.num_train_examples:
            return -(-self.num_train_examples // self.batch_size)
        return super().steps_per_epoch

    def implied(self, *, in_model_dir: bool) -> dict[str, Any]:
        return image_settings.implied(self, in_model_dir)


def serving(params: ImagenetSettings) -> Serving:
    as_files = params.image_bytes_as_serving_input
    return params.classifier.preprocessing().serving(params.label_names, files_by_default=as_files)


@options.with_fine_tuning_and_compression
@model(networks, optimizers, settings=ImagenetSettings, serving_fn=serving)
def model_fn(
    features: tf.Tensor, labels: Any, mode: ModeKeys, params: ImagenetSettings, networks: Networks
) -> EstimatorSpec:
    """Cross-entropy, and L2 on all weights but those of batch norm."""
    network, training = networks[NETWORK], mode == ModeKeys.TRAIN
    logits = network(features, training=training)
    l2 = optimization.regularizers(network, params.optimization.l2_in_loss, is_not_batch_norm)
    loss: Any = {"network": NETWORK, "regularizers": l2, "label_smoothing": params.label_smoothing}
    if params.multi_label:
        return multi_label_spec(mode, logits, labels, **loss)
    weights = params.images_and_labels.class_weights() if training else None
    return classifier_spec(mode, logits, labels, class_weights=weights, **loss)


@upstream.with_input_arguments(model_fn, from_records)
@input_of(model_fn, check_preprocessing=True)
def input_fn(
    is_training: bool,
    data_dir: str | None,
    batch_size: int,
    num_epochs: int | None = 1,
    context: InputContext | None = None,
    params: Any = None,
    data: loading.Data | None = None,
    augment: image_settings.Augment | None = None,
) -> tf.data.Dataset:
    """Returns batches of images and labels: centre crops, or random ones that go to `augment`."""
    view = params.classifier.preprocessing(params.mirror, augment)
    batches = partial(
        inputs.split_of(data, data_dir, params, is_training).batches,
        *(is_training, batch_size),
        num_epochs=num_epochs,
        context=context,
        across_epochs=params.across_epochs,
        balanced=params.class_balance == "sampling",
        parallel_calls=params.num_parallel_calls,
    )
    if not is_training:
        return batches(view)
    dataset = sent_compactly(batches(view.random_pixels), view.normalization, whole=batches(view))
    return with_mixup(dataset, params, context)


def plan(settings: ImagenetSettings) -> Experiment:
    data = loading.load(settings)
    require_body_to_fine_tune(settings)
    params = inputs.completed(settings, data)
    metric, mlperf = "f1" if params.multi_label else "accuracy", mlperf_rules.benchmark(params)
    about = inputs.described(data, params, input_fn)
    return Experiment.of(model_fn, input_fn, params, data, metric=metric, mlperf=mlperf, **about)


recipe = Recipe(
    ImagenetSettings,
    plan,
    small=image_settings.SMALL,
    implied=image_settings.implied_in_main,
    model_fn=model_fn,
    choices=image_settings.CHOICES,
)

# The names in tensorflow/models, besides those from imagenet/upstream.py.
imagenet_model_fn = model_fn
get_synth_input_fn = partial(upstream.synthetic, model_fn, input_fn)
define_imagenet_flags = partial(command_line.define_flags, ImagenetSettings)
run_imagenet = partial(upstream.run_recipe, recipe)

if __name__ == "__main__":
    recipe.main()
