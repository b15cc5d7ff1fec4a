"""The user's own classification task, in train, dev and test files."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from official.bert.tasks import DataProcessor, InputExample, after_header, entry
from official.utils import InputError, files
from official.utils.data import tables

_log = logging.getLogger(__name__)

MAX_LABELS = 10_000


class _Columns(NamedTuple):
    text: int
    pair: int | None = None
    label: int | None = None
    guid: int | None = None


@dataclass
class CustomProcessor(DataProcessor):
    """Reads the user's train, dev and test files, finding columns by name and ignoring case."""

    name = "custom"

    text_column: str = "text"
    text_pair_column: str = "text_pair"
    label_column: str = "label"
    id_column: str = "id"
    is_pair: bool | None = None
    """Whether each example has two texts. If None, the first file that is read decides."""
    labels: Sequence[str] = ()
    """The labels found in the training file. It is empty until that file is read."""

    def read(self, data_dir: files.PathLike | None, split: str) -> list[InputExample]:
        if data_dir is None or not files.is_dir(folder := os.fspath(data_dir)):
            raise InputError(f"the custom task needs a folder as data_dir; got {data_dir}")
        paths = [path for end in tables.EXTENSIONS if (path := entry(folder, split + end))]
        if len(paths) != 1:
            found = " and ".join(paths) or "none"
            raise InputError(f"{folder} must hold one {split}.tsv, .csv or .jsonl; it has {found}")
        rows, columns = self._columns(paths[0], split == "test")
        text, pair, label, guid = columns
        for line, cells in rows:
            if any(cells[each] is tables.ABSENT for each in columns if each is not None):
                raise InputError(f"{paths[0]}, line {line}: lacks a key that other lines have")
        examples = [
            InputExample(
                str(number) if guid is None else cells[guid],
                cells[text],
                None if pair is None else cells[pair],
                None if label is None else unicodedata.normalize("NFC", cells[label].strip()),
                f"{paths[0]}, line {line}",
            )
            for number, (line, cells) in enumerate(rows)
        ]
        if empty := [each for each in examples if not each.text_a.strip()]:
            _log.warning("%d rows have no text and are kept, first %s", len(empty), empty[0].place)
        if split == "train":
            self.labels = _labels_of(examples, paths[0])
        return examples

    def _columns(self, path: str, is_test: bool) -> tuple[list[tables.Row], _Columns]:
        rows = tables.read(path, keep_empty=is_test)  # predictions must stay in line with them
        names = [cell.strip().lower() for cell in rows[0].cells]

        def find(setting: str, required: bool) -> int | None:
            wanted = getattr(self, setting)
            count = names.count(wanted.strip().lower())
            if count > 1 or (not count and (required or wanted != getattr(type(self), setting))):
                raise InputError(
                    f"{path}, line {rows[0].line}: {count} columns are named {wanted!r}, among "
                    f"{rows[0].cells!s:.200}; name the one to use with --{setting}"
                )
            return names.index(wanted.strip().lower()) if count else None

        is_bare = is_test and self.text_column.lower() not in names and not path.endswith("jsonl")
        if is_bare and len(names) == 1 + bool(self.is_pair):
            _log.warning("%s has no header %r, so its first line is a row", path, self.text_column)
            return rows, _Columns(0, 1 if self.is_pair else None)
        text = find("text_column", True) or 0
        pair = find("text_pair_column", bool(self.is_pair))
        if self.is_pair is False and pair is not None:
            raise InputError(f"{path} has a column {self.text_pair_column!r}; training had none")
        self.is_pair = pair is not None
        label = None if is_test else find("label_column", True)
        guid = find("id_column", False) if is_test else None
        return after_header(path, rows), _Columns(text, pair, label, guid)


def _labels_of(examples: Sequence[InputExample], path: str) -> tuple[str, ...]:
    """Sorted, as numbers if they all are."""
    if unlabelled := next((each for each in examples if not each.label), None):
        raise InputError(f"{unlabelled.place}: the label is empty")
    counts = Counter(str(each.label) for each in examples)
    labels = sorted(counts)
    if not 2 <= len(labels) <= MAX_LABELS:
        raise InputError(f"{path}: {len(labels):,} labels; there must be 2 to {MAX_LABELS:,}")
    _log.info("Labels: %.400s", ", ".join(f"{label} ({n})" for label, n in counts.most_common()))
    spellings: dict[object, str] = {}
    for label in labels:
        if (other := spellings.setdefault(_meaning(label), label)) != label:
            place = next(each.place for each in examples if each.label == label)
            _log.warning("%s: the labels %r and %r are taken for two classes", place, label, other)
    is_numeric = all(isinstance(meaning, float) for meaning in spellings)
    return tuple(sorted(labels, key=float) if is_numeric else labels)


def _meaning(label: str) -> float | str:
    try:
        return float(label)
    except ValueError:
        return unicodedata.normalize("NFKC", label).casefold().rstrip(".")
