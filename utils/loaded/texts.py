"""A loaded model of texts, and the files and tables that it reads them from."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from official.utils import files
from official.utils.data import tables
from official.utils.data.packed import chunks
from official.utils.data.text import text_files
from official.utils.errors import InputError
from official.utils.export.saved_model import FEATURE_SIGNATURE
from official.utils.loaded.model import Item, LoadedModel
from official.utils.loaded.rows import Row
from official.utils.run.finished import TextReader

_log = logging.getLogger(__name__)

_TEXTS_AT_ONCE = 256
_TEXT_FILES = (".txt", ".txt.gz", *tables.EXTENSIONS)
_NO_TEXTS = f"is not a file of texts, which ends in {', '.join(_TEXT_FILES)}"


class TextModel(LoadedModel):
    """Gives texts to a recipe's reader. Every row of the input gets one result, in order."""

    def __init__(self, reader: TextReader) -> None:
        super().__init__(reader.model)
        self._reader, self.labels = reader, list(reader.label_names)

    def items(
        self, inputs: Any, columns: Sequence[str] = (), image_dir: str | None = None
    ) -> Iterator[Item]:
        usual, optional = self._reader.columns, self._reader.optional_column
        counts, takes = {len(usual), len(usual) + bool(optional)}, " and ".join(usual)
        if image_dir:
            raise InputError("--image_dir is for an image model")
        if columns and len(columns) not in counts:
            raise InputError(f"this model takes {takes}, so name just one column for each")
        for given in _listed(inputs):
            for item in _texts_of(given, columns or usual, None if columns else optional):
                if len(item.value) not in counts:
                    is_short = len(item.value) < len(usual)
                    advice = "the second with --pair, or a table" if is_short else "only that"
                    raise InputError(f"this model takes {takes}. Give {advice}")
                yield item

    def _outputs(self, items: Iterable[Item], embeddings: bool) -> Iterator[tuple[Item, Row]]:
        for batch in chunks(items, _TEXTS_AT_ONCE):
            outputs: Any = self._reader.outputs([each.value for each in batch])
            if embeddings:
                both = zip(outputs, self._embeddings(batch), strict=True)
                outputs = [{**own, FEATURE_SIGNATURE: vector} for own, vector in both]
            yield from zip(batch, outputs, strict=True)

    def _embeddings(self, items: Iterable[Item]) -> Iterator[np.ndarray]:
        for batch in chunks(items, _TEXTS_AT_ONCE):
            yield from self._reader.embeddings([each.value for each in batch])

    def _batch(self, items: Sequence[Item]) -> Any:
        return self._reader.features([each.value for each in items])


@dataclass(frozen=True)
class _File:
    """A path that may be a URL, whose `//` pathlib would shorten."""

    name: str

    def __fspath__(self) -> str:
        return self.name


def with_files(inputs: Any) -> Iterator[Any]:
    """The inputs, with a path in place of each string that names a file, as on a command line."""
    for given in _listed(inputs):
        is_path = isinstance(given, str) and _is_path(given)
        if is_path and not given.lower().endswith(_TEXT_FILES):
            raise InputError(f"{given} {_NO_TEXTS}")
        yield _File(given) if is_path else given


def _listed(inputs: Any) -> Iterable[Any]:
    is_one = isinstance(inputs, str | bytes | tuple) or not isinstance(inputs, Iterable)
    return [inputs] if is_one else inputs


def _item(texts: Sequence[Any], others: Sequence[tuple[str, str]] = ()) -> Item:
    if not all(isinstance(each, str) for each in texts):
        raise InputError(f"this model takes strings, or tuples of two; got {texts!r:.80}")
    texts = tuple(map(str, texts))
    with files.as_input_error(f"{texts!r:.80} is not valid Unicode", UnicodeEncodeError):
        "".join(texts).encode()
    return Item(texts, dict(zip(("input", "input_pair"), texts, strict=False)), others)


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


def _texts_of(given: Any, columns: Sequence[str], optional: str | None) -> Iterable[Item]:
    if not isinstance(given, os.PathLike):
        return [_item(list(given) if isinstance(given, tuple | list | np.ndarray) else [given])]
    if files.is_dir(path := os.fspath(given)):
        raise InputError(f"{path} {_NO_TEXTS}")
    if path.lower().endswith(tables.EXTENSIONS) or tables.has_tabbed_header(path, columns):
        return _table_texts(path, columns, optional)
    return (_item([line]) for _, line in text_files.lines(path))


def _table_texts(path: str, columns: Sequence[str], optional: str | None) -> Iterator[Item]:
    header = next(rows := tables.stream(path, columns, keep_empty=True))
    names = [*columns, optional] if optional and tables.has_column(header, [optional]) else columns
    places = [tables.column(path, header, [name], "columns") for name in names]
    others = [(name, place) for place, name in enumerate(header.cells) if place not in places]
    for row in rows:
        texts = [row.cells[place] for place in places]
        if any(each is tables.ABSENT for each in texts):
            raise InputError(f"{path}, line {row.line}: lacks a key that other lines have")
        yield _item(texts, [(name, str(row.cells[place])) for name, place in others])
