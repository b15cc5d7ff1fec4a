"""Applies a run's model to files or to texts, and gives a row of results for each."""

import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official import _internals
from official.utils import files
from official.utils.commands import catalog, run_exports
from official.utils.data import tables
from official.utils.data.datasets import folders, image_lists
from official.utils.data.images import decoding, pictures
from official.utils.data.packed import chunks
from official.utils.data.text import text_files
from official.utils.errors import InputError
from official.utils.export.named_tensors import INPUT_NAME
from official.utils.export.saved_model import (
    FEATURE_SIGNATURE,
    FILE_FEATURE_SIGNATURE,
    FILE_SIGNATURE,
)
from official.utils.run.finished import TextReader
from official.utils.training.weights.trained_run import TrainedRun

_log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**28
_FILES_AT_ONCE, _TEXTS_AT_ONCE = 16, 256
_BATCHES_BETWEEN_CLEARS = 32
_TEXT_FILES = (".txt", ".txt.gz", *tables.EXTENSIONS)

Row = dict[str, Any]
Input = files.PathLike | Sequence[str]


def predict(
    run_dir: files.PathLike,
    inputs: Input | Iterable[Input],
    *,
    top_k: int = 1,
    min_probability: float | None = None,
    embeddings: bool = False,
    columns: Sequence[str] = (),
    main: str | None = None,
) -> list[Row]:
    """Applies a finished run's model. Returns the rows that `python -m official predict` writes.

    Args:
        run_dir: the run folder.
        inputs: one input or a list of them. For an image model, each is a file, a folder or a
            table of paths. For a text model, each is a text, a tuple of two, or a file.
        top_k: how many classes to give, as `label`, `label_2` and so on.
        min_probability: a row whose `probability` is lower gets an empty label. Where a row has a
            list of labels, those that are less probable are left out.
        embeddings: whether each row also gets its `embedding`.
        columns: the columns of a table that hold the texts or the paths, if they are unusual.
        main: for a text model of your own, the module or the .py file of its recipe.

    An image that cannot be read is logged, and its row has only `input` and `error`.
    """
    predictor: Any = open_predictor(os.fspath(run_dir), embeddings, main)
    is_one = isinstance(inputs, str | os.PathLike | tuple)
    listed: Any = [inputs] if is_one else inputs
    results = predictor.results(predictor.expand(listed, columns))
    rows = (to_row(given, outputs, predictor.label_names, top_k) for given, outputs in results)
    return [without_unsure_labels(row, min_probability) for row in rows]


def open_predictor(
    run_dir: str, embeddings: bool = False, main: str | None = None
) -> "Predictor | TextPredictor":
    """The predictor that suits a run folder or a SavedModel."""
    run = TrainedRun.find(run_dir)
    # An export alone takes images, which spares the second that importing a recipe costs.
    may_read_texts = run and (main or catalog.RECIPES.get(str(run.record.recipe)) == "texts")
    if run and may_read_texts and (reader := catalog.recipe_of(run, main).text_reader):
        return TextPredictor(reader(catalog.open_model(run_dir, main)), embeddings)
    return Predictor(run_dir, embeddings=embeddings)


def to_row(given: Row, outputs: Row, label_names: Sequence[str], top_k: int) -> Row:
    """The columns of one input, from what the model gave for it."""
    if top_k < 1:
        raise InputError(f"top_k must be 1 or more; got {top_k}")
    last = {"embedding": outputs[FEATURE_SIGNATURE]} if FEATURE_SIGNATURE in outputs else {}
    shares = np.array(outputs.get("probabilities", ()))
    if shares.shape != (len(label_names),) or not label_names:
        return given | {k: v for k, v in outputs.items() if k != FEATURE_SIGNATURE} | last
    ranking, row = np.argsort(-shares, kind="stable"), dict(given)
    if "present" in outputs:
        chosen = ranking[: max(top_k * (top_k > 1), sum(outputs["present"]))]
        row |= {"label": [label_names[n] for n in chosen], "probability": shares[chosen].tolist()}
        return row | last
    for rank, number in enumerate(ranking[:top_k], 1):
        end = f"_{rank}" * (rank > 1)
        row |= {f"label{end}": label_names[number], f"probability{end}": float(shares[number])}
    return row | last


def without_unsure_labels(row: Row, min_probability: float | None) -> Row:
    """The row, without the labels that `predict`'s `min_probability` rules out."""
    if min_probability is None or "error" in row:
        return row
    if not 0 <= min_probability <= 1:
        raise InputError(f"min_probability goes from 0 to 1; got {min_probability}")
    if (share := row.get("probability")) is None:
        raise InputError("min_probability needs a model that gives probabilities")
    if isinstance(share, list):
        is_sure = [each >= min_probability for each in share]
        names = row.keys() & {"label", "probability", "spans"}
        return row | {name: list(itertools.compress(row[name], is_sure)) for name in names}
    labels = [name for name in row if re.fullmatch(r"label(_\d+)?", name)]
    return row if share >= min_probability else row | dict.fromkeys(labels, "")


class Predictor:
    """Gives files to a run's exported model. It needs neither the data nor the recipe."""

    def __init__(self, run_dir: str, *, embeddings: bool = False) -> None:
        self._model = run_exports.load(run_dir)
        signatures = self._model.signatures
        if FILE_SIGNATURE not in signatures:
            raise InputError(
                f"{run_dir} does not take files: its recipe's Serving has no `decode`. For a text "
                "model, give the run folder and not a copy of its export, and --main if the recipe "
                "is your own"
            )
        if embeddings and FILE_FEATURE_SIGNATURE not in signatures:
            raise InputError(f"the export of {run_dir} gives no embeddings; rerun with --eval_only")
        self._signature = signatures[FILE_FEATURE_SIGNATURE if embeddings else FILE_SIGNATURE]
        self._takes_pictures = bool(run_exports.picture_spec(self._model))
        self._bit_depth = int(getattr(self._model, "bit_depth", pictures.FULL_DEPTH))
        self.label_names = _plain(np.asarray(getattr(self._model, "label_names", ())))

    def __call__(self, path: str) -> Row:
        """Every output of the model for one file."""
        try:
            return self._run([self._read(path)])[0]
        except tf.errors.InvalidArgumentError:
            content = files.read_bytes(path, limit=MAX_FILE_BYTES)
            if self._is_picture(content):
                raise InputError(f"{path}: {pictures.fault_of(content)}") from None
            raise InputError(f"{path}: damaged, or in no format that this model reads") from None

    def expand(
        self, inputs: Iterable[Any], columns: Sequence[str] = (), image_dir: str | None = None
    ) -> list[str]:
        """The files among the inputs, and the images in their folders and tables."""
        paths = []
        for path in map(os.fspath, inputs):
            if self._takes_pictures and path.lower().endswith(tables.EXTENSIONS):
                found = image_lists.images_named_in(path, ",".join(columns) or None, image_dir)
            elif columns or image_dir:
                raise InputError(f"columns and image_dir are for a table, and {path} is none")
            else:
                found = folders.images_in(path) if files.is_dir(path) else [path]
            if not found:
                raise InputError(f"{path} holds no images")
            paths += found
        return paths

    def results(self, paths: Iterable[str]) -> Iterator[tuple[Row, Row]]:
        """Each file's `input` and its outputs, or its `error`."""
        for batch in chunks(paths, _FILES_AT_ONCE):
            try:
                outputs = self._run([self._read(path) for path in batch])
            except (InputError, tf.errors.InvalidArgumentError):
                outputs = list(map(self._alone, batch))
            given = ({"input": files.readable(files.without_credentials(path))} for path in batch)
            yield from zip(given, outputs, strict=True)

    def _alone(self, path: str) -> Row:
        try:
            return self(path)
        except InputError as error:
            _log.error("%s", error)
            return {"error": files.readable(str(error))}

    def _is_picture(self, content: bytes) -> bool:
        return self._takes_pictures and pictures.format_of(content) is not None

    def _read(self, path: str) -> tf.Tensor:
        content = files.read_bytes(path, limit=MAX_FILE_BYTES)
        if not self._is_picture(content):
            return tf.constant(content)
        file, bits_used = decoding.plain_file(tf.constant(content), self._bit_depth)
        if fault := pictures.depth_fault(bits_used, self._bit_depth):
            _log.warning("%s has %s", path, fault)
        return file

    def _run(self, contents: list[tf.Tensor]) -> list[Row]:
        outputs = sorted(self._signature(**{INPUT_NAME: tf.stack(contents)}).items())
        columns = {name: _plain(tensor.numpy()) for name, tensor in outputs}
        return [{name: each[n] for name, each in columns.items()} for n in range(len(contents))]


class TextPredictor:
    """Gives texts to a recipe's reader. Every row of the input gets one result, in order."""

    def __init__(self, reader: TextReader, embeddings: bool) -> None:
        self._reader, self._embeddings = reader, embeddings
        self.label_names = reader.label_names

    def expand(
        self, inputs: Iterable[Any], columns: Sequence[str] = ()
    ) -> Iterator[tuple[str, ...]]:
        """Yields a tuple of texts for each input, and for each row of those that are files."""
        wanted = tuple(columns or self._reader.columns)
        if len(wanted) != len(self._reader.columns):
            takes = " and ".join(self._reader.columns)
            raise InputError(f"this model takes {takes}, so name just one column for each")
        for row in itertools.chain.from_iterable(_texts_of(each, wanted) for each in inputs):
            if len(row) != len(wanted):
                advice = "the second with --pair, or a table" if len(row) == 1 else "only that"
                raise InputError(f"this model takes {' and '.join(wanted)}. Give {advice}")
            yield row

    def results(self, rows: Iterable[tuple[str, ...]]) -> Iterator[tuple[Row, Row]]:
        """Each row's `input`, with `input_pair` if it has two texts, and its outputs."""
        for number, batch in enumerate(chunks(rows, _TEXTS_AT_ONCE), 1):
            if number % _BATCHES_BETWEEN_CLEARS == 0:  # A reader builds a dataset for each batch.
                _internals.clear_kernel_cache()
            given = (dict(zip(("input", "input_pair"), row, strict=False)) for row in batch)
            outputs = self._reader.outputs(batch)
            if self._embeddings:
                both = zip(outputs, self._reader.embeddings(batch), strict=True)
                outputs = [{**own, FEATURE_SIGNATURE: vector} for own, vector in both]
            plain = ({name: _plain(value) for name, value in each.items()} for each in outputs)
            yield from zip(given, plain, strict=True)


def _is_path(text: str) -> bool:
    """A plain word is a text, even if a file has that name."""
    if "\n" in text or len(text) >= 4096:
        return False
    if not text.lower().endswith(_TEXT_FILES):
        return bool(re.search(r"\w/|/\w|\w\.\w+$", text)) and os.path.exists(text)
    if " " in text and not files.exists(text):
        _log.warning("there is no file %r, so that is read as a text", text)
        return False
    return True


def _texts_of(given: Any, columns: Sequence[str]) -> Iterable[tuple[str, ...]]:
    if not isinstance(given, str | os.PathLike):
        return [tuple(given)]
    path = os.fspath(given)
    if isinstance(given, str) and not _is_path(given):
        return [(path,)]
    if files.is_dir(path) or (isinstance(given, str) and not path.lower().endswith(_TEXT_FILES)):
        raise InputError(f"{path} is not a file of texts, which ends in {', '.join(_TEXT_FILES)}")
    if path.lower().endswith(tables.EXTENSIONS) or tables.has_tabbed_header(path, columns):
        return _table_texts(path, columns)
    return ((line,) for _, line in text_files.lines(path))


def _table_texts(path: str, columns: Sequence[str]) -> Iterator[tuple[str, ...]]:
    header = next(rows := tables.stream(path, columns, keep_empty=True))
    places = [tables.column(path, header, [name], "columns") for name in columns]
    for row in rows:
        texts = tuple(row.cells[place] for place in places)
        if any(each is tables.ABSENT for each in texts):
            raise InputError(f"{path}, line {row.line}: lacks a key that other lines have")
        yield texts


def _plain(value: Any) -> Any:
    """Python's own lists, numbers and strings."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list) and value and isinstance(value[0], list | bytes):
        return list(map(_plain, value))
    return value.decode() if isinstance(value, bytes) else value
