"""QANet: question answering with convolutions and self-attention."""

from official import _quiet_import  # noqa: F401
