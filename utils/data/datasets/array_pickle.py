"""Reads pickles of plain containers and NumPy arrays, and runs no code that a file names."""

import io
import pickle
import re
from typing import Any

import numpy as np

from official.utils import files


class _DType:
    """Stands in for numpy.dtype, so that a file cannot build one that holds objects."""

    def __init__(self, code: str | bytes, *_: Any) -> None:
        self.code = _text(code)
        if not re.fullmatch(r"[biuf][1248]", self.code):
            raise pickle.UnpicklingError(f"arrays of type {self.code} are not allowed")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[1] in (">", b">"):
            self.code = ">" + self.code


class _Array:
    """Stands in for numpy.ndarray while its state is read."""

    def __init__(self, *_: Any) -> None:
        self.value = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, content = state
        self.value = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(content: bytes, dtype: _DType, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(content, dtype.code).reshape(shape, order=order)


_ALLOWED = {
    ("numpy", "dtype"): _DType,
    ("numpy", "ndarray"): _Array,
    ("numpy", "_reconstruct"): _Array,
    ("numpy", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),  # bytes under protocol 2
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if stand_in := _ALLOWED.get((module.partition(".")[0], name)):
            return stand_in
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")


def load_dict(content: bytes, source: str) -> dict[str, Any]:
    """Returns a dict that Python 2 or 3 has pickled, with its keys as strings."""
    # pickle documents no closed set of errors for bad input.
    with files.as_input_error(f"{source}: not a pickled dict of arrays", Exception):
        loaded = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {_text(k): v.value if isinstance(v, _Array) else v for k, v in loaded.items()}


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
