"""Gives both mains the call signatures that their functions have in tensorflow/models."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from official.models.resnet import Architecture, DataFormat, ResNet
from official.utils import InputContext, InputError, Recipe, RunSettings, files
from official.utils.data.images.transforms import Augment
from official.utils.data.input_fn import InputFn, in_both_forms
from official.utils.training.model_fn import POLICIES, ModelFn
from official.utils.training.model_input import settings_for


class UpstreamResNet(ResNet):
    """A ResNet with the arguments of tensorflow/models. It maps images to logits."""

    architecture_of: Callable[..., Architecture]
    default_classes: int

    def __init__(
        self,
        resnet_size: int,
        data_format: DataFormat | None = None,
        num_classes: int | None = None,
        resnet_version: int = 2,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            type(self).architecture_of(resnet_size, version=resnet_version),
            num_classes=num_classes or self.default_classes,
            data_format=data_format,
            dtype=dtype and POLICIES[RunSettings.converted({"dtype": dtype})["dtype"]],
        )


def with_input_arguments(
    model_fn: ModelFn, from_records: Callable[..., tf.data.Dataset | None]
) -> Callable[[InputFn], InputFn]:
    """Decorates a main's input_fn, so that it also takes the arguments of tensorflow/models.

    Args:
        model_fn: the main's model_fn.
        from_records: builds the input when a caller's own `parse_record_fn(raw_record,
            is_training, dtype)` replaces the preprocessing. It returns None for the main's own.
    """

    def decorate(plain: InputFn) -> InputFn:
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
            data: Any = None,
            augment: Augment | None = None,
        ) -> tf.data.Dataset:
            params = settings_for(model_fn, params)
            if augment and parse_record_fn:
                raise InputError("give augment or parse_record_fn, which replaces all augmentation")
            if num_parallel_batches > 1:
                params = params.settled(num_parallel_calls=num_parallel_batches)
            arguments = (is_training, data_dir, batch_size, num_epochs, context, params)
            dataset = from_records(parse_record_fn, dtype, *arguments) if parse_record_fn else None
            dataset = plain(*arguments, data, augment) if dataset is None else dataset
            if dataset.element_spec[0].dtype != dtype:
                dataset = dataset.map(lambda images, labels: (tf.cast(images, dtype), labels))
            return with_threads(dataset, datasets_num_private_threads)

        for name in ("__module__", "__qualname__", "__doc__"):  # functools.wraps hides arguments
            setattr(input_fn, name, getattr(plain, name))
        return input_fn

    return decorate


def with_threads(dataset: tf.data.Dataset, threads: int | None) -> tf.data.Dataset:
    """Gives the dataset a pool of this many threads, if a number is given."""
    if not threads:
        return dataset
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads
    return in_both_forms(dataset, lambda each: each.with_options(options))


def synthetic(model_fn: ModelFn, input_fn: InputFn, dtype: tf.DType = tf.float32) -> InputFn:
    """Returns an input_fn of random images, which reads no data_dir."""

    def synthetic_input_fn(
        is_training: bool,
        data_dir: Any,
        batch_size: int,
        num_epochs: int | None = 1,
        context: InputContext | None = None,
    ) -> tf.data.Dataset:
        params = settings_for(model_fn).settled(use_synthetic_data=True)
        return input_fn(
            is_training, None, batch_size, num_epochs, dtype, context=context, params=params
        )

    return synthetic_input_fn


def run_recipe(recipe: Recipe[Any], flags_obj: Any) -> dict[str, Any]:
    """Runs on parsed flags, settings or a dict of overrides. Returns the last evaluation."""
    result = recipe.run(flags_obj)
    return result["metrics"] | {key: result[key] for key in ("global_step", "eval_examples")}


def random_seeds() -> tf.Tensor:
    """The two seeds that the augmentation of one image needs."""
    return tf.random.uniform([2], maxval=2**31 - 1, dtype=tf.int32)
