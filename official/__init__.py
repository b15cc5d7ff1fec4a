"""Reference models for TensorFlow and Keras 3, on one training driver."""

import os
import time

__version__ = "0.2.0"

_IMPORTED_AT = time.monotonic()  # where a main's clock starts

# TensorFlow reads these once, as it loads. A value that is already set wins.
# oneDNN is left on its thread pool: on the calling thread, ResNet-20 is a tenth slower.
_DEFAULTS = {
    "TF_ENABLE_ONEDNN_OPTS": "1",  # otherwise off on many x86 processors
    "TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE": "0",  # otherwise some kernels are built at each step
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # otherwise a process takes nearly all GPU memory
    "TF_CPP_MIN_LOG_LEVEL": "3",  # lower levels still print at start-up
}
_DEFAULTED_VARIABLES = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
os.environ.update(_DEFAULTED_VARIABLES)
