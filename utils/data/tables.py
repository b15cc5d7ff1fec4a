"""Reads rows of text from .tsv, .csv and .jsonl files, and writes them as .tsv or .csv."""

import csv
import io
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from official.utils import files
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

EXTENSIONS = (".tsv", ".csv", ".jsonl")
MAX_BYTES = 2**31

_QUOTED = r'"(?:[^"]++|"")*+"'
_CELL = rf'(?:{_QUOTED}|[^"\t]*+)'
_QUOTED_LINE = re.compile(rf'(?:{_CELL}\t)*+(?:{_CELL}|(?P<open>"(?:[^"]++|"")*+))')
"""A line whose every quote belongs to a quoted cell. The last cell may go on in the next line."""


class Row(NamedTuple):
    line: int
    cells: list[str]


class _Absent(str):
    """An empty string that `is` can tell apart from other empty strings."""


ABSENT = _Absent()
"""The cell of a key that a JSON object lacks."""


def read(path: str, *, keep_empty: bool = False) -> list[Row]:
    """Returns every row, the header included. All have the same number of cells.

    Empty rows are dropped. With `keep_empty`, only those before and after the table are dropped.
    The keys of a .jsonl file make its header.
    """
    return list(stream(path, keep_empty=keep_empty))


def stream(path: str, *, keep_empty: bool = False) -> Iterator[Row]:
    """Yields the rows of `read` one at a time, so that the file is never in memory."""
    files.size_of(path, limit=MAX_BYTES)
    parse = {"csv": _csv_rows, "jsonl": _json_rows}.get(path.lower().rpartition(".")[2], _tsv_rows)
    parsed, leading = parse(path), []
    for first in parsed:
        if _is_filled(first):
            break
        leading += [first] if keep_empty and len(first.cells) == 1 else []
    else:
        raise InputError(f"{path}: holds no rows")
    rows = _as_wide_as(first, parsed, path)
    if not keep_empty:
        yield from filter(_is_filled, rows)
    elif parse is _json_rows:
        yield from rows
    elif len(first.cells) == 1:
        yield from _with_blank_lines(itertools.chain(leading, rows))
    else:
        yield from _without_empty_end(rows)


def to_csv(rows: Iterable[Iterable[Any]]) -> str:
    """Like `to_tsv`, with commas."""
    return to_tsv(rows, delimiter=",")


def to_tsv(rows: Iterable[Iterable[Any]], delimiter: str = "\t") -> str:
    """Returns the rows as text, with an apostrophe before a cell that would run as a formula.

    A signed number or word, such as -1 or @name, runs nothing and stays as it is.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    for row in rows:
        writer.writerow(f"'{cell}" if _is_formula(str(cell)) else cell for cell in row)
    return buffer.getvalue()


def _is_formula(cell: str) -> bool:
    return bool(re.match(r"\s*[=+@-].", cell) and not re.fullmatch(r"[+@-][\w.-]+", cell))


def _tsv_rows(path: str) -> Iterator[Row]:
    return _quoted_rows(path, "\t") if _is_quoted(path) else _plain_rows(path)


def _plain_rows(path: str) -> Iterator[Row]:
    lines = enumerate(files.lines(path), 1)
    return (Row(number, line.split("\t")) for number, line in lines if line.strip(" "))


def _is_quoted(path: str) -> bool:
    """Whether a .tsv file quotes as in CSV. Spreadsheets and pandas do; GLUE has lone quotes."""
    has_quotes = has_doubled = is_open = False
    all_have_quotes, first_open = True, 0
    for number, line in enumerate(files.lines(path), 1):
        if '"' not in line:
            all_have_quotes = all_have_quotes and not line.strip(" ")
            continue
        if not (match := _QUOTED_LINE.fullmatch('"' + line if is_open else line)):
            return False
        has_quotes, has_doubled = True, has_doubled or '""' in line
        is_open = match["open"] is not None
        first_open = first_open or number * is_open
    if is_open or not has_quotes or _is_ragged(_quoted_rows(path, "\t")):
        return False
    if _is_ragged(_plain_rows(path)):  # so a quoted cell holds a tab or a line break
        return True
    if first_open:
        _log.warning(
            "%s, line %d: a quote may open a cell of several lines, but each line is read as a "
            "row; if that is wrong, save the file as .csv",
            *(path, first_open),
        )
        return False
    # A writer quotes a cell for the quotes in it, or else it quotes every text.
    return has_doubled or all_have_quotes


def _csv_rows(path: str) -> Iterator[Row]:
    """Spreadsheets in many countries put semicolons between cells."""
    header = re.sub(_QUOTED, "", next(filter(str.strip, files.lines(path)), "").lstrip())
    rows = _quoted_rows(path, max(",;\t", key=header.count))
    if re.fullmatch(r"sep=[,;\t]", header):  # the line that tells Excel the separator
        return itertools.islice(rows, 1, None)
    return rows


def _quoted_rows(path: str, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE_LENGTH))
    lines = (line + "\n" for line in files.lines(path))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    line = 1
    try:
        for cells in reader:
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote does not close its cell: {error}") from None


def _json_rows(path: str) -> Iterator[Row]:
    keys = list({key: None for _, each in json_objects(path) for key in each})
    for count, (line, each) in enumerate(json_objects(path)):
        if not count:
            yield Row(line, keys)
        yield Row(line, [_cell(each.get(key, ABSENT)) for key in keys])


def json_objects(path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object of a .jsonl file, after its line number."""
    for number, line in enumerate(files.lines(path), 1):
        if line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise InputError(f"{path}, line {number}: not valid JSON: {reason}") from None
            if not isinstance(value, dict):
                raise InputError(f"{path}, line {number}: each line must be a JSON object")
            yield number, value


def _cell(value: Any) -> str:
    if value is ABSENT:
        return ABSENT
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
    return "" if value is None else json.dumps(value)


def _as_wide_as(first: Row, rest: Iterable[Row], path: str) -> Iterator[Row]:
    """Yields the rows. One of another width than `first` is an error, unless it is empty."""
    yield first
    for row in rest:
        if len(row.cells) == len(first.cells):
            yield row
        elif _is_filled(row):
            raise InputError(
                f"{path}, line {row.line}: {len(row.cells)} columns, but expected "
                f"{len(first.cells)}, as on line {first.line}"
            )


def _with_blank_lines(rows: Iterable[Row]) -> Iterator[Row]:
    """In a table of one column, a blank line between rows is an empty cell."""
    expected = 0
    for row in rows:
        yield from (Row(line, [""]) for line in range(expected or row.line, row.line))
        yield row
        expected = row.line + row.cells[0].count("\n") + 1


def _without_empty_end(rows: Iterable[Row]) -> Iterator[Row]:
    held = []
    for row in rows:
        held.append(row)
        if _is_filled(row):
            yield from held
            held.clear()


def _is_filled(row: Row) -> bool:
    return any(map(str.strip, row.cells))


def _is_ragged(rows: Iterable[Row]) -> bool:
    return len({len(row.cells) for row in rows if _is_filled(row)}) > 1
