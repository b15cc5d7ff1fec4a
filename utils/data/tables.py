"""Reads a table's rows as text, whatever its format, and writes rows as .tsv or .csv."""

import csv
import io
import itertools
import json
import logging
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from official.utils import files
from official.utils.data.text import json_stream, text_files
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

_TEXT_FORMATS = (".tsv", ".csv", *json_stream.FORMATS)
EXTENSIONS = (*_TEXT_FORMATS, ".xlsx", ".parquet", *(f"{each}.gz" for each in _TEXT_FORMATS))
"""The endings of files that are surely tables. Any other, such as .txt, is read like .tsv."""
NAMED = (*json_stream.FORMATS, ".parquet")
"""The formats that name their columns themselves, and so always give a header."""

_ROWS_SEARCHED = 30
"""How far down a header may be."""
_NO_DELIMITER = "\x1f"
_FORMULA = re.compile(
    r"\s*(?![+-]\d*\.?\d+(?:[eE][+-]?\d+)?\Z)[=+@\-\uff1d\uff0b\uff20\uff0d].", re.S
)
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


def read(path: str, names: Collection[str] = (), *, keep_empty: bool = False) -> list[Row]:
    """Returns every row, the header included. All have the same number of cells.

    The keys of JSON objects make a header, and a value that is not text is given as JSON.

    Args:
        path: a file that ends in one of `EXTENSIONS`, or any text with tabs between its cells.
        names: names that the header may have. They tell it from a title above it, which is dropped.
        keep_empty: whether to keep the empty rows within the table.
    """
    return list(stream(path, names, keep_empty=keep_empty))


def stream(path: str, names: Collection[str] = (), *, keep_empty: bool = False) -> Iterator[Row]:
    """Yields the rows of `read` one at a time, so that the file is never in memory."""
    parse = _PARSERS.get(text_files.format_of(path), _text_rows)
    parsed, leading = parse(path, names), []
    for first in parsed:
        if _is_filled(first):
            break
        leading += [first] if keep_empty and len(first.cells) == 1 else []
    else:
        raise InputError(f"{path}: holds no rows")
    rows = _as_wide_as(first, parsed, path)
    if not keep_empty:
        yield from filter(_is_filled, rows)
    elif text_files.format_of(path) in NAMED:
        yield from rows
    elif len(first.cells) == 1:
        yield from _with_blank_lines(itertools.chain(leading, rows))
    else:
        yield from _without_empty_end(rows)


def column(path: str, header: Row, names: Sequence[str], flag: str) -> int:
    """Returns the place of the first of `names` that the header has, as `has_column` finds it.

    If it has none, or has that name twice, the error tells the user to choose with --`flag`.
    """
    name = next((each for each in names if has_column(header, [each])), names[0])
    places = [at for at, cell in enumerate(header.cells) if _plain(cell) == _plain(name)]
    places = [at for at in places if header.cells[at].strip().lower() == name.lower()] or places
    if len(places) != 1:
        fault = f"{len(places)} columns are named" if places else "there is no column"
        raise InputError(
            f"{path}, line {header.line}: {fault} {name!r}. The columns are: "
            f"{', '.join(header.cells):.200}. Name the one to use with --{flag}"
        )
    return places[0]


def has_column(header: Row, names: Iterable[str]) -> bool:
    """Whether a row has any of the names, apart from case, spaces, hyphens and underscores."""
    return not {*map(_plain, names)}.isdisjoint(map(_plain, header.cells))


def has_tabbed_header(path: str, names: Collection[str]) -> bool:
    """Whether a text file has a header with tabs in it, and with some of the names."""
    start = _text_start(path, "\t", names)
    return bool(start.names_found) and start.width > 1


def to_csv(rows: Iterable[Iterable[Any]]) -> str:
    """Like `to_tsv`, with commas."""
    return to_tsv(rows, delimiter=",")


def to_tsv(rows: Iterable[Iterable[Any]], delimiter: str = "\t") -> str:
    """Returns the rows as text, with an apostrophe before a cell that would run as a formula.

    A signed number, such as -1, runs nothing and stays as it is.
    """
    lines = []
    for row in rows:
        # The writer quotes only those line breaks that its own line ending has, so that has both.
        writer = csv.writer(line := io.StringIO(), delimiter=delimiter, lineterminator="\r\n")
        writer.writerow(f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row)
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def _plain(name: str) -> str:
    return re.sub(r"[\s\ufeff_-]", "", name).casefold()


class _Start(NamedTuple):
    """Where a table starts, in one way of reading its file."""

    names_found: int
    width: int
    line: int
    """That of the header if there is a title above it, and else 0."""

    @property
    def fit(self) -> tuple[int, ...]:
        return self.names_found, -self.line, self.width


def _start(rows: Iterable[Row], names: Collection[str]) -> _Start:
    """The header is the row with the most of `names`, or else the first row.

    One name alone may be a cell of data, so such a row must also be fuller than all above it.
    """
    best, fullest = _Start(0, 0, 0), 0
    for row in filter(_is_filled, itertools.islice(rows, _ROWS_SEARCHED)):
        found = len({*map(_plain, names)} & {*map(_plain, row.cells)})
        filled = sum(bool(cell.strip()) for cell in row.cells)
        if not fullest or (found > best.names_found and (found > 1 or filled > fullest)):
            best = _Start(found, len(row.cells), row.line if fullest else 0)
        fullest = max(fullest, filled)
    return best


def _text_start(path: str, delimiter: str, names: Collection[str]) -> _Start:
    top = itertools.islice(_lines(path, 0), _ROWS_SEARCHED)
    return _start(_quoted_rows(path, top, delimiter, strict=False), names)


def _lines(path: str, start: int) -> Iterator[tuple[int, str]]:
    """The numbered lines from `start` on, without the line that tells Excel the separator."""
    for number, line in text_files.lines(path):
        if number >= start and not (number == 1 and re.fullmatch(r"sep=[,;\t]", line)):
            yield number, line


def _text_rows(path: str, names: Collection[str]) -> Iterator[Row]:
    """The header shows the separator, which depends on the country. One column needs none."""
    starts = {each: _text_start(path, each, names) for each in (_NO_DELIMITER, *",;\t")}
    delimiter = max(starts, key=lambda each: starts[each].fit)
    is_csv = text_files.format_of(path) == ".csv"
    if not is_csv and starts[delimiter].names_found <= starts["\t"].names_found:
        delimiter = "\t"
    start = starts[delimiter].line
    if is_csv or delimiter != "\t" or _is_quoted(path, start):
        return _quoted_rows(path, _lines(path, start), delimiter)
    return _plain_rows(path, start)


def _plain_rows(path: str, start: int) -> Iterator[Row]:
    return (Row(n, line.split("\t")) for n, line in _lines(path, start) if line.strip(" "))


def _is_quoted(path: str, start: int) -> bool:
    """Whether a .tsv file quotes as in CSV. Spreadsheets and pandas do; GLUE has lone quotes."""
    has_quotes = has_doubled = is_open = False
    all_have_quotes, first_open = True, 0
    for number, line in _lines(path, start):
        if '"' not in line:
            all_have_quotes = all_have_quotes and not line.strip(" ")
            continue
        if not (match := _QUOTED_LINE.fullmatch('"' + line if is_open else line)):
            return False
        has_quotes, has_doubled = True, has_doubled or '""' in line
        is_open = match["open"] is not None
        first_open = first_open or number * is_open
    if is_open or not has_quotes or _is_ragged(_quoted_rows(path, _lines(path, start), "\t")):
        return False
    if _is_ragged(_plain_rows(path, start)):  # so a quoted cell holds a tab or a line break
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


def _quoted_rows(
    path: str, lines: Iterable[tuple[int, str]], delimiter: str, strict: bool = True
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_LINE_LENGTH))
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line + "\n"

    skips = delimiter != "\t"
    try:
        for cells in csv.reader(
            texts(), delimiter=delimiter, skipinitialspace=skips, strict=strict
        ):
            if cells:
                yield Row(numbers[0], cells)
            numbers.clear()
    except csv.Error as error:
        place = f"{path}, line {numbers[0]}"
        raise InputError(f"{place}: a quote does not close its cell: {error}") from None


def _json_rows(path: str, names: Collection[str]) -> Iterator[Row]:
    keys = list({key: None for _, each in json_stream.objects(path) for key in each})
    for count, (line, each) in enumerate(json_stream.objects(path)):
        if not count:
            if each and all(isinstance(value, dict) and "0" in value for value in each.values()):
                raise InputError(f"{path}: holds columns, not rows; save it with orient='records'")
            yield Row(line, keys)
        yield Row(line, [_cell(each.get(key, ABSENT)) for key in keys])


def _xlsx_rows(path: str, names: Collection[str]) -> Iterator[Row]:
    """Reads the first sheet with the most of `names`. A formula gives its stored result."""
    import openpyxl  # slow to import
    from openpyxl.utils.escape import unescape

    def rows_of(sheet: Any) -> Iterator[Row]:
        sheet.reset_dimensions()  # which some programs store wrongly
        for line, cells in _typed_rows(path, sheet.iter_rows(values_only=True)):
            yield Row(line, [*map(unescape, cells)])

    with text_files.opened(path) as file, _as_damage(path):
        text_files.require_size(path, sum(e.file_size for e in zipfile.ZipFile(file).infolist()))
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        starts = {sheet: _start(rows_of(sheet), names) for sheet in book.worksheets}
        sheet = max(starts, key=lambda each: (starts[each].names_found, starts[each].width > 0))
        if sum(start.width > 0 for start in starts.values()) > 1:
            _log.warning("%s has several sheets, and only %r is read", path, sheet.title)
        _, width, start = starts[sheet]
        for line, cells in rows_of(sheet):
            if line >= start:
                yield Row(line, (cells + [""] * width)[:width])


def _parquet_rows(path: str, names: Collection[str]) -> Iterator[Row]:
    from pyarrow import parquet  # slow to import

    with text_files.opened(path) as file, _as_damage(path):
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        text_files.require_size(path, sum(group.total_byte_size for group in groups))
        batches = table.iter_batches(batch_size=64, use_threads=False)
        rows = (row.values() for batch in batches for row in batch.to_pylist())
        yield from _typed_rows(path, itertools.chain([table.schema_arrow.names], rows))


_PARSERS = {".xlsx": _xlsx_rows, ".parquet": _parquet_rows}
_PARSERS |= dict.fromkeys(json_stream.FORMATS, _json_rows)


def _as_damage(path: str) -> Any:
    """The libraries raise errors of many kinds for a damaged file."""
    return files.as_input_error(
        f"{path}: cannot be read as {text_files.format_of(path)}", Exception
    )


def _typed_rows(path: str, rows: Iterable[Iterable[Any]]) -> Iterator[Row]:
    """Counts the text as it comes, since these formats store a repeated text only once."""
    size = 0
    for line, values in enumerate(rows, 1):
        cells = [*map(_cell, values)]
        text_files.require_size(path, size := size + sum(map(len, cells)))
        yield Row(line, cells)


def _cell(value: Any) -> str:
    if value is ABSENT:
        return ABSENT
    if isinstance(value, bool | float | list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    # JSON can hold half a surrogate pair, which no tokenizer takes.
    return "" if value is None else str(value).encode(errors="replace").decode()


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
