"""The building blocks of tensorflow/models' ResNet, for programs that were written for it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from absl import flags

from official.models.resnet import ResNet
from official.resnet.classifier.optimization import is_not_batch_norm, regularizers
from official.resnet.classifier.settings import ResNetSettings
from official.resnet.classifier.upstream import run_recipe, with_threads
from official.resnet.networks import NETWORK
from official.utils import EstimatorSpec, Experiment, InputContext, InputError, ModeKeys, Recipe
from official.utils.data.images import in_memory, transforms
from official.utils.data.input_fn import InputFn, wanted
from official.utils.flags import command_line
from official.utils.training.classification import classifier_spec
from official.utils.training.model_fn import ModelFn, require_decorated
from official.utils.training.optimizers import Momentum
from official.utils.training.schedules import Schedule, piecewise, with_warmup

_WARMUP_EPOCHS = 5


def resnet_main(
    flags_obj: ResNetSettings | Mapping[str, Any] | flags.FlagValues,
    model_function: ModelFn,
    input_function: InputFn,
    dataset_name: str = "custom",
    shape: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Trains, evaluates and exports through the shared driver. Returns the last evaluation.

    Args:
        flags_obj: parsed flags, settings, or a dict of overrides.
        model_function: a function decorated with @model.
        input_function: takes `is_training`, `data_dir` and `batch_size`, and may take
            `num_epochs`, `params` and `context`. One epoch of it gives the length of an epoch.
        dataset_name: for the logs.
        shape: one image's. The input is checked against it, and synthetic data has it.
    """

    def plan(settings: ResNetSettings) -> Experiment:
        function = _noise_like(shape, settings) if settings.use_synthetic_data else input_function

        def bound(is_training: bool, num_epochs: int) -> InputFn:
            batch_size = settings.batch_size if is_training else settings.eval_batch
            given = {"data_dir": settings.data_dir, "batch_size": batch_size}
            offered = wanted(
                function,
                num_epochs=num_epochs,
                params=settings,
                num_parallel_batches=settings.num_parallel_calls or 1,
            )
            return partial(function, is_training=is_training, **given, **offered)

        epoch = bound(not settings.eval_only, 1)()
        found = tf.nest.flatten(epoch.element_spec)[0].shape[1:]
        if shape and not found.is_compatible_with(shape):
            raise InputError(f"shape is {list(shape)}, but the input's images are {found}")
        steps = int(epoch.cardinality())
        if steps == tf.data.UNKNOWN_CARDINALITY:
            steps = int(epoch.reduce(0, lambda count, _: count + 1))
        if steps > 0 and not settings.eval_only:
            settings = settings.replace(num_train_examples=steps * settings.batch_size)
        epochs = -(-settings.total_steps // settings.steps_per_epoch)
        return Experiment(
            model_fn=model_function,
            params=settings,
            train_input_fn=bound(True, epochs),
            eval_input_fn=bound(False, 1),
            dataset_name=dataset_name,
        )

    settings_class: Any = require_decorated(model_function).settings or ResNetSettings
    return run_recipe(Recipe(settings_class, plan), flags_obj)


def _noise_like(shape: Sequence[int] | None, settings: ResNetSettings) -> InputFn:
    if shape is None:
        raise InputError("use_synthetic_data needs resnet_main's `shape`")
    height, width, channels = shape
    size = settings.num_train_examples or 100 * settings.batch_size
    data = in_memory.synthetic((height, width, channels), len(settings.label_names) or 2, size)

    def input_fn(
        is_training: bool,
        data_dir: Any,
        batch_size: int,
        num_epochs: int,
        context: InputContext | None = None,
    ) -> tf.data.Dataset:
        batches = partial(data.batches, num_epochs=num_epochs, context=context)
        return batches(is_training, batch_size, lambda batch, _: transforms.standardize(batch))

    return input_fn


def define_resnet_flags(resnet_size_choices: Sequence[Any] | None = None) -> None:
    """Defines the shared flags in absl's global FLAGS."""
    command_line.define_flags(ResNetSettings)
    if resnet_size_choices:
        choices = [str(choice) for choice in resnet_size_choices]
        flags.register_validator(
            "resnet_size", lambda size: str(size) in choices, f"must be one of {choices}"
        )


def resnet_model_fn(
    features: tf.Tensor,
    labels: tf.Tensor | None,
    mode: ModeKeys,
    model_class: Callable[..., ResNet],
    resnet_size: int,
    weight_decay: float,
    learning_rate_fn: Callable[[Any], tf.Tensor],
    momentum: float,
    data_format: str | None,
    resnet_version: int,
    loss_scale: float,
    loss_filter_fn: Callable[[str], bool] | None = None,
    dtype: Any = tf.float32,
    fine_tune: bool = False,
) -> EstimatorSpec:
    """One call of a fresh network. The spec holds it and its optimizer, for a loop of your own."""
    network = model_class(resnet_size, data_format, resnet_version=resnet_version, dtype=dtype)
    if fine_tune:
        network.freeze_body()
    logits = network(features, training=mode == ModeKeys.TRAIN)
    penalties = regularizers(network, weight_decay, loss_filter_fn or is_not_batch_norm)
    spec = classifier_spec(mode, logits, labels, network=NETWORK, regularizers=penalties)
    optimizer = Momentum(
        Schedule(learning_rate_fn),
        momentum=momentum,
        loss_scale_factor=None if loss_scale == 1 else loss_scale,
    )
    return dataclasses.replace(spec, networks={NETWORK: network}, optimizers={NETWORK: optimizer})


def learning_rate_with_decay(
    batch_size: int,
    batch_denom: int,
    num_images: int,
    boundary_epochs: Sequence[float],
    decay_rates: Sequence[float],
    base_lr: float = 0.1,
    warmup: bool = False,
) -> Schedule:
    """base_lr * batch_size / batch_denom, times the rate that holds between the boundaries.

    `warmup` rises from zero over five epochs.
    """
    rate, steps_per_epoch = base_lr * batch_size / batch_denom, num_images / batch_size
    boundaries = [int(steps_per_epoch * epoch) for epoch in boundary_epochs]
    schedule = piecewise(boundaries, [rate * decay for decay in decay_rates])
    return with_warmup(schedule, rate, int(steps_per_epoch * _WARMUP_EPOCHS) if warmup else 0)


def process_record_dataset(
    dataset: tf.data.Dataset,
    is_training: bool,
    batch_size: int,
    shuffle_buffer: int,
    parse_record_fn: Callable[..., Any],
    num_epochs: int | None = 1,
    dtype: tf.DType = tf.float32,
    datasets_num_private_threads: int | None = None,
    num_parallel_batches: int = 1,
    context: InputContext | None = None,
) -> tf.data.Dataset:
    """Shuffles, parses and batches raw records. Its order does not survive a restart.

    With `context`, it keeps to this worker's share.
    """
    if context:
        dataset = dataset.shard(context.num_shards, context.shard_index)
        batch_size //= context.num_shards
    if is_training:
        dataset = dataset.shuffle(shuffle_buffer)
    parse = partial(parse_record_fn, **wanted(parse_record_fn, dtype=dtype))
    dataset = dataset.repeat(num_epochs).map(
        lambda record: parse(record, is_training),
        num_parallel_calls=batch_size * num_parallel_batches,
    )
    return with_threads(dataset.batch(batch_size).prefetch(2), datasets_num_private_threads)
