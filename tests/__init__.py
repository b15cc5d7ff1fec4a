from official import _quiet_import  # noqa: F401  # before anything loads TensorFlow
