import official

official._set_defaults(TF_ENABLE_ONEDNN_OPTS="1")  # as in a main

from official import _quiet_import  # noqa: E402, F401  # before anything loads TensorFlow
