"""Reads numbers as people write them: with a unit, a decimal comma, or marks between thousands."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from official.utils.errors import InputError

_CURRENCY = r"[A-Z]{0,2}[$¢£¥\u20a0-\u20c0]"
_QUANTITY = re.compile(
    rf"(?P<sign>[-+(]?)(?P<currency>{_CURRENCY})? ?(?P<late_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,]|[ '\u2019](?=\d{3}(?!\d)))*)(?P<power>[eE][-+]?\d+)?"
    rf" ?(?P<unit>%|{_CURRENCY}|°?[^\W\d_]+[23]?(?:/[^\W\d_]+)?|°)?(?P<end>[-)]?)"
)
_BY_DECIMAL_MARK = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}(?:(?:,\d\d)*,\d{3}|[ '\u2019]\d{3})+)(?:\.(\d*))?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}(?:[. '\u2019]\d{3})+)(?:,(\d+))?"),
}
_LARGEST = 1e30


class Quantity(NamedTuple):
    values: dict[str, float]
    """The value under each decimal mark that fits. `2,333` has two different ones."""
    unit: str


def parse(cell: str) -> Quantity | None:
    """Returns what a cell such as `-$1,200.50` or `12,5 %` may mean, or None if it is no number."""
    text = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    if len(text) > 100 or not (match := _QUANTITY.fullmatch(text)):
        return None
    signs = match["sign"] + match["late_sign"] + match["end"]
    if signs not in ("", "+", "-", "()"):  # accountants put a negative number in brackets
        return None
    sign, values = "-" * (signs in ("-", "()")), {}
    for mark, pattern in _BY_DECIMAL_MARK.items():
        if parts := pattern.fullmatch(match["digits"]):
            whole = re.sub(r"\D", "", parts[1])
            values[mark] = float(f"{sign}{whole}.{parts[2] or 0}{match['power'] or ''}")
    unit = (match["currency"] or "") + (match["unit"] or "")
    return Quantity(values, unit) if values and abs(max(values.values())) <= _LARGEST else None


class Column:
    """Reads the numbers of one column. Those that are clear show how to read the others."""

    def __init__(self, cells: Iterable[str] = ()) -> None:
        clear = (each.values for each in map(parse, cells) if each and len(each.values) == 1)
        self._marks, self._unit = {mark for values in clear for mark in values}, ""
        self._count, self._sum, self._last = 0, 0.0, 0.0

    @property
    def ends_in_total(self) -> bool:
        """Whether the last number that was read is the sum of several before it."""
        return self._count > 3 and bool(self._last) and math.isclose(self._sum, 2 * self._last)

    def number(self, cell: str, place: str) -> float:
        """Returns a cell's value, without its unit, which must be that of the other cells."""
        if (found := parse(cell)) is None:
            raise InputError(f"{place}: the label {cell!r:.80} is not a number")
        self._unit = self._unit or found.unit
        if found.unit and found.unit.rstrip("s") != self._unit.rstrip("s"):
            raise InputError(
                f"{place}: {cell} has another unit than the {self._unit} above it. Use one unit, "
                "or give --problem_type classification"
            )
        values, mark = found.values, "," if self._marks == {","} else "."
        if len(values) > 1 and "," in cell and len(self._marks) != 1:
            raise InputError(
                f"{place}: the comma in {cell} may mark thousands or decimals. Remove it if it "
                "marks thousands, and else make it a point"
            )
        self._last = values.get(mark, min(values.values()))
        self._count, self._sum = self._count + 1, self._sum + self._last
        return self._last
