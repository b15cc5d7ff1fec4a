"""Classifies files with the model that a run exported. It needs neither data nor recipe."""

import argparse
import logging
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from official.utils import files
from official.utils.errors import InputError, first_line
from official.utils.export.saved_model import FILE_SIGNATURE, INPUT_NAME
from official.utils.training.run_folder import RESULT, RunFolder

_log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**28


class Predictor:
    def __init__(self, run_dir: str) -> None:
        """`run_dir` may also be an exported SavedModel's own folder."""
        path = run_dir if files.exists(files.join(run_dir, "saved_model.pb")) else _export(run_dir)
        try:
            self._model = tf.saved_model.load(path)
        except (OSError, ValueError, IndexError, tf.errors.OpError) as error:
            raise InputError(f"{path} cannot be loaded: {first_line(error)}") from None
        if FILE_SIGNATURE not in self._model.signatures:
            raise InputError(f"{path} does not take files: its recipe's Serving has no `decode`")

    def __call__(self, path: str) -> dict[str, Any]:
        content = files.read_bytes(path, limit=MAX_FILE_BYTES)
        try:
            outputs = self._model.signatures[FILE_SIGNATURE](**{INPUT_NAME: tf.constant([content])})
        except tf.errors.InvalidArgumentError:
            raise InputError(f"{path}: damaged, or in no format that this model reads") from None
        values = {name: tensor.numpy()[0] for name, tensor in sorted(outputs.items())}
        return {k: v.decode() if isinstance(v, bytes) else v.tolist() for k, v in values.items()}


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m official predict", description=__doc__)
    parser.add_argument("run_dir", help="a run folder, or an exported SavedModel")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--json", action="store_true", help="print every output, as JSON lines")
    options = parser.parse_args(arguments)
    predictor, failures = Predictor(options.run_dir), 0
    for path in options.files:
        try:
            outputs = predictor(path)
        except InputError as error:
            _log.error("%s", error)
            failures += 1
            continue
        if options.json or not {"labels", "probabilities"} <= outputs.keys():
            print(files.to_json({"file": path} | outputs))
        else:
            print(f"{path}: {outputs['labels']} ({max(outputs['probabilities']):.1%})")
    if failures:
        raise SystemExit(InputError.exit_status)


def _export(run_dir: str) -> str:
    folder = RunFolder(run_dir)
    if folder.record() is None:
        raise InputError(f"{run_dir} is not a run folder")
    advice = "finish the run, or rerun it with --eval_only, to export its newest checkpoint"
    exports = folder.exports()
    if not exports:
        raise InputError(f"{run_dir} has no exported model yet: {advice}")
    if "export" not in (folder.read(RESULT) or {}):
        _log.warning("%s has trained on since this export: %s", run_dir, advice)
    return exports[-1]
