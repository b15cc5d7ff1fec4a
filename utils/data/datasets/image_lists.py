"""Reads images whose labels are in a file: a table of paths, or a list for a flat folder."""

import csv
import itertools
import json
import os
import re
from dataclasses import dataclass

from official.utils import files
from official.utils.data import tables
from official.utils.data.datasets import folders
from official.utils.data.images.encoded import EncodedSplit
from official.utils.data.text import text_labels
from official.utils.errors import InputError

FLAT_LISTS = ("LOC_val_solution.csv", "imagenet_2012_validation_synset_labels.txt")
"""The files in which Kaggle and tensorflow/models label ImageNet's flat validation folder."""

_USUAL_NAMES = {
    "path_column": (
        *("path", "filepath", "imagepath", "file", "filename", "fname", "image", "imagename"),
        *("imageid", "name", "id"),
    ),
    "label_column": ("label", "labels", "class", "category", "tags", "predictionstring"),
}


@dataclass(frozen=True)
class Columns:
    """Says how to read a table of images. A column that is None is found by its usual names."""

    path_column: str | None = None
    label_column: str | None = None
    multi_label: bool = False
    """Whether an image may have several labels. Its class id is then a JSON list of them."""
    label_delimiter: str | None = None


def read_table(path: str, columns: Columns) -> EncodedSplit:
    """Reads a table of paths and labels. For train.csv, paths start at ./, train/ or images/."""
    rows = tables.stream(path)
    header = next(rows)
    at_path = _column_index(path, header, "path_column", columns.path_column)
    at_label = _column_index(path, header, "label_column", columns.label_column)
    labels, affixes = text_labels.Labels(), None
    found: dict[str, set[str]] = {}
    for line, cells in rows:
        place, name = f"{path}, line {line}", cells[at_path].strip().replace("\\", "/")
        affixes = affixes or _prefix_and_suffix(path, name, place)
        image = name if os.path.isabs(name) or "://" in name else affixes[0] + name + affixes[1]
        own = found.setdefault(image, set())
        if columns.multi_label:
            own |= labels.add_several(cells[at_label], columns.label_delimiter, place)
        else:
            own.add(labels.add(cells[at_label], place))
        if len(own) > 1 and not columns.multi_label:
            raise InputError(f"{place}: {name} already has another label; give --multi_label")
    if not found:
        raise InputError(f"{path}: holds a header and no rows")
    if (listed := labels.first_list()) and not columns.multi_label:
        raise InputError(f"{path}: the label {listed!r} is a list of labels; give --multi_label")
    order = labels.classes(header.cells[at_label])
    by_class: dict[str, list[str]] = {} if columns.multi_label else {name: [] for name in order}
    for image, names in sorted(found.items()):
        class_id = json.dumps(sorted(names)) if columns.multi_label else min(names)
        by_class.setdefault(class_id, []).append(image)
    return folders.split_of(path, by_class)


def has_labels(path: str, columns: Columns) -> bool:
    """Whether a table has a column of labels, which a test split's often lacks."""
    try:
        _column_index(path, next(tables.stream(path)), "label_column", columns.label_column)
    except InputError:
        return False
    return True


def read_flat(folder: str, path: str) -> EncodedSplit:
    """Each line of `path` is a file's name and its class, or only the class of the next file."""
    images = folders.images_in(folder)
    by_stem = {_stem(image): image for image in images}
    texts = [(n, text.strip()) for n, text in enumerate(files.lines(path), 1) if text.strip()]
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


def _column_index(path: str, header: tables.Row, setting: str, given: str | None) -> int:
    def plain(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).lower()

    names, wanted = list(map(plain, header.cells)), [given] if given else _USUAL_NAMES[setting]
    for name in map(plain, wanted):
        if names.count(name) == 1:
            return names.index(name)
    how_many = "more than one" if plain(wanted[0]) in names else "no"
    raise InputError(
        f"{path}, line {header.line}: there is {how_many} column {wanted[0]!r}. The columns are: "
        f"{', '.join(header.cells):.200}. Name the one to use with --{setting}"
    )


def _prefix_and_suffix(table: str, name: str, place: str) -> tuple[str, str]:
    """Returns the folder and the extension that turn a name in the table into an existing path."""
    if os.path.isabs(name) or "://" in name:
        return os.path.join(os.path.dirname(table), ""), ""
    starts = [os.path.join(os.path.dirname(table), at, "") for at in ("", _stem(table), "images")]
    for start, end in itertools.product(starts, ("", ".jpg", ".jpeg", ".png")):
        if name and files.exists(start + name + end):
            return start, end
    raise InputError(f"{place}: there is no image {name!r} in {' or '.join(starts)}")
