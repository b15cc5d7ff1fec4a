"""Reads the text files that people bring: in any usual encoding, and gzipped or not."""

import functools
import gzip
import io
import itertools
import logging
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import chardet

from official.utils import files
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

MAX_BYTES = 2**31
"""The most that a file may hold, or unpack to, unless it is known to be UTF-8."""
MAX_LINE_LENGTH = 2**24

_PIECE = 2**14
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-32", "mac-roman"),
    *("cp874", "cp932", "cp949", "big5", "gb18030", *(f"cp{page}" for page in range(1250, 1259))),
)
"""Unicode, and the code pages in which Excel saves text in each country."""


def format_of(path: str) -> str:
    """Returns a file's extension in lower case, such as `.csv` for `a.CSV.gz`."""
    return "." + path.lower().removesuffix(".gz").rpartition(".")[2]


def require_size(path: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path}: unpacks to more than the limit of {MAX_BYTES:,} bytes")


@contextmanager
def opened(path: str, limit: float = MAX_BYTES) -> Iterator[Any]:
    """Opens a local or remote file to read its bytes, which are unpacked if it ends in .gz."""
    damage = files.as_input_error(f"{path}: cannot be unpacked", OSError, EOFError, zlib.error)
    with io.BufferedReader(_RawFile(path, limit), 2**20) as file, damage:
        yield gzip.GzipFile(fileobj=file) if path.lower().endswith(".gz") else file


def pieces(path: str, length: int = _PIECE, *, is_utf_8: bool = False) -> Iterator[tuple[int, str]]:
    """Yields each line, ending in LF, after its number. A line over `length` comes in pieces.

    With `is_utf_8` the encoding is not guessed, and the file may have any size.
    """
    encoding, number = "utf-8-sig" if is_utf_8 else _encoding(path, files.version_of(path)), 1
    with opened(path, math.inf) as file, io.TextIOWrapper(file, encoding) as text:
        try:
            while piece := text.readline(length):
                yield number, piece
                number += piece.endswith("\n")
        except UnicodeDecodeError as error:
            number += error.object[: error.start].count(b"\n")
            fault = "not UTF-8" if is_utf_8 else f"is not {encoding}, as the lines before it are"
            raise InputError(f"{path}, line {number}: {fault}; save the file as UTF-8") from None


def lines(path: str, *, is_utf_8: bool = False) -> Iterator[tuple[int, str]]:
    """Yields each line, without its ending, after its number."""
    for number, piece in pieces(path, MAX_LINE_LENGTH + 1, is_utf_8=is_utf_8):
        if len(line := piece.removesuffix("\n")) > MAX_LINE_LENGTH:
            raise InputError(f"{path}, line {number}: longer than {MAX_LINE_LENGTH:,} characters")
        yield number, line


@functools.lru_cache
def _encoding(path: str, version: object) -> str:
    """Asks chardet once for each version of a file, after checking the file's unpacked size.

    A file may not fit in memory, so chardet is shown its first lines that are more than ASCII.
    """
    with opened(path) as file:
        file.seek(MAX_BYTES)
        require_size(path, MAX_BYTES + len(file.read(1)))
        file.seek(0)
        telling = itertools.filterfalse(bytes.isascii, iter(lambda: file.readline(2**20), b""))
        sample = bytearray()
        while len(sample) < chardet.DEFAULT_MAX_BYTES and (line := next(telling, b"")):
            sample += line
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    if encoding is None:
        raise InputError(f"{path}: is not text; save it as .csv or .xlsx")
    if not encoding.startswith("utf-8"):
        _log.warning("%s is read as %s; if letters look wrong, save it as UTF-8", path, encoding)
    return encoding


class _RawFile(io.RawIOBase):
    """A file at any path that TensorFlow can read, in the form that libraries expect."""

    def __init__(self, path: str, limit: float) -> None:
        self._path, self._size, self._at = path, files.size_of(path, limit=limit), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = files.read_range(self._path, self._at, len(buffer)) if self._at < self._size else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
