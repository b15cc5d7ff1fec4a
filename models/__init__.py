"""Keras architectures, without data, losses or flags."""

from official import _quiet_import  # noqa: F401
