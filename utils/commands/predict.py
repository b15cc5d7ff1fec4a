"""Applies a trained model to images or to texts, or writes a generator's samples.

An input is an image, or a folder or a table of them. For a text model it is a sentence, or a .txt
file or a table of them.
"""

import argparse
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tqdm import tqdm

from official import _arguments
from official.utils import files, user_output
from official.utils.commands import run_exports
from official.utils.data import tables
from official.utils.errors import InputError
from official.utils.export.named_tensors import INPUT_NAME
from official.utils.export.saved_model import SAMPLE_SIGNATURE
from official.utils.loaded import opening, rows, texts
from official.utils.loaded.images import FileModel
from official.utils.loaded.rows import Row
from official.utils.training.devices import runtime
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


@runtime.tensor_float_32(False)  # so that a GPU gives the answers of a CPU and of the exports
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
    model = opening.load(options.run_dir, options.main)
    runtime.keep_freed_memory()
    is_of_images = isinstance(model, FileModel)
    if options.pair is not None and is_of_images:
        raise InputError("--pair is for a text model")
    given = options.files if options.pair is None else [(x, options.pair) for x in options.files]
    paths = [each for each in options.files if is_of_images or _LIKE_A_PATH.fullmatch(each)]
    if output and (missing := next((each for each in paths if not files.exists(each)), None)):
        raise InputError(f"{missing}: no such file or folder")
    columns = options.columns.split(",") if options.columns else ()
    given = given if is_of_images else texts.with_files(given)
    items = model.items(given, columns, options.image_dir)
    is_json = options.json or options.embeddings
    counts = Counter[str]()

    def found() -> Iterator[Row]:
        shown = tqdm(items, disable=None if output else True)  # None shows it on a terminal
        for item, outputs in model.results(shown, options.embeddings, top_k):
            counts["errors" if "error" in outputs else "rows"] += 1
            if "error" in outputs:
                continue
            row = rows.to_row(item.named, outputs, model.labels, top_k)
            row = rows.without_unsure_labels(row, options.min_probability)
            counts["unsure"] += options.min_probability is not None and not row["label"]
            if options.json or not (output or "label" in row):
                row = ({"file": item.named["input"]} if is_of_images else item.named) | outputs
            yield rows.joined(row, item.others if output or is_json else ())
        if output and counts["errors"] and not counts["rows"]:
            raise InputError(f"no input could be read, so {output} is not written")

    if output:
        _write(found(), options)
        unsure = f"; {counts['unsure']} are too unsure to have a label" if counts["unsure"] else ""
        print(f"Wrote {counts['rows']} rows to {output}{unsure}")
    else:
        for row in found():
            print(files.to_json(row) if is_json else _sentence(row))
    if counts["errors"]:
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


def _write(found: Iterator[Row], options: argparse.Namespace) -> None:
    suffix, first = options.output.lower().rpartition(".")[2], list(itertools.islice(found, 1))
    is_own = partial(_has_columns, list(first[0]) if first else ["input", "label", "probability"])
    output = user_output.Output(options.output, is_own, options.overwrite, options.files)
    found = itertools.chain(first, found)
    with output.replacing() as draft, tf.io.gfile.GFile(draft, "w") as file:
        file.write("")
        if suffix == "jsonl":
            lines = (files.to_json(row) + "\n" for row in found)
        else:
            write = tables.to_csv if suffix == "csv" else tables.to_tsv
            lines = (write([cells]) for cells in _as_table(found))
        for line in lines:
            file.write(line)


def _as_table(found: Iterable[Row]) -> Iterator[list[Any]]:
    """The header, and each row's cells. An embedding gets a column for each number."""
    header: list[str] = []
    left_out: set[str] = set()
    for row in found:
        if isinstance(row.get("embedding"), list):
            row |= {f"embedding_{n}": each for n, each in enumerate(row.pop("embedding"))}
        if not header:
            yield (header := list(row))
        left_out |= row.keys() - header
        yield [_as_cell(row.get(name, "")) for name in header]
    if left_out:
        _log.warning("the first input lacks the columns %s, so they are left out", sorted(left_out))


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
