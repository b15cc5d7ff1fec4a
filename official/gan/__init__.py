"""Generative adversarial networks."""

from official import _quiet_import  # noqa: F401
