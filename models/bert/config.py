"""BERT's sizes, read from the config of google-research/bert or of transformers."""

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import tensorflow as tf

_HUGGING_FACE_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
VARIANTS = ("bert", "distilbert", "roberta", "xlm-roberta")
DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "classifier_dropout": "seq_classif_dropout",
}
"""What DistilBERT's config.json calls the fields of a BertConfig."""
_FIXED_KEYS: dict[str, Any] = {"position_embedding_type": "absolute", "is_decoder": False}
_OPTIONAL_KEYS = ("layer_norm_eps", "approximate_gelu", "variant", "classifier_dropout")
_UNRELATED_KEYS = re.compile(
    r"_.*|(pooler|output|use|tie|num_labels|id2|label2|task|torch|transformers|return).*|dtype"
    r"|.*_token_ids?|architectures|directionality|finetuning_task|gradient_checkpointing"
    r"|problem_type|pruned_heads|qa_dropout|sinusoidal_pos_embds|classifier_dropout_prob"
)
"""The usual keys of google-research/bert and of transformers that change nothing in our model."""


@dataclass(frozen=True)
class BertConfig:
    """BERT's sizes: the fields and defaults of google-research/bert's config, and a few more."""

    vocab_size: int
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 16
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    approximate_gelu: bool = True
    """Whether `gelu` is the original's tanh form. A Hugging Face config means the exact one."""
    variant: str = "bert"
    """One of VARIANTS. DistilBERT has no segments, and a ReLU in its pooler. RoBERTa, and its
    multilingual twin, have one segment, and leave their first two positions unused."""
    classifier_dropout: float | None = None
    """The dropout before the last layer, if it is not `hidden_dropout_prob`."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int and not (type(value) is int and 0 < value <= 2**22):
                raise ValueError(f"{field.name} must be a count up to {2**22:,}; got {value!r}")
            if field.type is float and not (type(value) in (int, float) and 0 <= value < 1):
                raise ValueError(f"{field.name} must be from 0 to under 1; got {value!r}")
        _require_variant(self.variant)
        if self.hidden_act not in ("gelu", "relu", "tanh", "linear"):
            raise ValueError(f"hidden_act {self.hidden_act!r} is not gelu, relu, tanh or linear")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Builds a config from a parsed JSON file. A key that looks misspelt is a ValueError."""
        if not isinstance(values, Mapping):
            raise ValueError("a BERT config is a JSON object")
        variant, fixed = values.get("model_type", values.get("variant", "bert")), dict(_FIXED_KEYS)
        _require_variant(variant)
        _require_known_keys(values, DISTILBERT_KEYS if variant == "distilbert" else {})
        if "vocab_size" not in values:
            raise ValueError("a BERT config needs a vocab_size")
        if variant == "distilbert":
            values = {**values, **{k: values[v] for k, v in DISTILBERT_KEYS.items() if v in values}}
        elif variant in ("roberta", "xlm-roberta"):
            fixed["pad_token_id"] = 1  # from which RoBERTa's positions count
        for key, expected in fixed.items():
            if values.get(key, expected) != expected:
                raise ValueError(f"{key} is {values[key]!r}; only {expected!r} is supported")
        own: dict[str, Any] = {
            each.name: values[each.name] for each in dataclasses.fields(cls) if each.name in values
        }
        if own.get("hidden_act") in _HUGGING_FACE_TANH_GELUS:
            own["hidden_act"] = "gelu"
        elif "model_type" in values:
            own = {"type_vocab_size": 2} | own | {"approximate_gelu": False}
        return cls(**own | {"variant": variant})

    @property
    def first_position(self) -> int:
        return 2 if self.variant.endswith("roberta") else 0

    @property
    def max_length(self) -> int:
        """The most tokens that a sequence can have."""
        return self.max_position_embeddings - self.first_position

    @property
    def head_dropout(self) -> float:
        rate = self.classifier_dropout
        return self.hidden_dropout_prob if rate is None else rate

    @classmethod
    def from_json_file(cls, json_file: str | os.PathLike[str]) -> Self:
        """Reads the original's bert_config.json, or a Hugging Face config.json."""
        with tf.io.gfile.GFile(json_file, "rb") as file:
            return cls.from_dict(json.loads(file.read()))

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"


def _require_variant(name: Any) -> None:
    if name not in VARIANTS:
        raise ValueError(f"model_type is {name!r}, and none of {', '.join(VARIANTS)}")


def _require_known_keys(values: Mapping[str, Any], synonyms: Mapping[str, str]) -> None:
    """Refuses a key that may have been meant for a field, which would then keep another value.

    Published configs have extra keys of all kinds, but they also state every size. So an unknown
    key is accepted only beside all of those, and only if it does not resemble a key that is read.
    """
    fields = [each.name for each in dataclasses.fields(BertConfig)]
    read = [*fields, *synonyms.values(), *_FIXED_KEYS, "model_type"]
    optional = (*_OPTIONAL_KEYS, *(["type_vocab_size"] if synonyms else []))  # DistilBERT has none
    absent = [key for key in read if key not in values]
    unstated = [key for key in fields if key not in optional]
    unstated = [key for key in unstated if {key, synonyms.get(key)}.isdisjoint(values)]
    for key in map(str, values):
        if key in read or _UNRELATED_KEYS.fullmatch(key):
            continue
        similar = partial(difflib.get_close_matches, key.lower(), n=1)
        if meant := similar(absent, cutoff=0.8) or similar(read, cutoff=0.9):
            raise ValueError(f"unknown key {key!r}; did you mean {meant[0]!r}?")
        if unstated:
            raise ValueError(f"unknown key {key!r}; remove it, or give {', '.join(unstated)}")
