"""Applies a finished run's model to images or to texts, or writes a generator's samples.

An input is an image, or a folder or a table of them. For a text model it is a sentence, or a .txt
file or a table of them.
"""

import argparse
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tqdm import tqdm

from official import _arguments
from official.utils import files, user_output
from official.utils.commands import predictors, run_exports
from official.utils.commands.predictors import Predictor, Row
from official.utils.data import tables
from official.utils.errors import InputError
from official.utils.export.named_tensors import INPUT_NAME
from official.utils.export.saved_model import SAMPLE_SIGNATURE
from official.utils.training.devices.strategy import unusable_gpu_warning

_log = logging.getLogger(__name__)

MAX_SAMPLES = 10**6
_SAMPLES_AT_ONCE, _PNG_HEADER = 64, 33
_OPTIONAL_COLUMN = re.compile(r"(label|probability)_\d+|embedding(_\d+)?")
_OF_SAMPLES = ("num_samples", "seed", "output_dir")
_OF_INPUTS = (
    *("json", "output", "top_k", "min_probability", "embeddings"),
    *("columns", "image_dir", "pair"),
)
_LIKE_A_PATH = re.compile(r"\S*(/\S*|\.[a-zA-Z]\w+)")


def write_samples(run_dir: str, folder: str, seeds: range, overwrite: bool = False) -> None:
    """Writes a generated image for each seed, as sample_SEED.png. It depends only on its seed."""
    model = run_exports.load(run_dir)
    if SAMPLE_SIGNATURE not in model.signatures:
        raise InputError(f"{run_dir} generates no samples; name the files that it is to classify")
    for start in range(0, len(seeds), _SAMPLES_AT_ONCE):
        some = list(seeds[start : start + _SAMPLES_AT_ONCE])
        outputs = model.signatures[SAMPLE_SIGNATURE](**{INPUT_NAME: tf.constant(some, tf.int64)})
        images = next((each for each in outputs.values() if each.dtype == tf.uint8), None)
        if images is None:
            raise InputError(f"{run_dir} has no uint8 images among its outputs, {list(outputs)}")
        for seed, image in zip(some, images, strict=True):
            png, path = (
                tf.io.encode_png(image).numpy(),
                files.join(folder, f"sample_{seed:05d}.png"),
            )
            is_same_size = user_output.starts_with(
                "".join(rf"\x{x:02x}" for x in png[:_PNG_HEADER])
            )
            user_output.Output(path, is_same_size, overwrite).write(png)
    print(f"Wrote {len(seeds)} samples in {folder}")


def main(arguments: Sequence[str]) -> None:
    options = _arguments.parse("predict", arguments)
    if warning := unusable_gpu_warning():
        _log.warning("%s", warning)
    if options.files:
        for name in _OF_SAMPLES:
            if getattr(options, name) is not None:
                raise InputError(f"--{name} is for samples, and files are given to classify")
        _apply(options)
        return
    first, count = options.seed or 0, 16 if options.num_samples is None else options.num_samples
    if idle := [name for name in _OF_INPUTS if getattr(options, name)]:
        raise InputError(f"--{idle[0]} needs files to classify")
    if not (0 < count <= MAX_SAMPLES and 0 <= first < 2**31):
        raise InputError(f"--num_samples goes from 1 to {MAX_SAMPLES:,}, and --seed from 0 to 2^31")
    folder = options.output_dir or files.join(options.run_dir, "samples")
    write_samples(options.run_dir, folder, range(first, first + count), options.overwrite)


def _apply(options: argparse.Namespace) -> None:
    output, top_k = options.output, 1 if options.top_k is None else options.top_k
    if output and (options.json or not output.lower().endswith((".tsv", ".csv", ".jsonl"))):
        raise InputError("--output is a .csv, .tsv or .jsonl file, and takes the place of --json")
    if options.json and options.min_probability is not None:
        raise InputError("--json prints every output as it is, so leave out --min_probability")
    logging.getLogger("official").setLevel(logging.WARNING)  # standard output is for the results
    predictor: Any = predictors.open_predictor(options.run_dir, options.embeddings, options.main)
    if options.pair is not None and isinstance(predictor, Predictor):
        raise InputError("--pair is for a text model")
    given = options.files if options.pair is None else [(x, options.pair) for x in options.files]
    columns = options.columns.split(",") if options.columns else ()
    is_of_images = isinstance(predictor, Predictor)
    paths = [each for each in options.files if is_of_images or _LIKE_A_PATH.fullmatch(each)]
    if output and (missing := next((each for each in paths if not files.exists(each)), None)):
        raise InputError(f"{missing}: no such file or folder")
    if is_of_images:
        count = len(inputs := predictor.expand(given, columns, options.image_dir))
    elif options.image_dir:
        raise InputError("--image_dir is for an image model")
    else:  # The first pass keeps no row, and finds a bad one before the work starts.
        count = sum(1 for _ in predictor.expand(given, columns))
        inputs = predictor.expand(given, columns)
    failures = unsure = 0

    def rows() -> Iterator[Row]:
        nonlocal failures, unsure
        is_hidden = None if output else True  # None shows the bar on a terminal
        for own, outputs in tqdm(predictor.results(inputs), total=count, disable=is_hidden):
            if "error" in outputs:
                failures += 1
                continue
            row = predictors.to_row(own, outputs, predictor.label_names, top_k)
            is_raw = options.json or not (output or "label" in row)
            named = {"file": own["input"]} if is_of_images else own
            row = predictors.without_unsure_labels(row, options.min_probability)
            unsure += options.min_probability is not None and not row["label"]
            yield named | outputs if is_raw else row
        if output and failures == count > 0:
            raise InputError(f"no input could be read, so {output} is not written")

    if output:
        _write(rows(), options)
        without_label = f"; {unsure} are too unsure to have a label" if unsure else ""
        print(f"Wrote {count - failures} rows to {output}{without_label}")
    else:
        for row in rows():
            print(files.to_json(row) if options.json or options.embeddings else _sentence(row))
    if failures:
        raise SystemExit(InputError.exit_status)


def _sentence(row: Row) -> str:
    """A row as a person reads it, or as JSON if it has no label."""
    if "label" not in row:
        return files.to_json(row)
    labels, shares = (
        [value for key, cell in row.items() if key.startswith(name) for value in _listed(cell)]
        for name in ("label", "probability")
    )
    if row["label"] == "" and row.get("probability") and "start" not in row:
        return f"{row['input']}: unsure ({row['probability']:.1%})"
    parts = [f"{label} ({share:.1%})" for label, share in zip(labels, shares, strict=False)]
    if "spans" in row:
        parts = [f"{span['text']} = {part}" for span, part in zip(row["spans"], parts, strict=True)]
    return f"{row['input']}: {', '.join(parts or map(str, labels)) or 'nothing'}"


def _listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [] if cell is None else [cell]


def _write(rows: Iterator[Row], options: argparse.Namespace) -> None:
    """In a table, an embedding gets a column for each number, and any other list is JSON."""
    suffix, first = options.output.lower().rpartition(".")[2], list(itertools.islice(rows, 1))
    is_own = partial(_has_columns, list(first[0]) if first else ["input", "label", "probability"])
    output = user_output.Output(options.output, is_own, options.overwrite, options.files)
    with output.replacing() as draft, tf.io.gfile.GFile(draft, "w") as file:
        file.write("")
        for number, row in enumerate(itertools.chain(first, rows)):
            if suffix == "jsonl":
                file.write(files.to_json(row) + "\n")
                continue
            row |= {f"embedding_{n}": each for n, each in enumerate(row.pop("embedding", ()))}
            cells = (_as_cell(each) for each in row.values())
            write = tables.to_csv if suffix == "csv" else tables.to_tsv
            file.write(write([cells] if number else [row, cells]))


def _has_columns(columns: Iterable[str], path: str) -> bool:
    """Whether a table has just these columns, apart from those of --top_k and --embeddings."""
    try:
        found = next(tables.stream(path)).cells
    except InputError:
        return False
    return all(map(_OPTIONAL_COLUMN.fullmatch, set(found) ^ set(columns)))


def _as_cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return f"{value:.7g}" if isinstance(value, float) else value
