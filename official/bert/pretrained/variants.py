"""BERT's relatives as transformers describes them: their classes, configs and names on the hub."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from official.models.bert.config import DISTILBERT_KEYS, BertConfig

TESTED = (
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
)
"""The encoders whose outputs benchmarks/text_parity.py compares with transformers'."""

_CLASSES = {
    "bert": "Bert",
    "distilbert": "DistilBert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
_PROBLEMS = {
    "classification": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
# The hub has moved its oldest models under an owner, and people still type them without one.
_OWNERS = {
    r"bert-(base|large)-[a-z-]+": "google-bert",
    r"distil(ro)?berta?-base[a-z\d-]*": "distilbert",
    r"(xlm-)?roberta-(base|large)[a-z\d-]*": "FacebookAI",
}


def with_owner(name: str) -> str | None:
    """The hub's full name for one of its oldest models, or None for any other name."""
    found = (owner for old, owner in _OWNERS.items() if re.fullmatch(rf"{old}(@.+)?", name))
    return next((f"{owner}/{name}" for owner in found), None)


def tokenizer_class(config: BertConfig) -> str:
    return f"{_CLASSES[config.variant]}Tokenizer"


def problem_of(config: Mapping[str, Any]) -> str:
    """What the `classifier` of a transformers model is for: a problem_type, or another task."""
    architecture = str((config.get("architectures") or [""])[0])
    if architecture.endswith("ForTokenClassification"):
        return "tagging"
    if architecture.endswith("ForMultipleChoice"):
        return "multiple choice"
    usual = "regression" if len(config.get("id2label") or ()) == 1 else "classification"
    return next((k for k, v in _PROBLEMS.items() if v == config.get("problem_type")), usual)


def to_transformers(
    config: BertConfig, head: str, label_names: Sequence[str], problem_type: str | None
) -> dict[str, Any]:
    """The content of config.json. `head` ends the class's name, as `ForQuestionAnswering` does."""
    values = config.to_dict()
    variant = values.pop("variant")
    if values.pop("approximate_gelu") and config.hidden_act == "gelu":
        values["hidden_act"] = "gelu_pytorch_tanh"
    if variant == "distilbert":
        values["classifier_dropout"] = config.head_dropout
        values = {DISTILBERT_KEYS.get(name, name): value for name, value in values.items()}
    values |= {"model_type": variant, "architectures": [_CLASSES[variant] + head]}
    if label_names:
        values["id2label"] = dict(enumerate(label_names))
        values["label2id"] = {name: number for number, name in enumerate(label_names)}
    return values | ({"problem_type": _PROBLEMS[problem_type]} if problem_type in _PROBLEMS else {})
