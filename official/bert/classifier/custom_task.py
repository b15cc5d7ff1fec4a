"""The user's own task, in train, dev and test files, or in one file."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from official.bert.classifier import conll, tagged_rows, tagging
from official.bert.classifier.heads import HEADS
from official.bert.classifier.tasks import DataProcessor, InputExample, body
from official.utils import InputError, files
from official.utils.data import split_names, tables
from official.utils.data.text import text_files, text_labels
from official.utils.data.text.text_labels import Labels

_log = logging.getLogger(__name__)

MAX_LABELS = 10_000
LABELLED_TEST = "labelled test"
"""The split that is the test file, read with its labels."""
_ENDINGS = ((".tsv", ".csv", ".jsonl"), tables.EXTENSIONS, (*conll.FORMATS, ".txt"), ("",))
"""Of files for the same split, such as train.csv and train.xlsx, the earlier kind is read."""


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
    """A trained model's labels. If there are none, reading the training file finds them."""
    problem_type: str = "classification"
    label_delimiter: str | None = None
    tag_column: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)

    def has_dev(self, data_dir: files.PathLike | None) -> bool:
        if self._path_of(data_dir, "dev"):
            return True
        for name in files.list_dir(os.fspath(data_dir or "")):
            if split_names.split_of(name) == "validation":
                _log.warning("%s is not read; a dev file must be named like the train file", name)
        return False

    def has_test(self, data_dir: str | None) -> bool:
        return bool(data_dir and files.is_dir(data_dir) and self._path_of(data_dir, "test"))

    def _path_of(self, data_dir: files.PathLike | None, split: str) -> str | None:
        """The file of a split, if it has one. A `data_dir` that is a file has no dev split."""
        if data_dir is None or not files.exists(folder := os.fspath(data_dir)):
            raise InputError(
                f"the custom task needs a folder or a file as data_dir; got {data_dir}"
            )
        if not files.is_dir(folder):
            return None if split == "dev" else folder
        names = [n for n in files.list_dir(folder) if not files.is_dir(files.join(folder, n))]
        usual = {"dev": "validation", LABELLED_TEST: "test"}.get(split, split)
        paths = (split_names.find(folder, names, usual, endings) for endings in _ENDINGS)
        return next(filter(None, paths), None)

    def guess_problem_type(self, data_dir: files.PathLike | None) -> None:
        """Takes the problem_type that suits the training file and its labels."""
        path = self._require_path(data_dir, "train")
        if self.label_delimiter:
            self.problem_type = "multi_label"
        elif self.tag_column or self._has_tags(path):
            self.problem_type = "tagging"
        else:
            self.problem_type = text_labels.kind_of(self._label_cells(path), path)

    def _has_tags(self, path: str) -> bool:
        keys = self.text_column, self.label_column
        if tagged_rows.has_rows(path):
            return tagged_rows.Reader(path, keys, None, labelled=True).has_tags()
        return text_files.format_of(path) in conll.FORMATS or conll.is_conll(path, keys)

    def _label_cells(self, path: str) -> set[str]:
        rows, columns = self._columns(path, is_test=False)
        return {row.cells[columns.label or 0] for row in rows}

    def _require_path(self, data_dir: files.PathLike | None, split: str) -> str:
        if path := self._path_of(data_dir, split):
            return path
        raise InputError(
            f"{data_dir} must hold one {split} file, such as {split}.csv or .conll; it has none"
        )

    def stream(self, data_dir: files.PathLike | None, split: str) -> Iterator[InputExample]:
        path, head = self._require_path(data_dir, split), HEADS[self.problem_type]
        finds_labels = split == "train" and not self.labels
        if head.tags_words:
            yield from self._sentences(path, labelled=split != "test")
            if finds_labels:
                self.labels = tagging.tags_in(self._sentences(path, labelled=True))
            return
        rows, columns = self._columns(path, split == "test")
        text, pair, label, guid = columns
        used = [each for each in columns if each is not None]
        column = () if head.has_one_class or label is None else self._label_cells(path)
        labels, empty, first_empty = Labels(self.labels, column), 0, ""
        parse_label = head.label_parser(labels, self.label_delimiter)
        for number, (line, cells) in enumerate(rows):
            place = f"{path}, line {line}"
            if any(cells[each] is tables.ABSENT for each in used):
                raise InputError(f"{place}: lacks a key that other lines have")
            if cells[text].strip() in ("", "NaN"):  # which is how Python writes a gap in JSON
                empty, first_empty = empty + 1, first_empty or place
            yield InputExample(
                str(number) if guid is None else cells[guid],
                cells[text],
                None if pair is None else cells[pair],
                None if label is None else parse_label(cells[label], place),
                place,
            )
            if len(labels.counts) > MAX_LABELS:
                raise InputError(
                    f"{place}: over {MAX_LABELS:,} labels; there must be 2 to {MAX_LABELS:,}. The "
                    f"column {self.label_column!r} must hold classes, not scores, ids or texts"
                )
        if empty:
            _log.warning("%d rows have no text and are kept; the first is %s", empty, first_empty)
        if labels.numbers.ends_in_total:
            _log.warning("%s: this row looks like a total, but is taken for an example", place)
        if finds_labels:
            self.labels = self._classes(labels, path) if head.has_classes else (self.label_column,)

    def _sentences(self, path: str, labelled: bool) -> Iterator[InputExample]:
        kind = tagged_rows.Reader if tagged_rows.has_rows(path) else conll.Reader
        reader = kind(path, (self.text_column, self.label_column), self.tag_column, labelled)
        self.is_pair, self.columns, number = False, self.columns or reader.columns, -1
        for number, (line, words, tags) in enumerate(reader):
            label = "\n".join(tags) if labelled else None
            yield InputExample(str(number), "\n".join(words), None, label, f"{path}, line {line}")
        if number < 0:
            raise InputError(f"{path}: holds no sentences")

    def _classes(self, labels: Labels, path: str) -> tuple[str, ...]:
        if len(labels.counts) < 2:
            raise InputError(f"{path} has only one label; there must be 2 to {MAX_LABELS:,}")
        return labels.classes(self.label_column)

    def _columns(self, path: str, is_test: bool) -> tuple[Iterator[tables.Row], _Columns]:
        known = (self.text_column, self.text_pair_column, self.label_column, self.id_column)
        rows = tables.stream(path, known, keep_empty=is_test)  # predictions must stay in line
        first = next(rows)

        def find(setting: str, required: bool) -> int | None:
            name = getattr(self, setting)
            if required or name != getattr(type(self), setting) or tables.has_column(first, [name]):
                return tables.column(path, first, [name], setting)
            return None

        has_header = text_files.format_of(path) in tables.NAMED or tables.has_column(first, known)
        if is_test and not has_header and len(first.cells) == 1 + bool(self.is_pair):
            _log.warning("%s has no header %r, so its first line is a row", path, self.text_column)
            columns = _Columns(text=0, pair=1 if self.is_pair else None)
            return body(path, first, rows, is_header=False), columns
        text = find("text_column", True) or 0
        pair = find("text_pair_column", bool(self.is_pair))
        if self.is_pair is False and pair is not None:
            raise InputError(f"{path} has a column {self.text_pair_column!r}; training had none")
        self.is_pair = pair is not None
        label = None if is_test else find("label_column", True)
        guid = find("id_column", False) if is_test else None
        used = {"text": text, "second text": pair, "label": label}
        self.columns = self.columns or {
            r: first.cells[at] for r, at in used.items() if at is not None
        }
        return body(path, first, rows, is_header=True), _Columns(text, pair, label, guid)
