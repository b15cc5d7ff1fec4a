"""Reference models for TensorFlow and Keras 3, on one training driver."""

import os
import time

_IMPORTED_AT = time.monotonic()  # where a main's clock starts

# TensorFlow reads these once, as it loads. A value that is already set wins.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # otherwise off on many x86 processors
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # lower levels still print at start-up
