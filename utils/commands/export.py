"""Writes a model as a SavedModel, or as an ONNX, LiteRT or Keras file.

PATH.json, beside such a file, has the class names and says how to prepare an input. A text model's
ONNX file also gets tokenizer.json. The command runs the file in that format's own runtime, and
compares it with `predict`. If they differ, it fails and leaves nothing.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official import _arguments
from official.utils import files, user_output
from official.utils.commands import catalog, export_int8, run_exports
from official.utils.errors import InputError, ZooError, first_line
from official.utils.export import formats, interfaces, saved_model
from official.utils.export.interfaces import Interface, Tensors
from official.utils.run.finished import FinishedModel
from official.utils.run.recipe import load_recipe
from official.utils.training.weights.trained_run import TrainedRun

_log = logging.getLogger(__name__)

SAVED_MODEL = "saved_model"
TOLERANCE = 1e-4
_GRAPH = "saved_model.pb"


def write_saved_model(
    source: str, output: str, main: str | None = None, overwrite: bool = False
) -> list[str]:
    """Copies the SavedModel of `source`, loads the copy, and returns its signatures' names.

    It is written anew if it can now have more of them, as after installing the extra `text`.
    """
    path, run = run_exports.locate(source), TrainedRun.find(source)
    can_rebuild = run and (main or run.record.recipe in catalog.RECIPES)
    if can_rebuild and files.exists(files.join(path, "vocab.txt")):
        model = catalog.open_model(source, main)
        if model.serving.other_inputs().keys() - run_exports.load(path).signatures.keys():
            path = run_exports.write_temporary(model)
    others = [re.escape(name) for name in files.list_dir(path) if name != _GRAPH]
    is_own = user_output.holds(_GRAPH, "|".join(others))
    with user_output.Output(output, is_own, overwrite, [path], is_folder=True).replacing() as draft:
        saved_model.copy_to(path, draft)
        return sorted(run_exports.load(draft).signatures)


def export(
    source: str,
    kind: str,
    output: str,
    given: Mapping[str, Any] = {},
    main: str | None = None,
    overwrite: bool = False,
    *,
    int8: bool = False,
    data_dir: str | None = None,
) -> float:
    """Writes a file of one of `formats.FORMATS`, and returns its largest difference from `predict`.

    `given` has the settings that name the user's own code, and `main` the user's own recipe. With
    `int8`, the difference is that of the float32 file from which it is made.
    """
    chosen = formats.FORMATS[kind]
    if not output.endswith(chosen.suffix):
        raise InputError(f"the name of a {kind} file must end in {chosen.suffix}; got {output}")
    model = catalog.open_model(source, main, given)
    interface = _interface(model, kind, source)
    is_own = user_output.beside(f"{output}.json", r'\{\s*"labels": .*"multi_label": ')
    beside = {os.path.join(os.path.dirname(output), k): v for k, v in interface.beside.items()}
    outputs = [
        user_output.Output(x, is_own, overwrite) for x in (output, *beside, f"{output}.json")
    ]

    predicted = interface.function({k: tf.constant(v) for k, v in interface.trial.items()})
    expected = {name: each.numpy() for name, each in predicted.items() if each.dtype.is_floating}
    if kind != "onnx" and list(expected) != [formats.OUTPUT]:
        raise InputError(f"{kind} is for classifiers; export {source} as onnx or {SAVED_MODEL}")
    about = {"labels": list(interface.labels), "multi_label": "present" in predicted}
    about |= {**interface.description, "outputs": list(expected)}
    with _converting(kind):
        content = chosen.write(model.network, interface, about)
        difference = _difference(chosen.run(content, interface.trial), expected)
    if not difference <= (1 if getattr(model.params, "enable_quantize", False) else TOLERANCE):
        raise ZooError(
            f"the file's outputs differ from predict's by {difference:.1e}, which is over "
            f"{TOLERANCE:.0e}, so nothing was written"
        )
    if int8:
        recipe = catalog.recipe_of(model.run, main) if model.run else load_recipe(model.params.main)
        with _converting("int8"):
            content, measured = export_int8.convert(model, recipe, data_dir, about, content)
        about |= measured
    contents: list[str | bytes] = [content, *beside.values(), files.to_json(about, indent=2) + "\n"]
    with contextlib.ExitStack() as drafts:  # so that a full disk leaves all the earlier files
        for each, written in zip(outputs, contents, strict=True):
            files.write_atomically(drafts.enter_context(each.replacing()), written)
    return difference


def _interface(model: FinishedModel, kind: str, source: str) -> Interface:
    serving = model.serving
    if run_exports.is_of_pictures(serving.inputs):
        of_images = interfaces.of_pixels if kind == "onnx" else interfaces.of_preprocessed_images
        return of_images(model.predictions, serving)
    if serving.tokenized and kind == "onnx":
        return interfaces.of_tokens(model.predictions, serving.tokenized())
    possible = f"onnx or {SAVED_MODEL}" if serving.tokenized else SAVED_MODEL
    raise InputError(f"{source} cannot be written as {kind}; export it as {possible}")


@contextlib.contextmanager
def _converting(kind: str) -> Iterator[None]:
    try:
        yield
    except ZooError:
        raise
    except Exception as error:  # each converter and runtime has errors of its own
        raise ZooError(f"this network does not convert to {kind}: {first_line(error)}") from error


def _difference(found: Tensors, expected: Tensors) -> float:
    """The largest difference in any output. Where its values exceed 1, it is a share of them."""
    errors = [np.abs(found[k] - v) / np.maximum(np.abs(v), 1) for k, v in expected.items()]
    return float(np.max([each.max() for each in errors]))


def main(arguments: Sequence[str]) -> None:
    options = _arguments.parse("export", arguments)
    source, output, overwrite = options.model, options.output, options.overwrite
    if options.format == SAVED_MODEL:
        signatures = write_saved_model(source, output, options.main, overwrite)
        print(f"Wrote {output}, which loads and has the signatures {', '.join(signatures)}")
        return
    given = {k: v for k, v in vars(options).items() if v and k in _arguments.SETTINGS_OF_CODE}
    tf.config.experimental.enable_tensor_float_32_execution(False)  # a GPU would round otherwise
    difference = export(
        *(source, options.format, output, given, options.main, overwrite),
        int8=options.int8,
        data_dir=options.data_dir,
    )
    whose = "In float32, its" if options.int8 else "Its"
    print(f"Wrote {output}. {whose} outputs are within {difference:.1e} of predict's")
    if difference > TOLERANCE:
        _log.warning("that is over %.0e, since the run is quantized", TOLERANCE)
