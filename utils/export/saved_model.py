"""Writes SavedModels that need nothing of this project to run. docs/export.md has the format."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from official.utils import files, user_output
from official.utils.data.serving import Serving
from official.utils.errors import InputError
from official.utils.export import named_tensors
from official.utils.training.contract import ModeKeys, Networks
from official.utils.training.inspection import mistakes
from official.utils.training.inspection.layer_calls import tapped
from official.utils.training.model_fn import ModelFn
from official.utils.training.weights.names import layers_of

FILE_SIGNATURE, SAMPLE_SIGNATURE, FEATURE_SIGNATURE = "predict_bytes", "sample", "features"
FILE_FEATURE_SIGNATURE = "features_bytes"


def write(
    base: str, model_fn: ModelFn, params: Any, networks: Networks, serving: Serving, step: int
) -> str:
    layers = [layer for each in networks.values() for layer in layers_of(each)]
    # One function, so that the signatures share one trace.
    forward = tf.function(
        lambda features: outputs(model_fn, params, networks, serving, step, features),
        autograph=False,
    )

    def predictions_of(features: Any) -> dict[str, tf.Tensor]:
        return forward(features)[0]

    def with_features(features: Any) -> dict[str, tf.Tensor]:
        return with_embedding(*forward(features))

    def signature(prepare: Callable[[Any], Any], specs: Any, answer: Any = predictions_of) -> Any:
        return named_tensors.signature(lambda inputs: answer(prepare(inputs)), specs)

    def for_each(to_raw: Callable[[tf.Tensor], tf.Tensor]) -> Any:
        """Traced once, for all the signatures that use it."""
        return tf.function(lambda items: _features_of_each(items, to_raw, serving), autograph=False)

    module = tf.Module()
    module.global_step = tf.Variable(step, dtype=tf.int64, trainable=False)
    module.label_names = tf.Variable(list(serving.label_names), dtype=tf.string, trainable=False)
    if bit_depth := serving.description.get("bit_depth"):  # for a client that decodes files itself
        module.bit_depth = tf.Variable(bit_depth, dtype=tf.int64, trainable=False)
    module.predict = signature(serving.preprocess, serving.inputs)
    # A network that takes no part in predicting, such as a teacher, is left out.
    used = {id(each): each for each in module.predict.get_concrete_function().variables}
    owned = (list(map(_first_copy, each.variables)) for each in networks.values())
    weights = [value for own in owned if used.keys() & {*map(id, own)} for value in own]
    module.weights = list(({id(each): each for each in weights} | used).values())
    module.tables = _tables_of(layers)
    signatures = {}
    if serving.decode:
        decode, contents = for_each(serving.decode), tf.TensorSpec([None], tf.string)
        signatures[FILE_SIGNATURE] = module.predict_bytes = signature(decode, contents)
        signatures[FILE_FEATURE_SIGNATURE] = signature(decode, contents, with_features)
        signatures[FEATURE_SIGNATURE] = signature(serving.preprocess, serving.inputs, with_features)
    if draw := serving.draw:
        seeded = for_each(lambda seed: draw(tf.stack([seed, 0])))
        signatures[SAMPLE_SIGNATURE] = signature(seeded, tf.TensorSpec([None], tf.int64))
    for name, other in serving.other_inputs().items():
        signatures[name] = signature(
            other.to_features, other.inputs, lambda each: dict(each) | predictions_of(each)
        )
    main = module.predict_bytes if serving.files_by_default else module.predict
    signatures |= {"serving_default": main, "predict": main}

    def fill(path: str) -> None:
        tf.io.gfile.makedirs(path)
        for name, content in serving.extra_files(networks).items():
            files.write_atomically(files.join(path, name), content)
        tf.saved_model.save(module, path, signatures)

    return _new_version(base, fill)


def outputs(
    model_fn: ModelFn, params: Any, networks: Networks, serving: Serving, step: int, features: Any
) -> tuple[dict[str, tf.Tensor], list[tf.Tensor]]:
    """The predictions, and the input of the last dense layer if there is one."""
    layers = [layer for each in networks.values() for layer in layers_of(each)]
    dense = [each for each in layers if isinstance(each, keras.layers.Dense) and serving.decode]
    with (
        mistakes.offering_global_step(tf.constant(step, tf.int64)),
        _channels_last_inside(layers),
        tapped(dense) as calls,
    ):
        spec = model_fn(features, None, ModeKeys.PREDICT, params, networks)
    predictions = dict(spec.predictions)
    if not predictions:
        raise InputError("the model_fn returns no predictions to export")
    names = list(serving.label_names)
    if names and "present" in predictions:
        predictions["labels"] = tf.where(predictions["present"], names, "")
    elif names:
        predictions["labels"] = tf.gather(names, predictions["classes"])
    here = tf.compat.v1.get_default_graph()  # and not inside a loop or a branch
    last = [each.inputs for each in calls[-1:] if getattr(each.inputs, "graph", None) is here]
    return predictions, [tf.cast(each, tf.float32) for each in last]


def with_embedding(predictions: dict[str, Any], last: list[tf.Tensor]) -> dict[str, tf.Tensor]:
    """Adds the second of `outputs` as `features`, unless the model_fn has given its own."""
    return dict(zip([FEATURE_SIGNATURE], last, strict=False)) | predictions


def copy(source: str, base: str) -> str:
    """Copies a SavedModel to a new, numbered folder in `base`, and returns that."""
    return _new_version(base, partial(copy_to, source))


def copy_to(source: str, target: str) -> None:
    source = source.rstrip("/")
    for folder, _, names in tf.io.gfile.walk(source, topdown=False):
        inner = target + folder.removeprefix(source)
        tf.io.gfile.makedirs(inner)
        for name in names:
            tf.io.gfile.copy(files.join(folder, name), files.join(inner, name))


def _first_copy(variable: keras.Variable) -> tf.Variable:
    """A mirrored variable's copy on the first replica, which is the one that an export reads."""
    value = variable.value
    is_mirrored = isinstance(value, tf.distribute.DistributedValues)
    return value.distribute_strategy.experimental_local_results(value)[0] if is_mirrored else value


@contextmanager
def _channels_last_inside(layers: list[keras.Layer]) -> Iterator[None]:
    """Makes channels_first convolutions and poolings transpose their input and their output.

    Without oneDNN, a CPU has no kernels for their own layout.
    """

    def transposing(call: Callable[..., Any], inputs: tf.Tensor, **options: Any) -> tf.Tensor:
        outputs = call(keras.ops.moveaxis(inputs, 1, -1), **options)
        return keras.ops.moveaxis(outputs, -1, 1)

    with ExitStack() as stack:
        for layer in layers:
            has_window = hasattr(layer, "kernel_size") or hasattr(layer, "pool_size")
            is_plain = layers_of(layer) == [layer] and not hasattr(layer, "state_size")  # no RNN
            if has_window and is_plain and getattr(layer, "data_format", "") == "channels_first":
                changes = {"data_format": "channels_last", "call": partial(transposing, layer.call)}
                stack.enter_context(mock.patch.dict(vars(layer), changes))
        yield


def _tables_of(layers: list[keras.Layer]) -> list[Any]:
    """The lookup tables that layers hold, which a SavedModel must own."""
    held = [value for layer in layers for value in vars(layer).values()]
    resource = tf.saved_model.experimental.TrackableResource
    return [each for each in held if isinstance(each, resource)]


def _features_of_each(
    items: tf.Tensor, to_raw: Callable[[tf.Tensor], tf.Tensor], serving: Serving
) -> Any:
    """One file or seed at a time, since only preprocessing brings files to one shape."""

    def features(item: tf.Tensor) -> Any:
        return tf.nest.map_structure(lambda each: each[0], serving.preprocess(to_raw(item)[None]))

    one = tf.function(features, autograph=False).get_concrete_function(
        tf.TensorSpec([], items.dtype)
    )
    spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, one.structured_outputs)
    return tf.map_fn(one, items, fn_output_signature=spec)


def _new_version(base: str, fill: Callable[[str], Any]) -> str:
    """A folder named by the time, as TensorFlow Serving expects. It appears only when whole."""
    taken = [int(name) for name in files.list_dir(base) if name.isdecimal()]
    path = files.join(base, str(max([int(time.time()), *(each + 1 for each in taken)])))
    with user_output.Output(path, lambda taken: False, is_folder=True).replacing() as draft:
        fill(draft)  # An object store is filled in place, and there saved_model.pb comes last.
    return path
