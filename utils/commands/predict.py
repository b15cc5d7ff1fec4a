"""Classifies files, or writes samples, with the model that a run exported.

It needs neither data nor recipe.
"""

import argparse
import logging
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from official.utils import files
from official.utils.data import decoding, pictures
from official.utils.errors import InputError, first_line
from official.utils.export.saved_model import (
    FEATURE_SIGNATURE,
    FILE_SIGNATURE,
    INPUT_NAME,
    SAMPLE_SIGNATURE,
)
from official.utils.run.run_folder import RESULT, RunFolder
from official.utils.training.strategy import unusable_gpu_warning

_log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**28
MAX_SAMPLES = 10**6
_SAMPLES_AT_ONCE = 64


def load(run_dir: str) -> Any:
    """Loads the newest export of a run folder, or the SavedModel that is `run_dir` itself."""
    path = run_dir if files.exists(files.join(run_dir, "saved_model.pb")) else _export(run_dir)
    try:
        return tf.saved_model.load(path)
    except (OSError, ValueError, IndexError, tf.errors.OpError) as error:
        raise InputError(f"{path} cannot be loaded: {first_line(error)}") from None


class Predictor:
    def __init__(self, run_dir: str) -> None:
        self._model = load(run_dir)
        if FILE_SIGNATURE not in self._model.signatures:
            raise InputError(f"{run_dir} does not take files: its recipe's Serving has no `decode`")
        self._takes_pictures = _takes_pictures(self._model)

    def __call__(self, path: str) -> dict[str, Any]:
        content = files.read_bytes(path, limit=MAX_FILE_BYTES)
        is_picture = self._takes_pictures and pictures.format_of(content) is not None
        file = tf.constant(content)
        try:
            if is_picture:
                file, is_dim = decoding.plain_file(file)
                if is_dim:
                    _log.warning(
                        "%s has 16 bits but only low values. %s", path, pictures.DIM_ADVICE
                    )
            outputs = self._model.signatures[FILE_SIGNATURE](**{INPUT_NAME: file[None]})
        except tf.errors.InvalidArgumentError:
            if is_picture:
                raise InputError(f"{path}: {pictures.fault_of(content)}") from None
            raise InputError(f"{path}: damaged, or in no format that this model reads") from None
        values = {name: tensor.numpy()[0] for name, tensor in sorted(outputs.items())}
        return {k: v.decode() if isinstance(v, bytes) else v.tolist() for k, v in values.items()}


def write_samples(run_dir: str, folder: str, seeds: range) -> None:
    """Writes a generated image for each seed, as sample_SEED.png. It depends only on its seed."""
    model = load(run_dir)
    if SAMPLE_SIGNATURE not in model.signatures:
        raise InputError(f"{run_dir} generates no samples; name the files that it is to classify")
    for start in range(0, len(seeds), _SAMPLES_AT_ONCE):
        some = list(seeds[start : start + _SAMPLES_AT_ONCE])
        outputs = model.signatures[SAMPLE_SIGNATURE](**{INPUT_NAME: tf.constant(some, tf.int64)})
        images = next((each for each in outputs.values() if each.dtype == tf.uint8), None)
        if images is None:
            raise InputError(f"{run_dir} has no uint8 images among its outputs, {list(outputs)}")
        for seed, image in zip(some, images, strict=True):
            path = files.join(folder, f"sample_{seed:05d}.png")
            files.write_with_folders(path, tf.io.encode_png(image).numpy())
    print(f"Wrote {len(seeds)} samples in {folder}")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m official predict", description=__doc__)
    parser.add_argument("run_dir", help="A run folder, or an exported SavedModel.")
    parser.add_argument("files", nargs="*", help="The files to classify. Omit for a generator.")
    parser.add_argument("--json", action="store_true", help="Print every output, as JSON lines.")
    parser.add_argument("--num_samples", type=int, help="Generate this many images. Default: 16.")
    parser.add_argument("--seed", type=int, help="The seed of the first image. Default: 0.")
    parser.add_argument("--output_dir", help="Write the images here. Default: RUN_DIR/samples.")
    options = parser.parse_intermixed_args(arguments)
    if warning := unusable_gpu_warning():
        _log.warning("%s", warning)
    if options.files:
        for name in ("num_samples", "seed", "output_dir"):
            if getattr(options, name) is not None:
                raise InputError(f"--{name} is for samples, and files are given to classify")
        _classify(Predictor(options.run_dir), options.files, as_json=options.json)
        return
    first, count = options.seed or 0, 16 if options.num_samples is None else options.num_samples
    if options.json:
        raise InputError("--json needs files to classify")
    if not (0 < count <= MAX_SAMPLES and 0 <= first < 2**31):
        raise InputError(f"--num_samples goes from 1 to {MAX_SAMPLES:,}, and --seed from 0 to 2^31")
    folder = options.output_dir or files.join(options.run_dir, "samples")
    write_samples(options.run_dir, folder, range(first, first + count))


def _takes_pictures(model: Any) -> bool:
    """Whether its raw input is 8-bit grey or RGB. Any other model gets its files as they are."""
    if FEATURE_SIGNATURE not in model.signatures:
        return True
    spec = model.signatures[FEATURE_SIGNATURE].structured_input_signature[1].get(INPUT_NAME)
    is_image = spec is not None and spec.dtype == tf.uint8 and spec.shape.rank == 4
    return is_image and spec.shape[3] in (1, 3)


def _classify(predictor: Predictor, paths: Sequence[str], *, as_json: bool) -> None:
    failures = 0
    for path in paths:
        try:
            outputs = predictor(path)
        except InputError as error:
            _log.error("%s", error)
            failures += 1
            continue
        if as_json or not {"labels", "probabilities"} <= outputs.keys():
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
