"""Importing this package gives TensorFlow its `tf.estimator` back, for old programs.

    import official.legacy     # before TensorFlow, in a program written for 2.0 to 2.15
    import official.legacy.v1  # the same for 1.x

It is a bridge to the real tensorflow-estimator 2.15, and the rest of `official` never imports it.
"""

import importlib
import importlib.util
import os
import sys

_NEEDED = ("tensorflow_estimator", "tf_keras", "tf_slim")

if _missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
    raise ImportError(
        f"old tf.estimator programs need {', '.join(_missing)}. In a clone of this project, run: "
        "pip install '.[legacy]'"
    )
if "tensorflow" in sys.modules and os.environ.get("TF_USE_LEGACY_KERAS") != "1":
    raise ImportError(
        "import official.legacy before TensorFlow, which has already chosen Keras 3 as tf.keras. "
        "In a notebook, restart the kernel first"
    )
os.environ["TF_USE_LEGACY_KERAS"] = "1"
importlib.import_module("official.legacy._removed").restore()
