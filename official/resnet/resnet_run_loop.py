"""What the ResNet recipes share, under the names that tensorflow/models gave it."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from absl import flags

from official.models.resnet import ResNet
from official.resnet import networks as network_table
from official.resnet.optimization import NETWORK
from official.resnet.settings import ResNetSettings
from official.utils import (
    EstimatorSpec,
    Experiment,
    InputContext,
    InputError,
    ModeKeys,
    Networks,
    Recipe,
    RunSettings,
    run_record,
)
from official.utils.data import images, transforms
from official.utils.data.input_fn import (
    InputFn,
    default_context,
    in_both_forms,
    running_params,
    wanted,
)
from official.utils.flags import command_line
from official.utils.training.classification import classifier_spec
from official.utils.training.model_fn import POLICIES, ModelFn
from official.utils.training.optimizers import Momentum
from official.utils.training.schedules import Schedule, piecewise, with_warmup

_log = logging.getLogger(__name__)

_WARMUP_EPOCHS = 5


def resnet_spec(
    features: tf.Tensor,
    labels: tf.Tensor | None,
    mode: ModeKeys,
    network: keras.Model,
    *,
    weight_decay: float,
    decays: Callable[[str], bool],
    label_smoothing: float = 0.0,
    spec_fn: Callable[..., EstimatorSpec] = classifier_spec,
) -> EstimatorSpec:
    """Cross-entropy, plus L2 on the trainable variables whose paths `decays` accepts.

    Any losses that the network's layers add count too.
    """
    logits = network(features, training=mode == ModeKeys.TRAIN)
    decayed = [each for each in network.trainable_variables if weight_decay and decays(each.path)]
    l2 = [weight_decay * tf.add_n([tf.nn.l2_loss(each) for each in decayed])] if decayed else []
    own = [tf.cast(each, tf.float32) for each in network.losses]
    options = {"regularizers": [*l2, *own], "label_smoothing": label_smoothing}
    return spec_fn(mode, logits, labels, network=NETWORK, **options)


def is_not_batch_norm(path: str) -> bool:
    return not path.endswith(("/gamma", "/beta"))


def networks(params: ResNetSettings) -> Networks:
    """Builds the network that `params.network` names."""
    return {
        NETWORK: network_table.build(
            params.network, params.offered_to_network, params.network_options or {}
        )
    }


def settings_of_input(model_fn: ModelFn, params: Any) -> Any:
    """The settings that an input_fn follows: `params`, or else those of the running Estimator."""
    running = running_params()
    is_ours = isinstance(running, model_fn.settings or ())
    return model_fn.resolve(running if params is None and is_ours else params)


def warn_if_body_is_random(settings: ResNetSettings) -> None:
    has_weights = (
        settings.pretrained_model_checkpoint_path
        or getattr(settings, "gap_ft", False)
        or (settings.network_options or {}).get("weights")
        or ":" in settings.network  # whose builder may load some
        or (run_record.has_checkpoint(settings.model_dir) and not settings.clean)
    )
    if settings.fine_tune and not has_weights:
        _log.warning(
            "fine_tune freezes a random network; give --pretrained_model_checkpoint_path, or for "
            "keras.applications --network_options weights=imagenet"
        )


def mixed(batches: tf.data.Dataset, params: Any, context: InputContext | None) -> tf.data.Dataset:
    """Training batches, with mixup if `params` are settings that ask for it."""
    if not getattr(params, "mix_up", False):
        return batches
    classes, reverse = len(params.label_names), params.mx_mode == 1
    return transforms.mixup(batches, classes, context or default_context(), reverse=reverse)


def keras_policy(dtype: Any) -> str | None:
    """From tf.float16 or "fp16" to "mixed_float16"."""
    return None if dtype is None else POLICIES[RunSettings.converted({"dtype": dtype})["dtype"]]


def last_evaluation(result: Mapping[str, Any]) -> dict[str, Any]:
    return result["metrics"] | {key: result[key] for key in ("global_step", "eval_examples")}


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

    settings_class: Any = getattr(model_function, "settings", None) or ResNetSettings
    return last_evaluation(Recipe(settings_class, plan).run(flags_obj))


def _noise_like(shape: Sequence[int] | None, settings: ResNetSettings) -> InputFn:
    if shape is None:
        raise InputError("use_synthetic_data needs resnet_main's `shape`")
    height, width, channels = shape
    size = settings.num_train_examples or 100 * settings.batch_size
    data = images.synthetic((height, width, channels), len(settings.label_names) or 2, size)

    def input_fn(
        is_training: bool,
        data_dir: Any,
        batch_size: int,
        num_epochs: int,
        context: InputContext | None = None,
    ) -> tf.data.Dataset:
        return data.batches(
            is_training,
            batch_size,
            lambda batch, _: transforms.standardize(batch),
            num_epochs=num_epochs,
            context=context,
        )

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
    decays = loss_filter_fn or is_not_batch_norm
    spec = resnet_spec(features, labels, mode, network, weight_decay=weight_decay, decays=decays)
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
    return with_threads(dataset.batch(batch_size), datasets_num_private_threads)


def with_threads(dataset: tf.data.Dataset, threads: int | None) -> tf.data.Dataset:
    """Prefetches, on a pool of this many threads if given."""
    options = tf.data.Options()
    if threads:
        options.threading.private_threadpool_size = threads
    return in_both_forms(dataset, lambda each: each.prefetch(2).with_options(options))


def cast_images(dataset: tf.data.Dataset, dtype: tf.DType) -> tf.data.Dataset:
    """Gives the images of a dataset of (images, labels) this dtype, unless they have it."""
    if dataset.element_spec[0].dtype == dtype:
        return dataset
    return dataset.map(lambda images, labels: (tf.cast(images, dtype), labels))
