"""Reads the objects of a JSON or JSON Lines file, holding only one of them at a time."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import ijson

from official.utils.data.text import text_files
from official.utils.errors import InputError, first_line

FORMATS = (".jsonl", ".ndjson", ".json")

_MAX_DEPTH = 100
_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


class _Event(NamedTuple):
    line: int
    kind: str
    value: Any


def objects(path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object after the line that it starts in.

    The objects may follow each other, or be in a list, which may be under the key `data`.
    """
    start = next((text.strip() for _, text in text_files.pieces(path) if text.strip()), "")
    is_by_line = text_files.format_of(path) in (".jsonl", ".ndjson") and start[:1] != "["
    for line, value in _line_values(path) if is_by_line else _values(path) if start else ():
        if not isinstance(value, dict):
            raise InputError(f"{path}, line {line}: each row must be a JSON object")
        yield line, value


def _line_values(path: str) -> Iterator[tuple[int, Any]]:
    for number, line in text_files.lines(path):
        try:
            yield from [(number, json.loads(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise InputError(f"{path}, line {number}: not valid JSON: {reason}") from None


def _values(path: str) -> Iterator[tuple[int, Any]]:
    events = _events(path)

    def until(end: str) -> Iterator[_Event]:
        return itertools.takewhile(lambda event: event.kind != end, events)

    def value_from(first: _Event) -> Any:
        builder, depth = ijson.ObjectBuilder(), 0
        for line, kind, value in itertools.chain([first], events):
            builder.event(kind, value)
            if not (depth := depth + _STEPS.get(kind, 0)):
                return builder.value
            if depth > _MAX_DEPTH:
                raise InputError(f"{path}, line {line}: not valid JSON: it is nested too deeply")

    for top in events:
        if top.kind != "start_map":
            items = until("end_array") if top.kind == "start_array" else [top]
            yield from ((item.line, value_from(item)) for item in items)
            continue
        fields, has_rows = {}, False
        for key in until("end_map"):
            if (first := next(events)).kind == "start_array" and key.value == "data":
                has_rows = True
                yield from ((item.line, value_from(item)) for item in until("end_array"))
            else:
                fields[key.value] = value_from(first)
        if not has_rows:
            yield top.line, fields


def _events(path: str) -> Iterator[_Event]:
    """The parser is fed a line at a time, since it does not count lines itself."""
    found, line = ijson.sendable_list(), 1
    parser = ijson.basic_parse_coro(found, multiple_values=True, use_float=True)
    try:
        for line, piece in text_files.pieces(path):
            parser.send(piece.encode())
            yield from (_Event(line, *each) for each in found)
            found.clear()
        parser.close()
        yield from (_Event(line, *each) for each in found)
    except (ijson.JSONError, UnicodeError) as error:
        raise InputError(f"{path}, line {line}: not valid JSON: {first_line(error)}") from None
