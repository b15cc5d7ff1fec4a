"""The standard classification tasks: where each keeps its text and labels, and how it is scored."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from official.utils import InputError, files
from official.utils.data import tables
from official.utils.data.datasets import tfds
from official.utils.data.text.text_labels import class_key, plain

_log = logging.getLogger(__name__)

_NLI_LABELS = ("contradiction", "entailment", "neutral")


@dataclass(frozen=True)
class InputExample:
    """One text or pair of texts to classify, with its label if that is known."""

    guid: str
    text_a: str
    text_b: str | None = None
    label: str | None = None
    place: str = ""
    """The file and line that the example came from, for error messages."""


class DataProcessor:
    """Reads one task. `data_dir` holds its files, a folder of them, or a TFDS dataset."""

    name: ClassVar[str] = ""
    metric: ClassVar[str | None] = None
    """The score that the task is judged by, if that is not the usual one of its problem_type."""
    labels: Sequence[str] = ("0", "1")
    problem_type = "classification"
    is_pair: bool | None = False
    """Whether each example has two texts."""
    columns: Mapping[str, str] = {}
    """The names of the columns that were read, by their role, if the user chose the file."""
    dev_splits: ClassVar[tuple[str, ...]] = ("dev",)
    test_splits: ClassVar[tuple[str, ...]] = ("test",)

    def get_labels(self) -> list[str]:
        return list(self.labels)

    def get_train_examples(self, data_dir: files.PathLike | None) -> list[InputExample]:
        return self.read(data_dir, "train")

    def get_dev_examples(self, data_dir: files.PathLike | None) -> list[InputExample]:
        return self.read(data_dir, self.dev_splits[0])

    def get_test_examples(self, data_dir: files.PathLike | None) -> list[InputExample]:
        return self.read(data_dir, self.test_splits[0])

    def read(self, data_dir: files.PathLike | None, split: str) -> list[InputExample]:
        """Returns the examples of a split, such as "train"."""
        return list(self.stream(data_dir, split))

    def stream(self, data_dir: files.PathLike | None, split: str) -> Iterable[InputExample]:
        """Yields those examples one at a time. Subclasses implement it."""
        raise NotImplementedError

    def has_dev(self, data_dir: files.PathLike | None) -> bool:
        """Whether the task has a dev split. Without one, some training examples are held out."""
        return True


class _GlueProcessor(DataProcessor):
    """GLUE's files are read by position, as the original reads them."""

    texts: ClassVar[tuple[int, ...]]
    """The columns of the texts, counted from 0. The test file has them in `test_texts`."""
    test_texts: ClassVar[tuple[int, ...]]
    label: ClassVar[int]
    header: ClassVar[str]
    """The name of the first text's column, in a file that has a header."""
    tfds_texts: ClassVar[tuple[str, ...]]
    most_columns: ClassVar[int | None] = None

    def stream(self, data_dir: files.PathLike | None, split: str) -> Iterable[InputExample]:
        name = f"glue/{self.name.lower().replace('-', '')}"
        if data_dir is None:
            prepared = tfds.download(name, "Give GLUE's folder as --data_dir")
            return self._from_tfds(prepared, name, split)
        folder = entry(os.fspath(data_dir), self.name) or os.fspath(data_dir)
        if path := entry(folder, f"{split}.tsv"):
            return self._from_file(path, is_test=split.startswith("test"))
        if path := tfds.find(os.fspath(data_dir), name) or tfds.find(folder, name[5:]):
            return self._from_tfds(path, name, split)
        raise InputError(f"{files.join(folder, split)}.tsv: no such file")

    def _from_file(self, path: str, *, is_test: bool) -> Iterator[InputExample]:
        rows, texts = tables.stream(path), self.test_texts if is_test else self.texts
        first = next(rows)
        _require_width(path, first, max(*texts, 0 if is_test else self.label) + 1)
        if self.most_columns and len(first.cells) > self.most_columns:
            raise InputError(
                f"{path}: {len(first.cells)} columns; {self.name} has {self.most_columns}"
            )
        rows = body(path, first, rows, is_header=self._has_header(path, first, is_test))
        for number, (line, cells) in enumerate(rows):
            yield InputExample(
                cells[0] if is_test else str(number),
                cells[texts[0]],
                cells[texts[1]] if texts[1:] else None,
                None if is_test else class_key(cells[self.label].strip()),
                f"{path}, line {line}",
            )

    def _has_header(self, path: str, first: tables.Row, is_test: bool) -> bool:
        """The original always skips the first line. Here it is kept if it can be an example."""
        names = [cell.strip().lower() for cell in first.cells]
        column = (self.test_texts if is_test else self.texts)[0]
        if names[column] == self.header:
            return True
        if self.header in names:
            raise InputError(f"{path}: {self.name} has {self.header!r} in column {column + 1}")
        is_example = (
            any(map(str.isdigit, names[0]))
            if is_test
            else class_key(names[self.label]) in self.labels
        )
        if not is_example:
            _log.warning("%s, line %d: taken for a header: %.80s", path, first.line, first.cells)
        return not is_example

    def _from_tfds(self, path: str, name: str, split: str) -> list[InputExample]:
        """TFDS shuffles, and names the classes that GLUE's files number."""
        rows = tfds.read_rows(path, name, split.replace("dev", "validation"))
        numbered = dict.fromkeys(("unacceptable", "not_equivalent", "negative"), "0")
        numbered |= dict.fromkeys(("acceptable", "equivalent", "positive"), "1")
        return [
            InputExample(
                str(row["idx"]),
                row[self.tfds_texts[0]],
                row[self.tfds_texts[1]] if self.tfds_texts[1:] else None,
                numbered.get(row["label"], row["label"]),
                f"{path}, {split} example {row['idx']}",
            )
            for row in sorted(rows, key=lambda row: row["idx"])
        ]


class ColaProcessor(_GlueProcessor):
    name, metric = "CoLA", "matthews"
    texts, test_texts, label, header, tfds_texts = (3,), (1,), 1, "sentence", ("sentence",)


class Sst2Processor(_GlueProcessor):
    name, most_columns = "SST-2", 2  # CoLA's files would otherwise pass for its own
    texts, test_texts, label, header, tfds_texts = (0,), (1,), 1, "sentence", ("sentence",)


class MrpcProcessor(_GlueProcessor):
    name, is_pair = "MRPC", True
    texts, test_texts, label, header = (3, 4), (3, 4), 0, "#1 string"
    tfds_texts = ("sentence1", "sentence2")


class StsbProcessor(_GlueProcessor):
    name, problem_type, labels, is_pair = "STS-B", "regression", ("score",), True
    texts, test_texts, label, header = (7, 8), (7, 8), 9, "sentence1"
    tfds_texts = ("sentence1", "sentence2")


class MnliProcessor(_GlueProcessor):
    name, labels, is_pair = "MNLI", _NLI_LABELS, True
    dev_splits, test_splits = ("dev_matched", "dev_mismatched"), ("test_matched", "test_mismatched")
    texts, test_texts, label, header = (8, 9), (8, 9), -1, "sentence1"
    tfds_texts = ("premise", "hypothesis")


class XnliProcessor(DataProcessor):
    """Trains on MultiNLI translated into `language`, and evaluates on that language's rows."""

    name, labels, is_pair = "XNLI", _NLI_LABELS, True

    def __init__(self, language: str = "zh") -> None:
        self.language = language.lower()

    def stream(self, data_dir: files.PathLike | None, split: str) -> Iterable[InputExample]:
        is_train = split == "train"
        name = f"multinli/multinli.train.{self.language}.tsv" if is_train else f"xnli.{split}.tsv"
        folder = None if data_dir is None else os.fspath(data_dir)
        if folder is None or (
            not files.exists(files.join(folder, name)) and tfds.find(folder, "xnli")
        ):
            return self._from_tfds(folder, split)
        return self._from_file(files.join(folder, name), is_train=is_train)

    def _from_file(self, path: str, *, is_train: bool) -> Iterator[InputExample]:
        rows, (first, second, label) = tables.stream(path), (0, 1, 2) if is_train else (6, 7, 1)
        top = next(rows)
        _require_width(path, top, max(second, label) + 1)
        is_header = top.cells[label].strip().lower() in ("label", "gold_label")
        count, others = 0, set()
        for line, cells in body(path, top, rows, is_header=is_header):
            if not is_train and cells[0].strip().lower() != self.language:
                others.add(cells[0].strip())
                continue
            name = cells[label].strip().replace("contradictory", "contradiction")
            yield InputExample(
                str(count), cells[first], cells[second], name, f"{path}, line {line}"
            )
            count += 1
        if not count:
            raise InputError(
                f"{path} has no rows of xnli_language {self.language}; it has "
                f"{', '.join(sorted(others)):.200}"
            )

    def _from_tfds(self, folder: str | None, split: str) -> list[InputExample]:
        if split == "train":
            raise InputError(
                "TFDS's XNLI has no training split: give data_dir with multinli/ in it"
            )
        path, language = tfds.locate("xnli", folder), self.language
        rows = tfds.read_rows(path, "xnli", split.replace("dev", "validation"))
        if language not in rows[0]["premise"]:
            raise InputError(f"{path} has no xnli_language {language}")
        return [
            InputExample(
                str(number),
                row["premise"][language],
                row["hypothesis"]["translation"][row["hypothesis"]["language"].index(language)],
                row["label"],
                f"{path}, {split} example {number}",
            )
            for number, row in enumerate(rows)
        ]


PROCESSORS: dict[str, type[DataProcessor]] = {
    "cola": ColaProcessor,
    "mrpc": MrpcProcessor,
    "stsb": StsbProcessor,
    "mnli": MnliProcessor,
    "xnli": XnliProcessor,
    "sst2": Sst2Processor,
}


def label_numbers(labels: Sequence[str]) -> Callable[[str | None, str], int]:
    """Returns a function from a label and its place in a file to its number.

    `1.0` equals `1`, and `spam` equals `SPAM` unless the labels have two such spellings.
    """
    spellings = Counter(plain(str(label)) for label in labels)
    alike = {key: n for n, label in enumerate(labels) if spellings[key := plain(str(label))] == 1}
    numbers = {class_key(str(label)): number for number, label in enumerate(labels)}
    numbers |= {str(label): number for number, label in enumerate(labels)}

    def number_of(label: str | None, place: str) -> int:
        key = label if label in numbers else class_key(str(label))
        number = numbers[key] if key in numbers else alike.get(plain(str(label)))
        if label is None or number is None:
            known = ", ".join(map(str, labels))
            raise InputError(f"{place}: unknown label {label!r:.80}; the labels are {known:.200}")
        return number

    return number_of


def entry(folder: str, name: str) -> str | None:
    """Returns the path of `name` in `folder`, ignoring case, or None if it is not there."""
    found = (each for each in files.list_dir(folder) if each.lower() == name.lower())
    return next((files.join(folder, each) for each in found), None)


def _require_width(path: str, first: tables.Row, width: int) -> None:
    line, cells = first
    if len(cells) < width:
        raise InputError(f"{path}, line {line}: {len(cells)} columns, but expected {width} or more")


def body(
    path: str, first: tables.Row, rest: Iterator[tables.Row], *, is_header: bool
) -> Iterator[tables.Row]:
    """The rows that hold examples. A header must have some after it, and must not come again."""
    if not is_header:
        yield from itertools.chain([first], rest)
        return
    row, names = first, _names(first)
    for row in rest:
        # Files that were joined have a byte order mark in the first cell, so the last is tried.
        if len(names) > 1 and row.cells[-1].strip().lower() == names[-1] and _names(row) == names:
            raise InputError(f"{path}, line {row.line}: repeats the header; remove that line")
        yield row
    if row is first:
        raise InputError(f"{path}: holds a header and no rows")


def _names(row: tables.Row) -> list[str]:
    return [cell.lstrip("\ufeff").strip().lower() for cell in row.cells]
