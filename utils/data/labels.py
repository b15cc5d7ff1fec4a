"""Lists of classes, and how one dataset's labels map onto another's."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from official.utils import files
from official.utils.data.encoded import EncodedSplit
from official.utils.errors import InputError

BACKGROUND = "background"
"""Label 0 of tensorflow/models' shards, which no image has."""
IMAGENET_CLASSES = 1000
MAX_FILE_BYTES = 2**24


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


def read_labels_file(path: str) -> dict[str, str]:
    """Names by id, in order. A line is an id and, after a tab or else a space, maybe a name."""
    text = files.read_text(path, limit=MAX_FILE_BYTES)
    names: dict[str, str] = {}
    for number, line in enumerate(unicodedata.normalize("NFC", text).splitlines(), 1):
        if line.strip():
            class_id, *name = line.strip(" ").split("\t" if "\t" in line else None, 1)
            class_id = class_id.strip()
            if class_id in names:
                raise InputError(f"{path}, line {number}: class {class_id!r} is listed twice")
            names[class_id] = "".join(name).strip() or class_id
    if not names:
        raise InputError(f"{path}: lists no classes")
    return names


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
            f"{owner} ({len(unknown)} are not)"
        )
    return split.relabelled(tuple(class_ids), [target.get(each, -1) for each in split.class_ids])
