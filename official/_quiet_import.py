"""Importing this module imports TensorFlow without its oneDNN banner.

The banner is written to standard error from C++, before TF_CPP_MIN_LOG_LEVEL takes effect.
Anything else that is written during the import is passed on.
"""

import importlib
import os
import re
import sys
import tempfile

_BANNER = re.compile(rb"^.*(absl::InitializeLog\(\)|oneDNN custom operations are on).*\n", re.M)

if "tensorflow" not in sys.modules and os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
    with tempfile.TemporaryFile() as _held, open(os.dup(2), "wb") as _stderr:
        os.dup2(_held.fileno(), 2)
        try:
            importlib.import_module("tensorflow")
        finally:
            os.dup2(_stderr.fileno(), 2)
            _held.seek(0)
            _stderr.write(_BANNER.sub(b"", _held.read()))
