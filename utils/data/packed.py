"""Holds millions of rows or numbers in a tenth of the memory that Python objects would take."""

import array
import itertools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy as np

T = TypeVar("T")

_BLOCK = 512


def chunks(items: Iterable[T], size: int = _BLOCK) -> Iterator[list[T]]:
    """Yields lists of `size` items. The last may be shorter."""
    rest = iter(items)
    while chunk := list(itertools.islice(rest, size)):
        yield chunk


class Packed(Sequence[T]):
    """A read-only list that is kept compressed. Reading in order is fast; random access is slow.

    Each item is stored as a tuple of plain values, and `make(*values)` builds it when it is read.
    """

    def __init__(self, rows: Iterable[tuple[Any, ...]], make: Callable[..., T]) -> None:
        self._make, self._length = make, 0
        self._blocks: list[bytes] = []
        self._last: tuple[int, list[tuple[Any, ...]]] = (-1, [])
        for chunk in chunks(rows):
            self._blocks.append(zlib.compress(pickle.dumps(chunk), 1))
            self._length += len(chunk)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        for number in range(len(self._blocks)):
            yield from itertools.starmap(self._make, self._block(number))

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[each] for each in range(self._length)[index]]
        number, place = divmod(range(self._length)[index], _BLOCK)
        return self._make(*self._block(number)[place])

    def _block(self, number: int) -> list[tuple[Any, ...]]:
        last = self._last
        if last[0] != number:
            last = self._last = number, pickle.loads(zlib.decompress(self._blocks[number]))
        return last[1]


class Numbers:
    """A growing list of whole numbers: uint16 while they all fit, and otherwise int32."""

    def __init__(self) -> None:
        self._values = array.array("H")

    def __len__(self) -> int:
        return len(self._values)

    def extend(self, values: list[int]) -> None:
        try:
            self._values.fromlist(values)
        except OverflowError:
            self._values = array.array("i", self._values)
            self._values.fromlist(values)

    def part(self, start: int, stop: int) -> "array.array[int]":
        return self._values[start:stop]

    def finished(self) -> np.ndarray:
        """Returns the numbers without copying them. No more can be added afterwards."""
        return np.asarray(self._values)
