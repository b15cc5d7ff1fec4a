"""Turns the labels in a table's column into classes, and names those that are likely mistakes."""

import csv
import json
import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from official.utils.errors import InputError

_log = logging.getLogger(__name__)

_MOST_WARNINGS = 10
_WHOLE = re.compile(r"-?\d+(?=\.0+$)")
_MISSING = re.compile(r"NaN|NaT|<NA>|\\N|-?Infinity|#(N/A|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)")
"""What pandas, databases, JSON writers and spreadsheets put where they have no value."""
_MAYBE_MISSING = re.compile(
    r"nan|n/?a|n\.a|null|none|nil|undefined|missing|-?inf|[-?.\u2013\u2014]*"
)
"""These can be real classes too: `nan` is a language's code, and `none` a common answer."""
_LIST = re.compile(r"\[([\d\s.-]*|.*[,'\"].*)\]|\{(\s*|.*[,:'\"].*)\}", re.DOTALL)
_BLANKS = re.compile("[\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0]")
"""Characters that show nothing, although Unicode counts them as letters, marks or symbols."""
_PARTS_OF_WORDS = "\u200c\u200d\ufe0f"  # Persian words and emoji have these within them.


def class_key(label: str) -> str:
    """Is the same for `1` and `1.0`, which is how pandas writes 1 in a column that has a gap."""
    return whole[0] if (whole := _WHOLE.match(label)) else label


def plain(text: str) -> str:
    """Without what a reader overlooks: case, spaces, invisible characters and a full stop."""
    shown = _visible(unicodedata.normalize("NFKC", "".join(text.split())))
    return shown.casefold().rstrip(".")


def several(cell: str, delimiter: str | None = None) -> list[str]:
    """The labels in a cell: a list as JSON or Python prints it, or labels between delimiters.

    Without `delimiter`, that is a comma, a semicolon or a bar. An empty cell has no labels.
    """
    text = cell.strip()
    if text.startswith("[") and text.endswith("]"):
        try:
            parts = json.loads(text)
        except (ValueError, RecursionError):
            quote = '"' if text[1:].lstrip().startswith('"') else "'"
            parts = next(csv.reader([text[1:-1]], quotechar=quote, skipinitialspace=True))
    else:
        parts = text.split(delimiter) if delimiter else re.split("[,;|]", text)
    return [label for part in parts if (label := str(part).strip())]


def number(cell: str, place: str) -> float:
    """The value of a cell, which may have a decimal comma."""
    if re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", cell):
        raise InputError(
            f"{place}: the comma in {cell} may mark thousands or decimals; use a point"
        )
    if (value := _number(cell)) is None or abs(value) > 1e30:
        raise InputError(f"{place}: the label {cell!r:.80} is not a number")
    return value


def kind_of(cells: Iterable[str], path: str) -> str:
    """Whether a column of labels is for `regression`, `multi_label` or `classification`."""
    distinct = {cell.strip() for cell in cells}
    values = [_number(cell) for cell in distinct]
    has_fraction = any(value % 1 for value in values if value is not None)
    are_scores = has_fraction and 2 * values.count(None) < len(values)
    are_joined = any(len(parts) > 1 and {*parts} <= distinct for parts in map(several, distinct))
    if are_scores and are_joined:
        raise InputError(f"{path}: its labels may be decimals or lists; give --problem_type")
    has_lists = any(cell.startswith("[") and _LIST.fullmatch(cell) for cell in distinct)
    return (
        "regression"
        if are_scores
        else "multi_label"
        if are_joined or has_lists
        else "classification"
    )


class Labels:
    """Collects the labels of one file. A class is named as `known` or its first row spells it."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        self._names = {label: label for label in known}
        self._by_key = {class_key(label): label for label in self._names}
        self._places: dict[str, str] = {}
        self.counts: Counter[str] = Counter()

    def add(self, cell: str, place: str) -> str:
        """Returns the name of the cell's class. A cell that cannot be a label is an error."""
        if (name := self._names.get(cell)) is None:
            label = unicodedata.normalize("NFC", cell.strip())
            _require_label(label, place)
            name = self._names[cell] = self._by_key.setdefault(class_key(label), label)
        self._places.setdefault(name, place)
        self.counts[name] += 1
        return name

    def classes(self, column: str) -> tuple[str, ...]:
        """Sorted, as numbers if they all are. It warns of each that looks like a mistake."""
        labels = sorted(self.counts)
        _log.info("Labels: %.400s", ", ".join(f"{a} ({n})" for a, n in self.counts.most_common()))
        doubts = self._doubts(labels, column)
        for label, doubt in doubts[:_MOST_WARNINGS]:
            _log.warning("%s: %s", self._places[label], doubt)
        if len(doubts) > _MOST_WARNINGS:
            _log.warning("%d more labels look like mistakes", len(doubts) - _MOST_WARNINGS)
        is_numeric = all(_number(label) is not None and "," not in label for label in labels)
        return tuple(sorted(labels, key=float) if is_numeric else labels)

    def first_list(self) -> str | None:
        """The first label that only joins others, as `a;b` does beside `a` and `b`."""
        return next(filter(self._joins_others, self.counts), None)

    def _joins_others(self, label: str) -> bool:
        parts = several(label)
        return len(parts) > 1 and all(part in self.counts for part in parts)

    def _doubts(self, labels: list[str], column: str) -> list[tuple[str, str]]:
        doubts, numbers = [], {label: _number(label) for label in labels}
        scores = {label: value for label, value in numbers.items() if value is not None}
        fraction = next((label for label, score in scores.items() if score % 1), None)
        if fraction and len(scores) > max(2, len(labels) / 2):
            doubt = (
                f"labels such as {fraction} look like scores, from {min(scores.values()):g} to "
                f"{max(scores.values()):g}. Each of the {len(scores)} values is taken for a class "
                "of its own; for texts, --problem_type regression predicts a number"
            )
            doubts.append((fraction, doubt))
        spellings: dict[object, str] = {}
        for label in labels:
            other = spellings.setdefault(scores.get(label, plain(label)), label)
            if other != label:
                doubts.append(
                    (label, f"the labels {label!r} and {other!r} are taken for two classes")
                )
            elif looks := self._looks(label, column):
                doubts.append((label, f"the label {label!r} {looks}, but is taken for a class"))
        return doubts

    def _looks(self, label: str, column: str) -> str | None:
        inner = re.sub(f"(?<=.)[{_PARTS_OF_WORDS}]+(?=.)|\ufe0f$", "", label)
        if _MAYBE_MISSING.fullmatch(plain(label)) and not (label == "-" and "+" in self.counts):
            return "looks like a missing value"
        if plain(label) == plain(column):
            return "is the name of its column"
        if self._joins_others(label):
            return "looks like a list of labels"
        return "has an invisible character" if _visible(inner) != inner else None


def _require_label(label: str, place: str) -> None:
    if not _visible(label).strip():
        but = f" but for the invisible {label!a:.40}" if label else ""
        raise InputError(f"{place}: the label is empty{but}")
    if _MISSING.fullmatch(label):
        raise InputError(
            f"{place}: the label {label} marks a missing value; label the row or remove it"
        )
    if _LIST.fullmatch(label):
        raise InputError(f"{place}: the label {label:.80} is a list or an object; a row needs one")


def _visible(text: str) -> str:
    shown = (each for each in text if unicodedata.category(each) not in ("Cf", "Cc"))
    return _BLANKS.sub("", "".join(shown))


def _number(label: str) -> float | None:
    try:
        value = float(label.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in label else None
