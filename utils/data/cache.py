"""Arrays that are slow to compute from a dataset, kept in $XDG_CACHE_HOME/reference-zoo."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

_log = logging.getLogger(__name__)


def array(key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """The cache may be deleted at any time, and failing to write it only costs time."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "reference-zoo")
    path = folder / f"{key}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.asarray(np.load(path))
    values = compute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            np.save(file, values)
        os.replace(file.name, path)
    except OSError as error:
        _log.warning("cannot cache in %s: %s", folder, error)
    return values
