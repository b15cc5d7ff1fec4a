"""Rows of text from .tsv, .csv and .jsonl files, and for .tsv files."""

import csv
import io
import itertools
import json
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from official.utils import files
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

EXTENSIONS = (".tsv", ".csv", ".jsonl")
MAX_BYTES = 2**31

_QUOTED = r'"(?:[^"]++|"")*+"'
_QUOTED_CELL = rf"(?<![^\t\n]){_QUOTED}(?![^\t\n])"


class Row(NamedTuple):
    line: int
    cells: list[str]


class _Absent(str):
    """Empty, but told from an empty text by its identity."""


ABSENT = _Absent()
"""The cell of a key that a JSON object lacks."""


def read(path: str, *, keep_empty: bool = False) -> list[Row]:
    """Every row, the header included. All have the same number of cells.

    Empty rows count only with `keep_empty`, and even then not those that a spreadsheet leaves
    around a table. A .jsonl file's keys make its header.
    """
    text = files.read_text(path, limit=MAX_BYTES)
    parse = {"csv": _csv_rows, "jsonl": _json_rows}.get(path.lower().rpartition(".")[2], _tsv_rows)
    parsed = parse(path, text)
    rows = _filled(parsed)
    if not rows:
        raise InputError(f"{path}: holds no rows")
    if ragged := _first_ragged(rows):
        raise InputError(
            f"{path}, line {ragged.line}: {len(ragged.cells)} columns, but expected "
            f"{len(rows[0].cells)}, as on line {rows[0].line}"
        )
    if not keep_empty:
        return rows
    if parse is _json_rows:
        return parsed
    if (width := len(rows[0].cells)) == 1:
        return _with_blank_lines([row for row in parsed if len(row.cells) == 1])
    inner = (row for row in parsed if rows[0].line <= row.line <= rows[-1].line)
    return [row for row in inner if len(row.cells) == width]


def to_tsv(rows: Iterable[Iterable[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it.

    A signed number or word, such as -1 or @name, runs nothing and stays as it is.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter="\t", lineterminator="\n")
    for row in rows:
        writer.writerow(f"'{cell}" if _is_formula(str(cell)) else cell for cell in row)
    return buffer.getvalue()


def _is_formula(cell: str) -> bool:
    return bool(re.match(r"\s*[=+@-].", cell) and not re.fullmatch(r"[+@-][\w.-]+", cell))


def _tsv_rows(path: str, text: str) -> list[Row]:
    """GLUE's files quote nothing and have lone quotes; spreadsheets and pandas quote as in CSV."""
    lines = enumerate(text.split("\n"), 1)
    plain = [Row(number, line.split("\t")) for number, line in lines if line.strip(" ")]
    if '"' not in text or '"' in re.sub(_QUOTED_CELL, "", text):
        return plain
    quoted = _quoted_rows(path, text, "\t")
    if _first_ragged(quoted):
        return plain
    if _first_ragged(plain):  # so a quoted cell holds a tab or a line break
        return quoted
    if len(quoted) < len(plain) and any("\n" in "".join(row.cells) for row in quoted):
        line = next(row.line for row in plain if "".join(row.cells).count('"') % 2)
        _log.warning(
            "%s, line %d: a quote may open a cell of several lines, but each line is read as a "
            "row; if that is wrong, save the file as .csv",
            *(path, line),
        )
        return plain
    # A writer quotes a cell for the quotes in it, or else it quotes every text.
    is_by_a_writer = '""' in text or all('"' in "".join(row.cells) for row in plain)
    return quoted if is_by_a_writer else plain


def _csv_rows(path: str, text: str) -> list[Row]:
    """Spreadsheets in many countries put semicolons between cells."""
    header = re.sub(_QUOTED, "", text.lstrip().partition("\n")[0])
    return _quoted_rows(path, text, max(",;\t", key=header.count))


def _quoted_rows(path: str, text: str, delimiter: str) -> list[Row]:
    csv.field_size_limit(MAX_BYTES - 1)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows += [Row(line, cells)] if cells else []
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote does not close its cell: {error}") from None
    return rows


def _json_rows(path: str, text: str) -> list[Row]:
    objects = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                objects[number] = json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise InputError(f"{path}, line {number}: not valid JSON: {reason}") from None
            if not isinstance(objects[number], dict):
                raise InputError(f"{path}, line {number}: each line must be a JSON object")
    keys = list({key: None for each in objects.values() for key in each})
    rows = [Row(n, [_cell(each.get(key, ABSENT)) for key in keys]) for n, each in objects.items()]
    return [Row(rows[0].line, keys), *rows] if rows else []


def _cell(value: Any) -> str:
    if value is ABSENT:
        return ABSENT
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
    return "" if value is None else json.dumps(value)


def _with_blank_lines(rows: list[Row]) -> list[Row]:
    """In a table of one column, a blank line between rows is an empty cell."""
    blanks = [
        Row(line, [""])
        for above, below in itertools.pairwise(rows)
        for line in range(above.line + above.cells[0].count("\n") + 1, below.line)
    ]
    return sorted(rows + blanks)


def _filled(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if any(cell.strip() for cell in row.cells)]


def _first_ragged(rows: Sequence[Row]) -> Row | None:
    rows = _filled(rows)
    return next((row for row in rows if len(row.cells) != len(rows[0].cells)), None)
