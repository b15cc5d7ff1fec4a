"""Makes one embedding of a text's tokens: their mean, or what sentence-transformers' files say."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from official.bert import tokenization
from official.bert.classifier import windows
from official.bert.pretrained.sources import Source
from official.models.bert import BertEncoder, Features
from official.utils import InputError, files

MODULES, OPTIONS = "modules.json", "sentence_bert_config.json"

_MODES: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "cls": lambda tokens, mask: tokens[:, 0],
    "max": lambda tokens, mask: tf.reduce_max(tf.where(mask > 0, tokens, -1e9), 1),
    "mean": lambda tokens, mask: tf.reduce_sum(tokens * mask, 1) / tf.reduce_sum(mask, 1),
    "mean_sqrt_len_tokens": lambda tokens, mask: (
        tf.reduce_sum(tokens * mask, 1) / tf.sqrt(tf.reduce_sum(mask, 1))
    ),
}
_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}
"""Older files have a key `pooling_mode_FLAG` for each mode."""


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    """Of `_MODES`. Their results are joined."""
    normalize: bool = False
    unsupported: str | None = None
    """What the model's files ask for and this cannot do. Only an embedding is then refused."""

    def __call__(self, encoder: BertEncoder, features: Features, length: int) -> tf.Tensor:
        """The embeddings of a batch. A text of over `length` tokens gets its windows' mean."""
        if self.unsupported:
            raise InputError(f"this model's embeddings need {self.unsupported}, which we lack")

        def of_window(window: Features) -> tf.Tensor:
            outputs = encoder(window, training=False)
            mask = tf.cast(window["input_mask"], tf.float32)[..., None]
            return tf.concat([_MODES[x](outputs["sequence_output"], mask) for x in self.modes], 1)

        size = encoder.config.hidden_size * len(self.modes)
        vectors = windows.pooled(of_window, features, length, size)
        return tf.math.l2_normalize(vectors, 1) if self.normalize else vectors


def of(source: Source) -> Pooling:
    """The pooling that a model's own files describe, or the mean if it has none."""
    if not (path := source.find(MODULES)):
        return Pooling()
    with files.as_input_error(f"{path} is not a list of modules", KeyError, TypeError):
        folders = {str(x["type"]).rpartition(".")[2]: x["path"] for x in files.read_json(path)}
    config = source.json(f"{folders['Pooling']}/config.json") if "Pooling" in folders else {}
    flags = [k.removeprefix("pooling_mode_") for k, v in config.items() if v is True]
    flagged = {_FLAGS.get(each, each) for each in flags} - {"include_prompt"}
    named = config.get("pooling_mode") or [each for each in _MODES if each in flagged]
    modes = (named,) if isinstance(named, str) else tuple(named)
    lacking = [f"a {x} module" for x in folders.keys() - {"Transformer", "Pooling", "Normalize"}]
    lacking += [f"{each} pooling" for each in {*flagged, *modes} - _MODES.keys()]
    if source.json("config_sentence_transformers.json").get("default_prompt_name"):
        lacking.append("a default prompt")
    is_cased = source.json(tokenization.OPTIONS_FILE).get("do_lower_case") is not True
    if is_cased and source.json(OPTIONS).get("do_lower_case"):
        lacking.append("lower-casing before the tokenizer")
    return Pooling(modes or ("mean",), "Normalize" in folders, min(lacking, default=None))
