"""Turns the labels in a table's column into classes, and names those that are likely mistakes."""

import csv
import itertools
import json
import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable

from official.utils.data.text import quantities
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
_BIT = re.compile(r"[01](\.0*)?|true|false", re.IGNORECASE)
_BLANKS = re.compile("[\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0]")
"""Characters that show nothing, although Unicode counts them as letters, marks or symbols."""
_PARTS_OF_WORDS = "\u200c\u200d\ufe0f"  # Persian words and emoji have these within them.


def class_key(label: str) -> str:
    """Turns `1.0` into `1`, since pandas writes whole numbers so in a column with a gap."""
    return whole[0] if (whole := _WHOLE.match(label)) else label


def plain(text: str) -> str:
    """Drops what a reader overlooks, so that two spellings of one label become equal.

    That is case, spaces, invisible characters, a full stop, and the zeros of 01 and 1.0.
    """
    shown = _visible(unicodedata.normalize("NFKC", "".join(text.split()))).casefold().rstrip(".")
    number = re.fullmatch(r"\+?(-?)0*(\d+)(?:\.(\d*?)0*)?", shown)
    return "{}{}.{}".format(*number.groups("")) if number else shown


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


def kind_of(cells: Iterable[str], path: str) -> str:
    """Whether a column of labels is for `regression`, `multi_label` or `classification`.

    A column that may well be for two of them is an error.
    """
    distinct = {cell.strip() for cell in cells}
    numbers = [each for each in map(quantities.parse, distinct) if each]
    are_numbers = 2 * len(numbers) > len(distinct)
    are_scores = are_numbers and any(v % 1 for each in numbers for v in each.values.values())
    has_lists = any(cell.startswith("[") and _LIST.fullmatch(cell) for cell in distinct)
    joined, (spaced, maybe_spaced) = _joined(distinct)[0], _spaced(distinct)

    def either(meanings: str, one: str, other: str) -> InputError:
        return InputError(
            f"{path}: its labels may be {meanings}; give --problem_type {one} or "
            f"--problem_type {other}"
        )

    if are_scores and (joined or any(re.fullmatch(r"\d+(,\d\d?){2,}", c) for c in distinct)):
        raise either("decimals or lists", "regression", "multi_label")
    if are_scores and any(re.fullmatch(r"\d+,\d+", cell) for cell in distinct):
        _log.warning("%s: its labels are read as decimals; for lists, give --problem_type", path)
    if are_scores:
        return "regression"
    if joined or has_lists or spaced:
        return "multi_label"
    if maybe_spaced:
        raise either(
            f"names or lists, as in {min(maybe_spaced)!r}", "classification", "multi_label"
        )
    if are_numbers and any(each.unit and not each.unit.isalpha() for each in numbers):
        raise either(f"classes or amounts, as in {max(distinct)!r}", "classification", "regression")
    return "classification"


def _spaced(labels: Collection[str]) -> tuple[list[str], list[str]]:
    """The labels that are surely lists with spaces between their parts, and all that may be.

    Names have spaces too. They are surely lists if few words make many labels of several lengths,
    and a label may be one if each of its words is a label too.
    """
    words = {label: label.split() for label in labels}
    if any(re.search(r"[,;|[]", label) for label in labels):
        return [], []
    vocabulary, lengths = {*itertools.chain(*words.values())}, {*map(len, words.values())} - {0}
    spaced = [label for label, own in words.items() if len(own) > 1]
    if len(labels) >= 2 * len(vocabulary) and len(lengths) > 1:
        return spaced, spaced
    return [], [label for label in spaced if all(word in words for word in words[label])]


def _joined(labels: Collection[str]) -> tuple[list[str], list[str]]:
    """The labels that are surely lists of others, and all those that may be.

    A label may be a list if it shares a part with another. Names have commas too, so one with
    commas is surely a list only if all its parts also occur alone.
    """
    parts = {label: {*several(label)} for label in labels}
    uses = Counter(part for own in parts.values() for part in own)
    maybe = [a for a, own in parts.items() if len(own) > 1 and any(uses[p] > 1 for p in own)]
    return [a for a in maybe if re.search("[;|]", a) or all(p in parts for p in parts[a])], maybe


class Labels:
    """Collects the labels of one file. A class is named as `known` or its first row spells it."""

    def __init__(self, known: Iterable[str] = (), column: Collection[str] = ()) -> None:
        """`column` has the different cells, which show how lists and numbers are written."""
        self._names = {label: label for label in known}
        self._delimiter = " " if _spaced({*map(str.strip, column), *self._names})[1] else None
        self.numbers = quantities.Column(column)
        self._by_key = {class_key(label): label for label in self._names}
        self._places: dict[str, str] = {}
        self.counts: Counter[str] = Counter()
        self._most_in_a_cell = 0

    def add(self, cell: str, place: str) -> str:
        """Returns the name of the cell's class. A cell that cannot be a label is an error."""
        if (name := self._names.get(cell)) is None:
            label = unicodedata.normalize("NFC", cell.strip())
            _require_label(label, place)
            name = self._names[cell] = self._by_key.setdefault(class_key(label), label)
        self._places.setdefault(name, place)
        self.counts[name] += 1
        return name

    def add_several(self, cell: str, delimiter: str | None, place: str) -> set[str]:
        """Returns the names of the classes that a cell lists."""
        words = re.findall(r"[^][(),;|\s]+", cell)
        if len(words) > 1 and words != ["0", "1"] and all(map(_BIT.fullmatch, words)):
            raise InputError(
                f"{place}: {cell:.80} says yes or no for each label. List the names or numbers "
                'of those that apply instead, as in ["a", "c"]'
            )
        parts = several(cell, delimiter or self._delimiter)
        self._most_in_a_cell = max(self._most_in_a_cell, len(parts))
        return {self.add(each, place) for each in parts}

    def classes(self, column: str) -> tuple[str, ...]:
        """Returns the sorted classes, and warns of each that looks like a mistake."""
        labels = sorted(self.counts)
        doubts = self._doubts(labels, column)
        for label, doubt in doubts[:_MOST_WARNINGS]:
            _log.warning("%s: %s", self._places[label], doubt)
        if len(doubts) > _MOST_WARNINGS:
            _log.warning("%d more labels look like mistakes", len(doubts) - _MOST_WARNINGS)
        is_numeric = all(_number(label) is not None and "," not in label for label in labels)
        return tuple(sorted(labels, key=float) if is_numeric else labels)

    def first_list(self) -> str | None:
        """The first label that only joins others, as `a;b` does beside `a` and `b`."""
        return next(iter(_joined(self.counts)[0] or _spaced(self.counts)[0]), None)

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
        spaced = next((label for label in labels if " " in label), None)
        if self._most_in_a_cell == 1 and spaced:
            doubt = f"no cell has several labels. If {spaced!r} does, give --label_delimiter ' '"
            doubts.append((spaced, doubt))
        lists = {*_joined(labels)[1], *_spaced(labels)[1]}
        spellings: dict[object, str] = {}
        for label in labels:
            other = spellings.setdefault(scores.get(label, plain(label)), label)
            if other != label:
                doubts.append(
                    (label, f"the labels {label!r} and {other!r} are taken for two classes")
                )
            elif label in lists:
                doubt = f"the label {label!r} looks like a list of labels, but is taken for a class"
                cure = "give --multi_label, or for texts --problem_type multi_label"
                doubts.append((label, f"{doubt}. If it is one, {cure}"))
            elif looks := self._looks(label, column):
                doubts.append((label, f"the label {label!r} {looks}, but is taken for a class"))
        return doubts

    def _looks(self, label: str, column: str) -> str | None:
        inner = re.sub(f"(?<=.)[{_PARTS_OF_WORDS}]+(?=.)|\ufe0f$", "", label)
        if _MAYBE_MISSING.fullmatch(plain(label)) and not (label == "-" and "+" in self.counts):
            return "looks like a missing value"
        if plain(label) == plain(column):
            return "is the name of its column"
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
