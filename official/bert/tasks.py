"""Classification tasks: where each keeps its text and labels, and how it is scored."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from official.utils import InputError, files
from official.utils.data import tables, tfds

_log = logging.getLogger(__name__)

MAX_LABELS = 10_000
_NLI_LABELS = ("contradiction", "entailment", "neutral")


@dataclass(frozen=True)
class InputExample:
    guid: str
    text_a: str
    text_b: str | None = None
    label: str | None = None
    place: str = ""
    """Its file and line, for messages."""


class DataProcessor:
    """Reads one task. `data_dir` holds its files, a folder of them, or a TFDS dataset."""

    name: ClassVar[str] = ""
    metric: ClassVar[str] = "accuracy"
    """The score that stop_threshold, patience and the best checkpoint go by."""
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
        raise NotImplementedError


class _GlueProcessor(DataProcessor):
    """GLUE's files are read by position, as the original reads them."""

    texts: ClassVar[tuple[int, ...]]
    test_texts: ClassVar[tuple[int, ...]]
    label: ClassVar[int]
    header: ClassVar[str]
    """What the header, if there is one, calls the first text."""
    tfds_texts: ClassVar[tuple[str, ...]]

    def read(self, data_dir: files.PathLike | None, split: str) -> list[InputExample]:
        name = f"glue/{self.name.lower().replace('-', '')}"
        if data_dir is None:
            return self._from_tfds(tfds.download(name, "Give GLUE's folder as --data_dir"), split)
        folder = _entry(os.fspath(data_dir), self.name) or os.fspath(data_dir)
        if path := _entry(folder, f"{split}.tsv"):
            return self._from_file(path, is_test=split.startswith("test"))
        if path := tfds.find(os.fspath(data_dir), name) or tfds.find(folder, name[5:]):
            return self._from_tfds(path, split)
        raise InputError(f"{files.join(folder, split)}.tsv: no such file")

    def _from_file(self, path: str, *, is_test: bool) -> list[InputExample]:
        rows, texts = tables.read(path), self.test_texts if is_test else self.texts
        _require_width(path, rows, max(*texts, 0 if is_test else self.label) + 1)
        if rows[0].cells[texts[0]].strip().lower() == self.header:
            rows = _after_header(path, rows)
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

    def _from_tfds(self, path: str, split: str) -> list[InputExample]:
        """TFDS shuffles, and names the classes that GLUE's files number."""
        rows = tfds.read_rows(path, split.replace("dev", "validation"))
        if rows and (absent := {*self.tfds_texts, "idx", "label"} - rows[0].keys()):
            raise InputError(f"{path}: not GLUE's {self.name}: it has no {min(absent)}")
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
    name = "SST-2"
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
        path = files.join(_require_folder(data_dir, self.name), name)
        rows, (first, second, label) = tables.read(path), (0, 1, 2) if is_train else (6, 7, 1)
        _require_width(path, rows, max(second, label) + 1)
        if rows[0].cells[label].strip().lower() in ("label", "gold_label"):
            rows = _after_header(path, rows)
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


@dataclass
class CustomProcessor(DataProcessor):
    """The user's own train, dev and test files, whose columns go by name."""

    name = "custom"

    text_column: str = "text"
    text_pair_column: str = "text_pair"
    label_column: str = "label"
    id_column: str = "id"
    is_pair: bool | None = None
    """Unset: as the first file that is read."""
    labels: Sequence[str] = ()
    """Those of the training file, once it has been read."""

    def read(self, data_dir: files.PathLike | None, split: str) -> list[InputExample]:
        folder = _require_folder(data_dir, self.name)
        paths = [path for end in tables.EXTENSIONS if (path := _entry(folder, split + end))]
        if len(paths) != 1:
            found = " and ".join(paths) or "none"
            raise InputError(f"{folder} must hold one {split}.tsv, .csv or .jsonl; it has {found}")
        rows, (text, pair, label, guid) = self._columns(paths[0], split == "test")
        examples = [
            InputExample(
                str(number) if guid is None else cells[guid],
                cells[text],
                None if pair is None else cells[pair],
                None if label is None else cells[label].strip(),
                f"{paths[0]}, line {line}",
            )
            for number, (line, cells) in enumerate(rows)
        ]
        if empty := [each for each in examples if not each.text_a.strip()]:
            _log.warning("%d rows have no text and are kept, first %s", len(empty), empty[0].place)
        if split == "train":
            self.labels = _labels_of(examples, paths[0])
        return examples

    def _columns(
        self, path: str, is_test: bool
    ) -> tuple[list[tables.Row], tuple[int, int | None, int | None, int | None]]:
        rows = tables.read(path)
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
            return rows, (0, 1 if self.is_pair else None, None, None)
        text = find("text_column", True) or 0
        pair = find("text_pair_column", bool(self.is_pair))
        if self.is_pair is False and pair is not None:
            raise InputError(f"{path} has a column {self.text_pair_column!r}; training had none")
        self.is_pair = pair is not None
        label = None if is_test else find("label_column", True)
        guid = find("id_column", False) if is_test else None
        return _after_header(path, rows), (text, pair, label, guid)


PROCESSORS: dict[str, type[DataProcessor]] = {
    "cola": ColaProcessor,
    "mrpc": MrpcProcessor,
    "mnli": MnliProcessor,
    "xnli": XnliProcessor,
    "sst2": Sst2Processor,
    "custom": CustomProcessor,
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


def _labels_of(examples: Sequence[InputExample], path: str) -> tuple[str, ...]:
    """Sorted, as numbers if they all are."""
    if unlabelled := next((each for each in examples if not each.label), None):
        raise InputError(f"{unlabelled.place}: the label is empty")
    labels = sorted({str(each.label) for each in examples})
    if not 2 <= len(labels) <= MAX_LABELS:
        raise InputError(f"{path}: {len(labels):,} labels; there must be 2 to {MAX_LABELS:,}")
    spellings: dict[object, str] = {}
    for label in labels:
        if (other := spellings.setdefault(_meaning(label), label)) != label:
            place = next(each.place for each in examples if each.label == label)
            raise InputError(f"{place}: the labels {label!r} and {other!r} look like one class")
    is_numeric = all(isinstance(meaning, float) for meaning in spellings)
    return tuple(sorted(labels, key=float) if is_numeric else labels)


def _meaning(label: str) -> float | str:
    try:
        return float(label)
    except ValueError:
        return label.casefold()


def _entry(folder: str, name: str) -> str | None:
    """The path of `name`, in whatever case the folder spells it."""
    found = (each for each in files.list_dir(folder) if each.lower() == name.lower())
    return next((files.join(folder, each) for each in found), None)


def _require_folder(data_dir: files.PathLike | None, task: str) -> str:
    if data_dir is None or not files.is_dir(os.fspath(data_dir)):
        raise InputError(f"the {task} task needs a folder as data_dir; got {data_dir}")
    return os.fspath(data_dir)


def _require_width(path: str, rows: Sequence[tables.Row], width: int) -> None:
    line, cells = rows[0]
    if len(cells) < width:
        raise InputError(f"{path}, line {line}: {len(cells)} columns, but expected {width} or more")


def _after_header(path: str, rows: list[tables.Row]) -> list[tables.Row]:
    if len(rows) < 2:
        raise InputError(f"{path}: holds a header and no rows")
    return rows[1:]
