"""The standard classification tasks: where each keeps its text and labels, and how it is scored."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from official.utils import InputError, files
from official.utils.data import tables, tfds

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
    metric: ClassVar[str] = "accuracy"
    """The name of the metric that stop_threshold, patience and the best checkpoint use."""
    labels: Sequence[str] = ("0", "1")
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
        """Returns the examples of a split, such as "train". Subclasses implement it."""
        raise NotImplementedError


class _GlueProcessor(DataProcessor):
    """GLUE's files are read by position, as the original reads them."""

    texts: ClassVar[tuple[int, ...]]
    test_texts: ClassVar[tuple[int, ...]]
    label: ClassVar[int]
    header: ClassVar[str]
    """What the header, if there is one, calls the first text."""
    tfds_texts: ClassVar[tuple[str, ...]]
    most_columns: ClassVar[int | None] = None

    def read(self, data_dir: files.PathLike | None, split: str) -> list[InputExample]:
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

    def _from_file(self, path: str, *, is_test: bool) -> list[InputExample]:
        rows, texts = tables.read(path), self.test_texts if is_test else self.texts
        _require_width(path, rows, max(*texts, 0 if is_test else self.label) + 1)
        if self.most_columns and len(rows[0].cells) > self.most_columns:
            raise InputError(
                f"{path}: {len(rows[0].cells)} columns; {self.name} has {self.most_columns}"
            )
        if self._has_header(path, rows[0], is_test):
            rows = after_header(path, rows)
        return [
            InputExample(
                cells[0] if is_test else str(number),
                cells[texts[0]],
                cells[texts[1]] if texts[1:] else None,
                None if is_test else cells[self.label].strip(),
                f"{path}, line {line}",
            )
            for number, (line, cells) in enumerate(rows)
        ]

    def _has_header(self, path: str, first: tables.Row, is_test: bool) -> bool:
        """The original skips the first line unseen. Here it stays if it can be an example."""
        names = [cell.strip().lower() for cell in first.cells]
        column = (self.test_texts if is_test else self.texts)[0]
        if names[column] == self.header:
            return True
        if self.header in names:
            raise InputError(f"{path}: {self.name} has {self.header!r} in column {column + 1}")
        is_example = (
            any(map(str.isdigit, names[0])) if is_test else names[self.label] in self.labels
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
    name = "MRPC"
    texts, test_texts, label, header = (3, 4), (3, 4), 0, "#1 string"
    tfds_texts = ("sentence1", "sentence2")


class MnliProcessor(_GlueProcessor):
    name, labels = "MNLI", _NLI_LABELS
    dev_splits, test_splits = ("dev_matched", "dev_mismatched"), ("test_matched", "test_mismatched")
    texts, test_texts, label, header = (8, 9), (8, 9), -1, "sentence1"
    tfds_texts = ("premise", "hypothesis")


class XnliProcessor(DataProcessor):
    """Trains on MultiNLI translated into `language`, and evaluates on that language's rows."""

    name, labels = "XNLI", _NLI_LABELS

    def __init__(self, language: str = "zh") -> None:
        self.language = language.lower()

    def read(self, data_dir: files.PathLike | None, split: str) -> list[InputExample]:
        is_train = split == "train"
        name = f"multinli/multinli.train.{self.language}.tsv" if is_train else f"xnli.{split}.tsv"
        folder = None if data_dir is None else os.fspath(data_dir)
        if folder is None or (
            not files.exists(files.join(folder, name)) and tfds.find(folder, "xnli")
        ):
            return self._from_tfds(folder, split)
        path = files.join(folder, name)
        rows, (first, second, label) = tables.read(path), (0, 1, 2) if is_train else (6, 7, 1)
        _require_width(path, rows, max(second, label) + 1)
        if rows[0].cells[label].strip().lower() in ("label", "gold_label"):
            rows = after_header(path, rows)
        if not is_train:
            languages = sorted({row.cells[0].strip() for row in rows})
            rows = [row for row in rows if row.cells[0].strip().lower() == self.language]
            if not rows:
                raise InputError(
                    f"{path} has no rows of xnli_language {self.language}; it has "
                    f"{', '.join(languages):.200}"
                )
        return [
            InputExample(
                str(number),
                cells[first],
                cells[second],
                cells[label].strip().replace("contradictory", "contradiction"),
                f"{path}, line {line}",
            )
            for number, (line, cells) in enumerate(rows)
        ]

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
    "mnli": MnliProcessor,
    "xnli": XnliProcessor,
    "sst2": Sst2Processor,
}


def label_ids(examples: Sequence[InputExample], labels: Sequence[str]) -> list[int]:
    ids: dict[str | None, int] = {label: number for number, label in enumerate(labels)}
    for each in examples:
        if each.label not in ids:
            raise InputError(
                f"{each.place or each.guid}: unknown label {each.label!r:.80}; the labels are "
                f"{', '.join(labels):.200}"
            )
    return [ids[each.label] for each in examples]


def entry(folder: str, name: str) -> str | None:
    """Returns the path of `name` in `folder`, ignoring case, or None if it is not there."""
    found = (each for each in files.list_dir(folder) if each.lower() == name.lower())
    return next((files.join(folder, each) for each in found), None)


def _require_width(path: str, rows: Sequence[tables.Row], width: int) -> None:
    line, cells = rows[0]
    if len(cells) < width:
        raise InputError(f"{path}, line {line}: {len(cells)} columns, but expected {width} or more")


def after_header(path: str, rows: list[tables.Row]) -> list[tables.Row]:
    if len(rows) < 2:
        raise InputError(f"{path}: holds a header and no rows")
    return rows[1:]
