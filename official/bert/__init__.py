"""BERT: classification, question answering and pretraining."""

from official import _quiet_import  # noqa: F401
from official.bert.pretrained.initial_model import load_pretrained
from official.models.bert import BertConfig

__all__ = ["BertConfig", "load_pretrained"]
