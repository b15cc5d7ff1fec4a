"""Settings, and the flags and files that set them."""

from official._moves import moved_attributes

__getattr__ = moved_attributes(__name__)
