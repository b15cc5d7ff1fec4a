"""The user's own task, in train, dev and test files, or in one file."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from official.bert.classifier import tagging
from official.bert.classifier.heads import HEADS
from official.bert.classifier.tasks import DataProcessor, InputExample, body, entry
from official.utils import InputError, files
from official.utils.data import tables
from official.utils.data.text import text_labels
from official.utils.data.text.text_labels import Labels

_log = logging.getLogger(__name__)

MAX_LABELS = 10_000
_ROWS_SAMPLED = 5000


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
    _assumes_classes = False

    def has_dev(self, data_dir: files.PathLike | None) -> bool:
        return bool(self._path_of(data_dir, "dev"))

    def _path_of(self, data_dir: files.PathLike | None, split: str) -> str | None:
        """The file of a split, if it has one. A `data_dir` that is a file has no dev split."""
        if data_dir is None or not files.exists(folder := os.fspath(data_dir)):
            raise InputError(
                f"the custom task needs a folder or a file as data_dir; got {data_dir}"
            )
        if not files.is_dir(folder):
            return None if split == "dev" else folder
        stems = ("dev", "validation", "valid", "val") if split == "dev" else (split,)
        for ends, stem in itertools.product((tables.EXTENSIONS, tagging.EXTENSIONS), stems):
            paths = [path for end in ends if (path := entry(folder, stem + end))]
            if len(paths) > 1:
                raise InputError(
                    f"{folder} must hold one {stem} file; it has {' and '.join(paths)}"
                )
            if paths:
                return paths[0]
        return None

    def guess_problem_type(self, data_dir: files.PathLike | None) -> None:
        """Takes the problem_type that suits the labels in the training file's first rows."""
        path = self._require_path(data_dir, "train")
        if self.label_delimiter:
            self.problem_type = "multi_label"
        elif tagging.has_word_lists(path, (self.text_column, self.label_column)):
            self.problem_type = "tagging"
        else:
            rows, columns = self._columns(path, is_test=False)
            cells = (row.cells[columns.label or 0] for row in itertools.islice(rows, _ROWS_SAMPLED))
            self.problem_type = text_labels.kind_of(cells, path)
        self._assumes_classes = HEADS[self.problem_type].has_one_class
        if not self._assumes_classes:
            advice = "--problem_type says otherwise"
            _log.info("Going by its labels, this task is %s; %s", self.problem_type, advice)

    def _require_path(self, data_dir: files.PathLike | None, split: str) -> str:
        if path := self._path_of(data_dir, split):
            return path
        raise InputError(f"{data_dir} must hold one {split}.tsv, .csv or .jsonl; it has none")

    def stream(self, data_dir: files.PathLike | None, split: str) -> Iterator[InputExample]:
        path, head = self._require_path(data_dir, split), HEADS[self.problem_type]
        finds_labels = split == "train" and not self.labels
        if head.tags_words:
            keys, self.is_pair = (self.text_column, self.label_column), False
            yield from tagging.read(path, keys, labelled=split != "test")
            if finds_labels:
                self.labels = tagging.tags_in(tagging.read(path, keys, labelled=True))
            return
        rows, columns = self._columns(path, split == "test")
        text, pair, label, guid = columns
        used = [each for each in columns if each is not None]
        labels, empty, first_empty = Labels(self.labels), 0, ""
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
        if finds_labels:
            self.labels = self._classes(labels, path) if head.has_classes else (self.label_column,)

    def _classes(self, labels: Labels, path: str) -> tuple[str, ...]:
        if len(labels.counts) < 2:
            raise InputError(f"{path} has only one label; there must be 2 to {MAX_LABELS:,}")
        classes = labels.classes(self.label_column)
        kind = text_labels.kind_of(classes, path) if self._assumes_classes else self.problem_type
        if kind != self.problem_type:  # the guess saw only the first rows
            raise InputError(f"{path}: its later labels suit {kind}; give --problem_type")
        return classes

    def _columns(self, path: str, is_test: bool) -> tuple[Iterator[tables.Row], _Columns]:
        rows = tables.stream(path, keep_empty=is_test)  # predictions must stay in line with them
        first = next(rows)
        names = [cell.strip().lower() for cell in first.cells]

        def find(setting: str, required: bool) -> int | None:
            wanted = getattr(self, setting)
            count = names.count(wanted.strip().lower())
            if count > 1 or (not count and (required or wanted != getattr(type(self), setting))):
                fault = f"{count} columns are named" if count else "there is no column"
                raise InputError(
                    f"{path}, line {first.line}: {fault} {wanted!r}. The columns are: "
                    f"{', '.join(first.cells):.200}. Name the one to use with --{setting}"
                )
            return names.index(wanted.strip().lower()) if count else None

        known = (self.text_column, self.text_pair_column, self.label_column, self.id_column)
        has_header = path.lower().endswith("jsonl") or any(each.lower() in names for each in known)
        if is_test and not has_header and len(names) == 1 + bool(self.is_pair):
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
        return body(path, first, rows, is_header=True), _Columns(text, pair, label, guid)
