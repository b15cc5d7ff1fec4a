"""ResNet on CIFAR-10 (He et al., 2016), with the recipe of tensorflow/models r1.13.

    python -m official.resnet.cifar10_main --num_gpus 2 --data_dir DIR

DIR is the binary or the Python version, their parent, the downloaded .tar.gz, or a TFDS folder.
Without it, TFDS downloads CIFAR-10. The defaults train ResNet-56 for 182 epochs, for which
tensorflow/models published 92.6% to 93.8%. A shorter run keeps the schedule's shape.
`--recipe fast` trains a network that is built for speed, in minutes on a CPU.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import tensorflow as tf
from pydantic import PositiveFloat, PositiveInt

from official.resnet.cifar10 import fast, inputs
from official.resnet.cifar10.upstream import *  # noqa: F403
from official.resnet.cifar10.upstream import R1_8, RecordParser, from_records
from official.resnet.classifier import mlperf_rules, optimization, options, upstream
from official.resnet.classifier.pretrained import require_body_to_fine_tune
from official.resnet.classifier.settings import CIFAR10_MAIN, ResNetSettings, with_mixup
from official.resnet.compression.settings import Compression
from official.resnet.networks import NETWORK, NETWORKS, Network, networks
from official.utils import Experiment, InputContext, Recipe, Serving, group, input_of, model
from official.utils.data.datasets import cifar10
from official.utils.data.images import in_memory, transforms
from official.utils.flags import command_line, fields
from official.utils.training.classification import classifier_spec
from official.utils.training.contract import EstimatorSpec, ModeKeys, Networks, Optimizers


@dataclass(frozen=True, kw_only=True)
class Cifar10Settings(ResNetSettings):
    """The hyperparameters. Each group has more settings, which --helpfull lists."""

    main = CIFAR10_MAIN
    recipes: ClassVar = {**fast.RECIPES, "r1.8": R1_8}

    classifier = group(Network, resnet_size=56, label_names=cifar10.LABEL_NAMES)
    image_input = group(inputs.Cifar10Input, shift=4, mirror=True)
    default_base_rate = 0.2  # for a batch of 256, so the learning rate starts at 0.1
    warms_up_by_default = False
    optimization = group(
        optimization.Optimization,
        momentum=0.9,
        weight_decay=2e-4,
        decay_points=(91 / 182, 136 / 182, 1.0),  # where in the run the rate falls to a tenth
    )
    fast_network = group(fast.FastNetwork)
    compression = group(Compression)
    batch_size: PositiveInt = 128
    train_epochs: PositiveInt | PositiveFloat = 182
    epochs_between_evals: PositiveInt | PositiveFloat = 10
    num_train_examples: PositiveInt | None = cifar10.NUM_IMAGES["train"]
    model_dir: fields.Path = "runs/cifar10"

    def implied(self, *, in_model_dir: bool) -> dict[str, Any]:
        """Initial weights bring their architecture, and `holdout` shortens an epoch."""
        size = inputs.training_images(self)
        return options.implied(self, in_model_dir) | {"num_train_examples": size}


def augment(batch: tf.Tensor, seeds: tf.Tensor, params: Cifar10Settings) -> tf.Tensor:
    """Pads each training image with zeros, crops it back at random, and mirrors half of them.

    `batch` is uint8, [n, 32, 32, 3]. `seeds` is [n, 2], a stateless seed for each image.
    """
    return transforms.shift_and_flip(batch, seeds, pad=params.shift, flip=params.mirror)


def method(params: Cifar10Settings) -> inputs.Method:
    """The augmentation, the normalisation and the optimizers. The fast network brings its own."""
    usual = inputs.Method(augment, transforms.standardize, optimization.optimizers)
    return {"fast": fast.METHOD}.get(params.network, usual)


def optimizers(params: Cifar10Settings) -> Optimizers:
    """By default SGD with momentum. `schedule` in classifier/optimization.py gives its rate."""
    return method(params).optimizers(params)


def serving(params: Cifar10Settings) -> Serving:
    normalize, scaling = method(params).normalize, method(params).scaling
    return transforms.fixed_size_serving(cifar10.SHAPE, normalize, params.label_names, scaling)


@options.with_fine_tuning_and_compression
@model(networks, optimizers, settings=Cifar10Settings, serving_fn=serving)
def model_fn(
    features: tf.Tensor, labels: Any, mode: ModeKeys, params: Cifar10Settings, networks: Networks
) -> EstimatorSpec:
    """Cross-entropy and L2. Unlike on ImageNet, weight decay covers batch norm too."""
    network, smoothing = networks[NETWORK], params.label_smoothing
    logits = network(inputs.as_images(features), training=mode == ModeKeys.TRAIN)
    l2 = optimization.regularizers(network, params.optimization.l2_in_loss)
    return classifier_spec(
        mode, logits, labels, network=NETWORK, regularizers=l2, label_smoothing=smoothing
    )


@upstream.with_input_arguments(model_fn, from_records)
@input_of(model_fn, check_preprocessing=True)
def input_fn(
    is_training: bool,
    data_dir: str | None,
    batch_size: int,
    num_epochs: int | None = 1,
    context: InputContext | None = None,
    params: Any = None,
    data: in_memory.ImageSet | None = None,
    augment: transforms.Augment | None = None,
) -> tf.data.Dataset:
    """Returns batches of normalised channels-last images, and labels. `augment` follows our own."""
    data, how = data or inputs.load(data_dir, params), method(params)
    batches = data.batches(
        is_training,
        batch_size,
        partial(how.training_view, params, augment) if is_training else in_memory.unchanged,
        expand=how.normalize,
        alternate=how.alternates_mirroring,
        num_epochs=num_epochs,
        context=context,
        parallel_batches=params.num_parallel_calls,
    )
    return with_mixup(batches, params, context) if is_training else batches


def plan(settings: Cifar10Settings) -> Experiment:
    data = inputs.load(settings.data_dir, settings)
    require_body_to_fine_tune(settings)
    params = settings.with_derived(num_train_examples=len(data.train))
    about, mlperf = inputs.described(data, params), mlperf_rules.benchmark(params)
    return Experiment.of(model_fn, input_fn, params, data, mlperf=mlperf, **about)


recipe = Recipe(
    Cifar10Settings,
    plan,
    small={"resnet_size": 8, "batch_size": 8, "use_synthetic_data": True},
    model_fn=model_fn,
    choices={"--network": [*NETWORKS, "those of imagenet_main"]},
)

# The names in tensorflow/models, besides those from cifar10/upstream.py.
cifar10_model_fn = model_fn
parse_record = RecordParser(method, Cifar10Settings)
preprocess_image = parse_record.preprocess_image
get_synth_input_fn = partial(upstream.synthetic, model_fn, input_fn)
define_cifar_flags = partial(command_line.define_flags, Cifar10Settings)
run_cifar = partial(upstream.run_recipe, recipe)

if __name__ == "__main__":
    recipe.main()
