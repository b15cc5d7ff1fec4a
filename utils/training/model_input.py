"""The @input_of decorator, which gives an input_fn the same settings as its model_fn gets."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ParamSpec

import tensorflow as tf

from official.utils import files
from official.utils.data.input_fn import in_both_forms, running_params
from official.utils.errors import InputError
from official.utils.flags.settings import Settings
from official.utils.training.model_fn import ModelFn

P = ParamSpec("P")


def input_of(
    model_fn: ModelFn, *, check_preprocessing: bool = False
) -> Callable[[Callable[P, tf.data.Dataset]], Callable[P, tf.data.Dataset]]:
    """Decorates an input_fn, whose `params` then always arrive as the model's settings object.

    A caller may give a dict, parsed flags or settings. If it gives none, the function gets those
    of the Estimator that is calling it, or else the defaults.

    Args:
        model_fn: the model that the input is for.
        check_preprocessing: whether the settings decide how examples are preprocessed, as the
            `description` of the model's `Serving` says. The dataset then carries that description,
            and an Estimator whose settings ask for another refuses it.
    """

    def decorate(function: Callable[P, tf.data.Dataset]) -> Callable[P, tf.data.Dataset]:
        @functools.wraps(function)
        def input_fn(*arguments: P.args, **keywords: P.kwargs) -> tf.data.Dataset:
            call = inspect.signature(function).bind(*arguments, **keywords)
            params = call.arguments["params"] = settings_for(model_fn, call.arguments.get("params"))
            dataset = function(*call.args, **call.kwargs)
            if not check_preprocessing:
                return dataset
            options = tf.data.Options()
            options.dataset_name = _label(model_fn, params)
            return in_both_forms(dataset, lambda each: each.with_options(options))

        return input_fn

    return decorate


def settings_for(model_fn: ModelFn, params: Any = None) -> Any:
    """The settings that an input of this model follows when it is given `params`."""
    cls, running = model_fn.settings, running_params()
    assert cls is not None
    params = running if params is None else params
    if isinstance(params, Settings) and not isinstance(params, cls):
        return model_fn.resolve(_shared_with(cls, params.as_dict()))
    if isinstance(params, Mapping) and params == running:  # the plain dict of another model
        return model_fn.resolve(_shared_with(cls, params))
    return model_fn.resolve(params)


def _shared_with(cls: type[Settings], values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of another model's settings that an input of this class follows too."""
    shared: dict[str, Any] = {}
    for name in values.keys() & cls.input_settings:
        with suppress(InputError):  # the other model means something else by that name
            shared |= cls.converted({name: values[name]})
    return shared


def require_same_preprocessing(dataset: tf.data.Dataset, model_fn: ModelFn, params: Any) -> None:
    """Refuses a dataset that this model's input_fn has preprocessed for other settings."""
    name, _, made = (dataset.options().dataset_name or "").partition(" ")
    if not (model_fn.settings and model_fn.serving_fn and name == model_fn.settings.__name__):
        return
    if made != (needed := _label(model_fn, params).partition(" ")[2]):
        raise InputError(
            f"the dataset was preprocessed as {made}, but this model needs {needed}. Give the "
            "input_fn the same params as the Estimator, as in input_fn(..., params=params)"
        )


def _label(model_fn: ModelFn, params: Any) -> str:
    assert model_fn.settings and model_fn.serving_fn
    return f"{model_fn.settings.__name__} {files.to_json(model_fn.serving_fn(params).description)}"
