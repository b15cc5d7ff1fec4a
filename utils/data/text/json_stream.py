"""Walks through a JSON or JSON Lines file, holding only a small part of it at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from official.utils import files
from official.utils.errors import InputError, first_line

_MARGIN = 8  # A number that ends closer than this to the buffer's end may be cut short.
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


class JsonStream:
    """A cursor in a JSON file. `value` parses the next value; `items` and `keys` step into it."""

    def __init__(self, path: str) -> None:
        self._path, self._chunks = path, files.text_chunks(path)
        self._text, self._at, self._dropped = "", 0, 0
        self._line, self._counted = 1, 0

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def peek(self) -> str:
        """Returns the next character that is not a space, or "" at the end of the file."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if not self._read_more():
                    self._at = error.pos
                    self._refuse(error.msg.removesuffix(" at"))
            except (ValueError, RecursionError) as error:
                self._refuse(first_line(error))
            else:
                if end + _MARGIN < len(self._text) or not self._read_more():
                    self._at = end
                    return value

    def items(self) -> Iterator[int]:
        """Yields the index of each item of a list. The caller must then read that item."""
        return self._members("[", "]")

    def keys(self) -> Iterator[str]:
        """Yields each key of an object. The caller must then read its value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                self._refuse("Expecting property name enclosed in double quotes")
            key = self.value()
            self._take(":")
            yield key

    def _members(self, opening: str, closing: str) -> Iterator[int]:
        self._take(opening)
        count = 0
        while self.peek() != closing:
            if count:
                self._take(",")
            yield count
            count += 1
        self._take(closing)

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            self._refuse(f"Expecting {mark!r}")
        self._at += 1

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a long value is not parsed over and over."""
        parts, missing = [], len(self._text) - self._at
        for chunk in self._chunks:
            parts.append(chunk)
            if (missing := missing - len(chunk)) < 0:
                break
        if parts:
            self._line, self._dropped = self.line, self._dropped + self._at
            self._text = "".join([self._text[self._at :], *parts])
            self._at = self._counted = 0
        return bool(parts)

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(
            f"{self._path}: not valid JSON: {reason} at line {self.line} "
            f"(character {self._dropped + self._at + 1:,} of the file)"
        ) from None
