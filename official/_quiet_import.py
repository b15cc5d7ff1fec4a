"""Imports TensorFlow without its oneDNN banner and, for our own mains, faster.

The banner is written to standard error from C++, before TF_CPP_MIN_LOG_LEVEL takes effect.
Anything else that is written during the import is passed on.
"""

import gc
import importlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from official import _MAIN_MODULE

_BANNER = re.compile(rb"^.*(absl::InitializeLog\(\)|oneDNN custom operations are on).*\n", re.M)
_MAIN = re.compile(r"official\.\w+\.\w+")
_OPTIONAL = ("matplotlib", "pandas", "scipy", "sklearn")
"""Keras imports these if it can, for features that no main of ours uses."""


@contextmanager
def _without_banner() -> Iterator[None]:
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0":
        yield
        return
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.write(_BANNER.sub(b"", held.read()))


@contextmanager
def _faster_import() -> Iterator[None]:
    """Skips optional imports and garbage collection in our mains and `predict`, and only there."""
    is_finding_module = sys.argv[:1] == ["-m"]  # while Python imports the main's package
    is_predict = _MAIN_MODULE == "official" and sys.argv[1:2] == ["predict"]
    if not (is_predict or (is_finding_module and _MAIN.fullmatch(_MAIN_MODULE))):
        yield
        return
    hidden = [name for name in _OPTIONAL if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()  # imports and tracing make millions of objects, nearly all of which stay
        gc.set_threshold(100_000)
        gc.enable()


if "tensorflow" not in sys.modules:
    with _without_banner(), _faster_import():
        importlib.import_module("tensorflow")
