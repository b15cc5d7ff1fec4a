"""Writes SavedModels that need nothing of this project to run. docs/export.md has the format."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from official.utils import files
from official.utils.errors import InputError
from official.utils.training.contract import ModeKeys, Networks, Serving
from official.utils.training.model_fn import ModelFn

INPUT_NAME = "input_tensor"
FILE_SIGNATURE = "predict_bytes"


def write(
    base: str, model_fn: ModelFn, params: Any, networks: Networks, serving: Serving, step: int
) -> str:
    def outputs(features: Any) -> dict[str, tf.Tensor]:
        predictions = dict(model_fn(features, None, ModeKeys.PREDICT, params, networks).predictions)
        if not predictions:
            raise InputError("the model_fn returns no predictions to export")
        if serving.label_names:
            predictions["labels"] = tf.gather(list(serving.label_names), predictions["classes"])
        return predictions

    named = isinstance(serving.inputs, Mapping)
    specs = serving.inputs if named else {INPUT_NAME: serving.inputs}
    module = tf.Module()
    module.weights = [variable.value for each in networks.values() for variable in each.variables]
    module.global_step = tf.Variable(step, dtype=tf.int64, trainable=False)
    module.label_names = tf.Variable(list(serving.label_names), dtype=tf.string, trainable=False)
    module.predict = _signature(
        lambda inputs: outputs(serving.preprocess(inputs if named else inputs[INPUT_NAME])), specs
    )
    signatures = {}
    if serving.decode:
        signatures[FILE_SIGNATURE] = module.predict_bytes = _signature(
            lambda inputs: outputs(_features_of_files(inputs[INPUT_NAME], serving)),
            {INPUT_NAME: tf.TensorSpec([None], tf.string)},
        )
    main = module.predict_bytes if serving.files_by_default else module.predict
    signatures |= {"serving_default": main, "predict": main}

    def fill(path: str) -> None:
        tf.io.gfile.makedirs(path)
        for name, content in serving.extra_files(networks).items():
            files.write_atomically(files.join(path, name), content)
        tf.saved_model.save(module, path, signatures)

    return _new_version(base, fill)


def copy(source: str, base: str) -> str:
    def copy_to(target: str) -> None:
        for folder, _, names in tf.io.gfile.walk(source, topdown=False):
            inner = target + folder.removeprefix(source)
            tf.io.gfile.makedirs(inner)
            for name in names:
                tf.io.gfile.copy(files.join(folder, name), files.join(inner, name))

    return _new_version(base, copy_to)


def _signature(function: Callable[[Any], Any], specs: Mapping[str, tf.TensorSpec]) -> Any:
    """A function of one tensor for each of `specs`, named as there."""
    return tf.function(
        lambda *tensors: function(dict(zip(specs, tensors, strict=True))),
        input_signature=[tf.TensorSpec(each.shape, each.dtype, k) for k, each in specs.items()],
        autograph=False,
    )


def _features_of_files(contents: tf.Tensor, serving: Serving) -> tf.Tensor:
    """One file at a time, since only preprocessing brings them to one shape."""

    def features(content: tf.Tensor) -> tf.Tensor:
        assert serving.decode
        return serving.preprocess(serving.decode(content)[None])[0]

    one = tf.function(features, autograph=False).get_concrete_function(tf.TensorSpec([], tf.string))
    spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, one.structured_outputs)
    return tf.map_fn(one, contents, fn_output_signature=spec)


def _new_version(base: str, fill: Callable[[str], Any]) -> str:
    """A folder named by the time, as TensorFlow Serving expects. It appears only when whole."""
    taken = [int(name) for name in files.list_dir(base) if name.isdecimal()]
    path = files.join(base, str(max([int(time.time()), *(each + 1 for each in taken)])))
    with files.writing(path):
        if "://" in path:  # object stores cannot rename a folder; saved_model.pb comes last
            fill(path)
            return path
        temporary = path + files.TEMPORARY_SUFFIX
        try:
            fill(temporary)
            tf.io.gfile.rename(temporary, path)
        finally:
            files.remove(temporary)
    return path
