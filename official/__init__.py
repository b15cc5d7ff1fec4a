"""Reference models for TensorFlow and Keras 3, on one training driver."""

import importlib
import os
import sys
import time
from typing import Any

__version__ = "0.2.0"

_IMPORTED_AT = time.monotonic()  # where a main's clock starts

# The name after `python -m`. While Python imports that module's packages, sys.argv starts with -m.
_MAIN_MODULE = sys.orig_argv[-len(sys.argv)].removeprefix("-m") if sys.argv[:1] == ["-m"] else ""


def _is_own_program() -> bool:
    """Whether Python was started on one of our mains or commands, and not on a user's program."""
    if _MAIN_MODULE == "official":
        return sys.argv[1:2] != ["legacy"]  # which runs a user's program
    script = os.path.realpath(sys.argv[0]) if sys.argv else ""
    is_in_package = script.startswith(os.path.dirname(os.path.realpath(__file__)) + os.sep)
    return _MAIN_MODULE.startswith("official.") or (is_in_package and script.endswith(".py"))


_DEFAULTED_VARIABLES: dict[str, str] = {}


def _set_defaults(**variables: str) -> None:
    """TensorFlow reads these once, as it loads. A value that is already set wins."""
    _DEFAULTED_VARIABLES.update({k: v for k, v in variables.items() if k not in os.environ})
    os.environ.update(_DEFAULTED_VARIABLES)


_set_defaults(  # none of which changes a result
    TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE="0",  # otherwise some kernels are built at each step
    TF_FORCE_GPU_ALLOW_GROWTH="true",  # otherwise a process takes nearly all GPU memory
    TF_CPP_MIN_LOG_LEVEL="3",  # lower levels still print at start-up
)
# oneDNN is off on many x86 processors. It has wrong gradients, which only our step avoids.
# It is left on its thread pool: on the calling thread, ResNet-20 is a tenth slower.
if _is_own_program():
    _set_defaults(TF_ENABLE_ONEDNN_OPTS="1")

_ON_FIRST_USE = {"load": "official.utils.loaded.opening"}
"""The names whose modules load TensorFlow, which `import official` must not."""


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'official' has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
