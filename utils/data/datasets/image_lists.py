"""Reads images whose labels are in a file: a table of paths, or a list for a flat folder."""

import csv
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from official.utils.data import tables
from official.utils.data.datasets import folders, image_paths
from official.utils.data.images.encoded import EncodedSplit
from official.utils.data.text import text_files, text_labels
from official.utils.errors import InputError

FLAT_LISTS = ("LOC_val_solution.csv", "imagenet_2012_validation_synset_labels.txt")
"""The files in which Kaggle and tensorflow/models label ImageNet's flat validation folder."""

_PATH_NAMES = (
    *("path", "filepath", "imagepath", "file", "filename", "fname", "image", "imagename"),
    *("imageid", "idcode", "name", "id"),
)
_LABEL_NAMES = ("label", "labels", "class", "category", "tags", "predictionstring")


@dataclass(frozen=True)
class Columns:
    """Says how to read a table of images. A column that is None is found by its usual names."""

    path_column: str | None = None
    label_column: str | None = None
    multi_label: bool = False
    """Whether an image may have several labels. Its class id is then a JSON list of them."""
    label_delimiter: str | None = None
    image_dir: str | None = None
    is_task_known: bool = False
    """Whether the user or a trained run has decided `multi_label`, however the labels look."""

    @property
    def names(self) -> dict[str, tuple[str, ...]]:
        """The names that each column may have, by the setting that chooses one."""
        return {
            "path_column": (self.path_column,) if self.path_column else _PATH_NAMES,
            "label_column": (self.label_column,) if self.label_column else _LABEL_NAMES,
        }


def read_table(path: str, columns: Columns) -> EncodedSplit:
    """Reads a table of paths and labels. An image that is missing fails the split's check."""
    header = next(rows := _rows(path, columns))
    at_path, at_label = (tables.column(path, header, v, k) for k, v in columns.names.items())
    entries = [(n, cells[at_path].strip().replace("\\", "/"), cells[at_label]) for n, cells in rows]
    if not entries:
        raise InputError(f"{path}: holds a header and no rows")
    images = image_paths.locate(path, {name: None for _, name, _ in entries}, columns.image_dir)
    folder = columns.image_dir or os.path.dirname(path)
    if not images:
        raise InputError(
            f"{path}, line {entries[0][0]}: there is no image {entries[0][1]!r} in or below "
            f"{folder or '.'}. Name the folder of the images with --image_dir"
        )
    labels = text_labels.Labels(column={cell for _, _, cell in entries})
    found: dict[str, set[str]] = {}
    for line, name, cell in entries:
        place, image = f"{path}, line {line}", images.get(name) or os.path.join(folder, name)
        own = found.setdefault(image, set())
        if columns.multi_label:
            own |= labels.add_several(cell, columns.label_delimiter, place)
        else:
            own.add(labels.add(cell, place))
        if len(own) > 1 and not columns.multi_label:
            raise InputError(f"{place}: {name} already has another label; give --multi_label")
    if not (columns.multi_label or columns.is_task_known) and (listed := labels.first_list()):
        raise InputError(
            f"{path}: the label {listed!r} is a list of labels; give --multi_label, or "
            "--nomulti_label to take each combination for a class"
        )
    order = labels.classes(header.cells[at_label])
    by_class: dict[str, list[str]] = {} if columns.multi_label else {name: [] for name in order}
    for image, names in sorted(found.items()):
        class_id = json.dumps(sorted(names)) if columns.multi_label else min(names)
        by_class.setdefault(class_id, []).append(image)
    used = {"image": header.cells[at_path], "label": header.cells[at_label]}
    return replace(folders.split_of(path, by_class), columns=used)


def images_named_in(
    path: str, column: str | None, image_dir: str | None
) -> list[tuple[str, list[tuple[str, str]]]]:
    """The path of each row's image and the row's named cells, for `predict`. It needs no labels."""
    wanted = Columns(path_column=column).names["path_column"]
    header, *rows = tables.read(path, wanted)
    place = tables.column(path, header, wanted, "columns")
    names = [row.cells[place].strip().replace("\\", "/") for row in rows]
    images = image_paths.locate(path, dict.fromkeys(names), image_dir)
    paths = (images.get(name) or os.path.join(os.path.dirname(path), name) for name in names)
    cells = (list(zip(header.cells, map(str, row.cells), strict=True)) for row in rows)
    return list(zip(paths, cells, strict=True))


def has_labels(path: str, columns: Columns) -> bool:
    """Whether a table has a column of labels, which a test split's often lacks."""
    return tables.has_column(next(_rows(path, columns)), columns.names["label_column"])


def read_flat(folder: str, path: str) -> EncodedSplit:
    """Each line of `path` is a file's name and its class, or only the class of the next file."""
    images = folders.images_in(folder)
    by_stem = {_stem(image): image for image in images}
    texts = [(n, text.strip()) for n, text in text_files.lines(path) if text.strip()]
    lines = [(number, _name_and_class(text)) for number, text in texts]
    if not any(len(words) > 1 and _stem(words[0]) in by_stem for _, words in lines):
        if len(lines) != len(images):
            raise InputError(f"{path} has {len(lines)} labels, and {folder} {len(images)} images")
        if len(lines) == 50_000 and texts[0][1].isdecimal():
            lists = " or ".join(FLAT_LISTS)
            raise InputError(f"{path} has the class numbers of ImageNet's devkit; give {lists}")
        padded = [re.sub(r"\d+", lambda number: number[0].zfill(20), name) for name in images]
        if padded != sorted(padded):
            raise InputError(
                f"{path} has no file names, and the order of the images in {folder} is unclear: "
                "2 comes before 10 as a number, but not as text. Start each line with a file's name"
            )
        classes = {image: text for image, (_, text) in zip(images, texts, strict=True)}
    else:
        classes = {}
        for number, (name, *rest) in lines:
            if rest and _stem(name) in by_stem:
                classes[by_stem[_stem(name)]] = rest[0]
            elif number != lines[0][0]:  # which may be a header
                raise InputError(f"{path}, line {number}: needs an image of {folder} and its class")
        if unlisted := [image for image in images if image not in classes]:
            raise InputError(
                f"{path} has no line for {len(unlisted)} images, such as {unlisted[0]}"
            )
    by_class: dict[str, list[str]] = {name: [] for name in sorted({*classes.values()})}
    for image in images:
        by_class[classes[image]].append(image)
    return folders.split_of(folder, by_class)


def _name_and_class(line: str) -> list[str]:
    """Splits a line into cells, and drops the boxes that follow the class in Kaggle's file."""
    delimiter = next((each for each in "\t,;" if each in line), None)
    cells = next(csv.reader([line], delimiter=delimiter)) if delimiter else line.split(maxsplit=1)
    return [re.sub(r"^(\S+)( \d+){4}( .*)?$", r"\1", cell.strip()) for cell in cells]


def _stem(name: str) -> str:
    return os.path.splitext(os.path.basename(name))[0]


def _rows(path: str, columns: Columns) -> Iterator[tables.Row]:
    return tables.stream(path, [name for names in columns.names.values() for name in names])
