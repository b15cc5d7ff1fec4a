"""Writes a run's model as a SavedModel, or an image classifier as a Keras, LiteRT or ONNX file.

PATH.json, beside such a file, has the class names and says how to prepare an image. The command
then runs what it wrote, in that format's own runtime, and compares it with `predict`. If they
differ, it fails and leaves nothing.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official import _arguments
from official.utils import files, user_output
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
_GRAPH = "saved_model.pb"
_TRIAL_IMAGES, _TRIAL_SIDE = 4, 300


def export(
    run_dir: str,
    kind: str,
    output: str,
    given: Mapping[str, Any] = {},
    main: str | None = None,
    overwrite: bool = False,
) -> float | None:
    """Returns the largest difference in a probability, or None for a model that takes no images.

    `given` has the settings that name the user's own code, and `main` the user's own recipe.
    """
    source = run_exports.locate(run_dir)
    reference = run_exports.load(source)
    pixels = _trial_images(reference)
    if kind == SAVED_MODEL:
        others = [re.escape(name) for name in files.list_dir(source) if name != _GRAPH]
        is_own = user_output.holds(_GRAPH, "|".join(others))
        with user_output.Output(
            output, is_own, overwrite, [source], is_folder=True
        ).replacing() as draft:
            saved_model.copy_to(source, draft)
            copy = run_exports.load(draft)
            return None if pixels is None else _compare(_predicted(copy, pixels), reference, pixels)
    if pixels is None:
        raise InputError(f"{kind} is for image classifiers; export {run_dir} as saved_model")
    if not output.endswith(suffix := formats.FORMATS[kind].suffix):
        raise InputError(f"the name of a {kind} file must end in {suffix}; got {output}")
    is_own = user_output.beside(f"{output}.json", r'\{\s*"labels": .*"multi_label": ')
    file, about = (
        user_output.Output(path, is_own, overwrite) for path in (output, f"{output}.json")
    )
    model, run = catalog.open_model(run_dir, main, given), TrainedRun.open(run_dir)
    is_multi_label = "present" in reference.signatures[FEATURE_SIGNATURE].structured_outputs
    content, description, found = _convert(model, kind, pixels, is_multi_label)
    is_rounded = run.settings.get("dtype") in ("fp16", "bf16") or run.settings.get(
        "enable_quantize"
    )
    difference = _compare(found, reference, pixels, 1 if is_rounded else TOLERANCE)
    with file.replacing() as draft:  # so that a full disk leaves both earlier files
        files.write_atomically(draft, content)
        about.write(files.to_json(description, indent=2) + "\n")
    return difference


def _compare(
    found: np.ndarray, reference: Any, pixels: np.ndarray, limit: float = TOLERANCE
) -> float:
    """Returns the largest difference from `predict`'s probabilities, or fails above `limit`."""
    difference = float(np.abs(found - _predicted(reference, pixels)).max())
    if not difference <= limit:
        raise ZooError(
            f"the export's probabilities differ from predict's by {difference:.1e}, which is over "
            f"{TOLERANCE:.0e}, so nothing was written"
        )
    return difference


def _convert(
    model: FinishedModel, kind: str, pixels: np.ndarray, is_multi_label: bool
) -> tuple[bytes, dict[str, Any], np.ndarray]:
    """Returns the file's content, its description, and its outputs for `pixels`."""
    chosen = formats.FORMATS[kind]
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
        return content, description, chosen.run(content, prepared)
    except ZooError:
        raise
    except Exception as error:  # each converter and runtime has errors of its own
        raise ZooError(f"this network does not convert to {kind}: {first_line(error)}") from error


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
    options = _arguments.parse("export", arguments)
    given = {k: v for k, v in vars(options).items() if v and k in _arguments.SETTINGS_OF_CODE}
    tf.config.experimental.enable_tensor_float_32_execution(False)  # a GPU would round otherwise
    difference = export(
        options.run_dir, options.format, options.output, given, options.main, options.overwrite
    )
    if difference is None:
        print(f"Wrote {options.output}, which loads")
        return
    print(f"Wrote {options.output}. Its probabilities are within {difference:.1e} of predict's")
    if not difference <= TOLERANCE:
        _log.warning("that is over %.0e, since the run is quantized, or in fp16 or bf16", TOLERANCE)
