"""The user's own task, in train, dev and test files, or in one file."""

import itertools
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from official.bert import tagging
from official.bert.tasks import InputExample, StreamingProcessor, body, entry
from official.utils import InputError, files
from official.utils.data import tables, text_labels
from official.utils.data.text_labels import Labels

_log = logging.getLogger(__name__)

MAX_LABELS = 10_000
_ROWS_SAMPLED = 5000


class _Columns(NamedTuple):
    text: int
    pair: int | None = None
    label: int | None = None
    guid: int | None = None


@dataclass
class CustomProcessor(StreamingProcessor):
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

    problem_type: str = "classification"
    label_delimiter: str | None = None
    has_fixed_labels: bool = False
    """Whether `labels` are a model's, which reading the training file then leaves as they are."""

    def path_of(self, data_dir: files.PathLike | None, split: str) -> str | None:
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

    def find_problem_type(self, data_dir: files.PathLike | None, split: str) -> str:
        """What the labels of a split are for, going by its first rows."""
        path = self._require_path(data_dir, split)
        if tagging.has_word_lists(path, (self.text_column, self.label_column)):
            return "tagging"
        rows, columns = self._columns(path, is_test=False)
        cells = (row.cells[columns.label or 0] for row in itertools.islice(rows, _ROWS_SAMPLED))
        return text_labels.kind_of(cells, path)

    def _require_path(self, data_dir: files.PathLike | None, split: str) -> str:
        if path := self.path_of(data_dir, split):
            return path
        raise InputError(f"{data_dir} must hold one {split}.tsv, .csv or .jsonl; it has none")

    def _label(self, cell: str, place: str, labels: Labels) -> str:
        """A class, a number, or a JSON list of classes."""
        if self.problem_type == "regression":
            return repr(text_labels.number(cell, place))
        if self.problem_type == "multi_label":
            return json.dumps(sorted(labels.add_several(cell, self.label_delimiter, place)))
        return labels.add(cell, place)

    def _examples(self, data_dir: files.PathLike | None, split: str) -> Iterator[InputExample]:
        path = self._require_path(data_dir, split)
        is_train = split == "train" and not self.has_fixed_labels
        if self.problem_type == "tagging":
            keys, self.is_pair = (self.text_column, self.label_column), False
            yield from tagging.read(path, keys, labelled=split != "test")
            if is_train:
                self.labels = tagging.tags_in(tagging.read(path, keys, labelled=True))
            return
        rows, columns = self._columns(path, split == "test")
        text, pair, label, guid = columns
        used = [each for each in columns if each is not None]
        labels, empty, first_empty = Labels(() if is_train else self.labels), 0, ""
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
                None if label is None else self._label(cells[label], place, labels),
                place,
            )
            if len(labels.counts) > MAX_LABELS:
                raise InputError(
                    f"{place}: over {MAX_LABELS:,} labels; there must be 2 to {MAX_LABELS:,}. The "
                    f"column {self.label_column!r} must hold classes, not scores, ids or texts"
                )
        if empty:
            _log.warning("%d rows have no text and are kept, first %s", empty, first_empty)
        if self.problem_type == "regression":
            self.labels = (self.label_column,)
        elif is_train:
            if len(labels.counts) < 2:
                raise InputError(f"{path}: 1 labels; there must be 2 to {MAX_LABELS:,}")
            self.labels = labels.classes(self.label_column)

    def _columns(self, path: str, is_test: bool) -> tuple[Iterator[tables.Row], _Columns]:
        rows = tables.stream(path, keep_empty=is_test)  # predictions must stay in line with them
        first = next(rows)
        names = [cell.strip().lower() for cell in first.cells]

        def find(setting: str, required: bool) -> int | None:
            wanted = getattr(self, setting)
            count = names.count(wanted.strip().lower())
            if count > 1 or (not count and (required or wanted != getattr(type(self), setting))):
                raise InputError(
                    f"{path}, line {first.line}: {count} columns are named {wanted!r}, among "
                    f"{first.cells!s:.200}; name the one to use with --{setting}"
                )
            return names.index(wanted.strip().lower()) if count else None

        known = (self.text_column, self.text_pair_column, self.label_column, self.id_column)
        has_header = path.lower().endswith("jsonl") or any(each.lower() in names for each in known)
        if is_test and not has_header and len(names) == 1 + bool(self.is_pair):
            _log.warning("%s has no header %r, so its first line is a row", path, self.text_column)
            return body(path, first, rows, is_header=False), _Columns(
                0, 1 if self.is_pair else None
            )
        text = find("text_column", True) or 0
        pair = find("text_pair_column", bool(self.is_pair))
        if self.is_pair is False and pair is not None:
            raise InputError(f"{path} has a column {self.text_pair_column!r}; training had none")
        self.is_pair = pair is not None
        label = None if is_test else find("label_column", True)
        guid = find("id_column", False) if is_test else None
        return body(path, first, rows, is_header=True), _Columns(text, pair, label, guid)
