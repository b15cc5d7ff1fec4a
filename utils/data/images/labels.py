"""Lists of classes, and how one dataset's labels map onto another's."""

import csv
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from official.utils import files
from official.utils.data.images.encoded import EncodedSplit
from official.utils.data.text import text_files
from official.utils.data.text.text_labels import plain
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

BACKGROUND = "background"
"""Label 0 of tensorflow/models' shards, which no image has."""
IMAGENET_CLASSES = 1000
MAX_FILE_BYTES = 2**24
FILE_FORMAT = "Each line is a class's id and then, after a tab or a space, optionally its name"
_MISSING = ("", "nan", "na", "n/a", "#n/a", "<na>", "nat", "null", "none", "undefined")
BLANKS = " \t\xa0\u200b\ufeff\x1a"
"""What is stripped from the ends of the ids and names in a file."""


def numbered(count: int) -> tuple[str, ...]:
    """Stand-in ids, for classes that have only a position. No folder is likely to match one."""
    return tuple(f"#{number}" for number in range(1, count + 1))


def are_numbered(class_ids: Iterable[str]) -> bool:
    real = tuple(class_id for class_id in class_ids if class_id != BACKGROUND)
    return real == numbered(len(real))


def are_imagenets(class_ids: Iterable[str]) -> bool:
    """Whether these are all of ImageNet's classes, in the order that its labels have."""
    real = [class_id for class_id in class_ids if class_id != BACKGROUND]
    synsets = real == sorted(real) and all(re.fullmatch(r"n\d{8}", each) for each in real)
    return len(real) == IMAGENET_CLASSES and (synsets or are_numbered(real))


UNNAMED_IMAGENET = (BACKGROUND, *numbered(IMAGENET_CLASSES))


def lookalikes(class_ids: Iterable[str]) -> list[list[str]]:
    """The groups of ids that differ only in case, in spaces, or as 1, 01 and 1.0 do."""
    groups: dict[str, list[str]] = {}
    for class_id in class_ids:
        groups.setdefault(plain(class_id), []).append(class_id)
    return [group for group in groups.values() if len(group) > 1]


def looks_missing(class_id: str) -> bool:
    """Whether the id is blank, or what a program writes for a missing value."""
    return plain(class_id) in _MISSING


def spelling_hint(class_id: str, others: Iterable[str]) -> str:
    """Returns an addition to an error message if one of `others` is another spelling of the id."""
    alike = [each for each in others if plain(each) == plain(class_id)]
    return f"; {alike[0]!r} is spelled differently" if alike else ""


def read_labels_file(path: str, known: Collection[str] = ()) -> dict[str, str]:
    """Names by id, in order. A line is an id and, after a tab or else a space, maybe a name.

    An id with spaces needs the tab, unless it is among the `known` ids.
    """
    files.size_of(path, limit=MAX_FILE_BYTES)
    text, known = "\n".join(line for _, line in text_files.lines(path)), set(known)
    names: dict[str, str] = {}
    guessed, has_lone_ids = [], False
    for number, line in enumerate(unicodedata.normalize("NFC", text).split("\n"), 1):
        if not line.strip(BLANKS):
            continue
        place = f"{path}, line {number}"
        class_id, name = _id_and_name(line, known, place)
        if not class_id:
            raise InputError(f"{place}: has no id before its tab. {FILE_FORMAT}")
        if class_id in names:
            advice = "" if "\t" in line or not name else "; put a tab after an id that has spaces"
            raise InputError(f"{place}: class {class_id!r} is listed twice{advice}")
        names[class_id] = name or class_id
        has_lone_ids |= not name
        if name and "\t" not in line and class_id not in known and not class_id[-1].isdigit():
            guessed.append((place, class_id, name))
    if not names:
        raise InputError(f"{path}: lists no classes")
    if guessed and (has_lone_ids or (known and known.isdisjoint(names))):
        _log.warning(
            "%s: taking %r as the id and %r as the name. If it is all one id, end it with a tab",
            *guessed[0],
        )
    return names


def _id_and_name(line: str, known: Collection[str], place: str) -> tuple[str, str]:
    if "\t" in line:
        try:  # a spreadsheet quotes some cells
            first, *rest = next(csv.reader([line], delimiter="\t", skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"{place}: {error}. {FILE_FORMAT}") from None
        exact = line.partition("\t")[0]
        return exact if exact in known else first.strip(BLANKS), "\t".join(rest).strip(BLANKS)
    line = line.strip(BLANKS)
    ends = [*(gap.start() for gap in re.finditer(r"\s+", line)), len(line)]
    end = next((end for end in reversed(ends) if line[:end] in known), ends[0])
    return line[:end], line[end:].strip()


def with_classes(split: EncodedSplit, class_ids: Sequence[str], owner: str) -> EncodedSplit:
    """The split with labels that index `class_ids`, which are the classes of `owner`.

    Classes match by id. The 1000 of ImageNet match by position where one side has no ids.
    """
    target = {class_id: label for label, class_id in enumerate(class_ids)}
    ours, theirs = ([c for c in ids if c != BACKGROUND] for ids in (split.class_ids, class_ids))
    if are_imagenets(ours) and are_imagenets(theirs) and any(map(are_numbered, (ours, theirs))):
        target |= {mine: target[other] for mine, other in zip(ours, theirs, strict=True)}
    needed = split.class_ids[1:] if split.background_is_empty else split.class_ids
    if unknown := [class_id for class_id in needed if class_id not in target]:
        raise InputError(
            f"class {unknown[0]!r} of {split.origin} is not among the {len(class_ids)} classes of "
            f"{owner} ({len(unknown)} are not){spelling_hint(unknown[0], class_ids)}"
        )
    return split.relabelled(tuple(class_ids), [target.get(each, -1) for each in split.class_ids])
