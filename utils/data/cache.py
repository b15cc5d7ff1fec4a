"""Caches arrays that are slow to compute from a dataset, in $XDG_CACHE_HOME/reference-zoo.

The cache may be deleted at any time, and failing to write it only costs time.
"""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from official.utils.data.packed import chunks

_log = logging.getLogger(__name__)

Arrays = Mapping[str, np.ndarray]


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "reference-zoo")


def fingerprint(*parts: object) -> str:
    """Returns a cache key for `parts`, which must be serializable as JSON."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def fingerprint_of_rows(rows: Iterable[object]) -> str:
    """Like `fingerprint`, for more rows than should be in memory at once."""
    hasher = hashlib.sha256()
    for chunk in chunks(rows):
        hasher.update(json.dumps(chunk).encode())
    return hasher.hexdigest()[:32]


def array(key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    return arrays(key, lambda: {"values": compute()})["values"]


def arrays(key: str, compute: Callable[[], Arrays]) -> Arrays:
    """Returns the arrays that are cached under `key`, or else computes and caches them."""
    path = folder() / f"{key}.npz"
    faults = (OSError, ValueError, EOFError, zipfile.BadZipFile)
    with contextlib.suppress(*faults), open(path, "rb") as stored:
        return dict(np.load(stored))
    values = compute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            np.savez(file, **values)  # type: ignore[arg-type]
        os.replace(file.name, path)
    except OSError as error:
        _log.warning("cannot cache in %s: %s", path.parent, error)
    return values
