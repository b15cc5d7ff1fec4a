"""Writes a run's model as a SavedModel, or an image classifier as a Keras, LiteRT or ONNX file.

PATH.json, beside such a file, has the class names and says how to prepare an image. The command
then runs what it wrote, in that format's own runtime, and compares it with `predict`.
"""

import argparse
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.utils import files
from official.utils.commands import catalog, run_exports
from official.utils.errors import InputError, ZooError, first_line
from official.utils.export import formats, saved_model
from official.utils.export.named_tensors import INPUT_NAME
from official.utils.export.saved_model import FEATURE_SIGNATURE
from official.utils.run.finished import FinishedModel
from official.utils.training.weights.trained_run import TrainedRun

_log = logging.getLogger(__name__)

SAVED_MODEL = "saved_model"
TOLERANCE = 1e-4
_TRIAL_IMAGES, _TRIAL_SIDE = 4, 300


def export(
    run_dir: str, kind: str, output: str, given: Mapping[str, Any] = {}, main: str | None = None
) -> float | None:
    """Returns the largest difference in a probability, or None for a model that takes no images.

    `given` has the settings that name the user's own code, and `main` the user's own recipe.
    """
    source = run_exports.locate(run_dir)
    reference = run_exports.load(source)
    pixels = _trial_images(reference)
    if kind == SAVED_MODEL:
        if files.list_dir(output) or (files.exists(output) and not files.is_dir(output)):
            raise InputError(f"{output} exists; a SavedModel needs a new or empty folder")
        with files.writing(output):
            saved_model.copy_to(source, output)
        copy = run_exports.load(output)
        if pixels is None:
            return None
        found = _predicted(copy, pixels)
    else:
        if pixels is None:
            raise InputError(f"{kind} is for image classifiers; export {run_dir} as saved_model")
        model = catalog.finished_model(TrainedRun.open(run_dir), main, given)
        is_multi_label = "present" in reference.signatures[FEATURE_SIGNATURE].structured_outputs
        found = _write_file(model, kind, output, pixels, is_multi_label)
    return float(np.abs(found - _predicted(reference, pixels)).max())


def _write_file(
    model: FinishedModel, kind: str, output: str, pixels: np.ndarray, is_multi_label: bool
) -> np.ndarray:
    """Writes the file and its description, once it has run. Returns its outputs for `pixels`."""
    chosen = formats.FORMATS[kind]
    if not output.endswith(chosen.suffix):
        raise InputError(f"the name of a {kind} file must end in {chosen.suffix}; got {output}")
    assert model.model_fn.serving_fn
    serving = model.model_fn.serving_fn(model.params)
    prepared = np.asarray(serving.preprocess(tf.constant(pixels)))
    squash = keras.layers.Activation(
        "sigmoid" if is_multi_label else "softmax", name=formats.OUTPUT
    )
    images = keras.Input(prepared.shape[1:], name=formats.INPUT)
    description = {
        "labels": list(serving.label_names),
        "multi_label": is_multi_label,
        "input": {"name": formats.INPUT, "dtype": "float32", "shape": [None, *prepared.shape[1:]]},
        "preprocessing": dict(serving.description),
    }
    whole = keras.Model(images, squash(model.network(images)))
    try:
        content = chosen.write(whole, description)
        outputs = chosen.run(content, prepared)
    except ZooError:
        raise
    except Exception as error:  # each converter and runtime has errors of its own
        raise ZooError(f"this network does not convert to {kind}: {first_line(error)}") from error
    files.write_with_folders(output, content)
    files.write_json(f"{output}.json", description)
    return outputs


def _trial_images(model: Any) -> np.ndarray | None:
    """Random patches of colour, in a shape that the model takes, if it classifies images."""
    if FEATURE_SIGNATURE not in model.signatures or not (spec := run_exports.picture_spec(model)):
        return None
    coarse = np.random.default_rng(0).uniform(0, 255, (_TRIAL_IMAGES, 6, 6, spec.shape[3]))
    sides = [side or _TRIAL_SIDE for side in spec.shape[1:3]]
    return np.asarray(tf.image.resize(coarse, sides)).astype(np.uint8)


def _predicted(model: Any, pixels: np.ndarray) -> np.ndarray:
    return np.asarray(model.signatures[FEATURE_SIGNATURE](**{INPUT_NAME: pixels})[formats.OUTPUT])


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m official export", description=__doc__)
    parser.add_argument("run_dir", help="The folder of a finished run, or a zoo: name.")
    parser.add_argument("--format", required=True, choices=[SAVED_MODEL, *formats.FORMATS])
    parser.add_argument("--output", required=True, help="The file, or folder, to write.")
    parser.add_argument("--main", help=catalog.MAIN_HELP)
    for name in (code := ("network", "teacher_network")):
        parser.add_argument(f"--{name}", help=f"The run's --{name}, if that is MODULE:FUNCTION.")
    options = parser.parse_args(arguments)
    given = {name: getattr(options, name) for name in code if getattr(options, name)}
    difference = export(options.run_dir, options.format, options.output, given, options.main)
    if difference is None:
        print(f"Wrote {options.output}, which loads")
        return
    print(f"Wrote {options.output}. Its probabilities are within {difference:.1e} of predict's")
    if not difference <= TOLERANCE:
        _log.warning(
            "that is over %.0e. It is expected only of a run in fp16 or bf16, or a quantized one",
            TOLERANCE,
        )
