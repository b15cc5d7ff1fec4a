"""BERT (Devlin et al., arXiv:1810.04805): the encoder, and its heads.

Every network takes a dict of `input_ids`, `input_mask` and `segment_ids`, each [batch, length].
"""

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import keras
import tensorflow as tf

from official.models.saving import SavedByArguments
from official.models.transformer import MASKED, Linear, Packing, attend

Features = Mapping[str, Any]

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


@keras.saving.register_keras_serializable(package="official")
class BertEncoder(SavedByArguments, keras.Model):
    """Encodes tokens as `sequence_output`, [batch, length, hidden], and `pooled_output`.

    `pooled_output` is [batch, hidden].
    """

    def __init__(
        self, config: BertConfig, *, skip_padding: bool = False, pooler: bool = True
    ) -> None:
        """`skip_padding` saves the work on padding, whose `sequence_output` is then arbitrary."""
        super().__init__(name="encoder")
        self.remember(config=config, skip_padding=skip_padding, pooler=pooler)
        self.config = config
        self.skip_padding = skip_padding
        with keras.name_scope(self.name):
            self.embeddings = _Embeddings(config)
            self.blocks = [Block(config, f"layer{i}") for i in range(config.num_hidden_layers)]
        size, squash = config.hidden_size, tf.nn.relu if config.variant == "distilbert" else tf.tanh
        self.pooler: Any = _dense(config, size, size, "pooler", squash) if pooler else None
        self.built = True

    def call(
        self, features: Features, training: bool = False, pooled_only: bool = False
    ) -> dict[str, tf.Tensor]:
        """Encodes a batch. With `pooled_only`, the last layer computes only the first token."""
        # With int32 indices, a GPU would leave part of a gather's gradient to the host.
        ids = tf.cast(features["input_ids"], tf.int64)
        if (ids.shape[1] or 0) > (positions := self.config.max_length):
            raise ValueError(
                f"input_ids has {ids.shape[1]} tokens; the model has {positions} positions"
            )
        mask = features.get("input_mask", tf.ones_like(ids))
        segments = tf.cast(features.get("segment_ids", tf.zeros_like(ids)), tf.int64)
        packing = Packing(mask, skip_padding=self.skip_padding)
        tokens = self.embeddings(ids, segments, packing=packing, training=training)
        for block in self.blocks:
            first_only = pooled_only and block is self.blocks[-1]
            tokens = block(tokens, packing=packing, first_only=first_only, training=training)
        if pooled_only:
            return {"pooled_output": self.pooler(tokens)}
        sequence = packing.unpack(tokens)
        pooled = {"pooled_output": self.pooler(sequence[:, 0])} if self.pooler else {}
        return {"sequence_output": sequence} | pooled

    def mean_of_tokens(self, features: Features, training: bool = False) -> tf.Tensor:
        """The mean of the last layer over a text's tokens, as sentence-transformers takes it."""
        sequence = self(features, training=training)["sequence_output"]
        mask = features.get("input_mask", tf.ones_like(features["input_ids"]))
        mask = tf.cast(mask, sequence.dtype)[..., None]
        return tf.reduce_sum(sequence * mask, 1) / tf.maximum(tf.reduce_sum(mask, 1), 1)


@keras.saving.register_keras_serializable(package="official")
class BertClassifier(SavedByArguments, keras.Model):
    """Classifies each sequence, and returns float32 logits of shape [batch, labels]."""

    def __init__(self, config: BertConfig, num_labels: int, pooling: str = "cls") -> None:
        """The last layer reads the pooler's output, or with `pooling="mean"` the tokens' mean."""
        super().__init__(name="bert_classifier")
        self.remember(config=config, num_labels=num_labels, pooling=pooling)
        self.encoder = BertEncoder(config, skip_padding=True, pooler=pooling == "cls")
        self.dropout = keras.layers.Dropout(config.head_dropout)
        self.classifier = _dense(config, config.hidden_size, num_labels, "classifier")
        self.built = True

    def call(self, features: Features, training: bool = False) -> tf.Tensor:
        if self.encoder.pooler:
            pooled = self.encoder(features, training=training, pooled_only=True)["pooled_output"]
        else:
            pooled = self.encoder.mean_of_tokens(features, training)
        return tf.cast(self.classifier(self.dropout(pooled, training=training)), tf.float32)


@keras.saving.register_keras_serializable(package="official")
class BertTagger(SavedByArguments, keras.Model):
    """Classifies each token, and returns float32 logits of shape [batch, length, tags]."""

    def __init__(self, config: BertConfig, num_tags: int) -> None:
        super().__init__(name="bert_tagger")
        self.remember(config=config, num_tags=num_tags)
        self.encoder = BertEncoder(config, skip_padding=True, pooler=False)
        self.dropout = keras.layers.Dropout(config.head_dropout)
        self.tagger = _dense(config, config.hidden_size, num_tags, "tagger")
        self.built = True

    def call(self, features: Features, training: bool = False) -> tf.Tensor:
        sequence = self.encoder(features, training=training)["sequence_output"]
        return tf.cast(self.tagger(self.dropout(sequence, training=training)), tf.float32)


@keras.saving.register_keras_serializable(package="official")
class BertSpanLabeler(SavedByArguments, keras.Model):
    """Returns the logits of an answer span's start and of its end, each [batch, length]."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(name="bert_span_labeler")
        self.remember(config=config)
        self.encoder = BertEncoder(config, skip_padding=True, pooler=False)
        self.span = _dense(config, config.hidden_size, 2, "span")
        self.built = True

    def call(self, features: Features, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        sequence = self.encoder(features, training=training)["sequence_output"]
        logits = tf.cast(self.span(sequence), tf.float32)
        # The original lets padding compete, so that its loss depends on the padded length.
        logits = tf.where(tf.cast(features["input_mask"], tf.bool)[..., None], logits, MASKED)
        return logits[..., 0], logits[..., 1]


@keras.saving.register_keras_serializable(package="official")
class BertPretrainer(SavedByArguments, keras.Model):
    """Returns logits for the masked words, and for whether the second segment is random.

    The masked words are those at the feature `masked_lm_positions`.
    """

    def __init__(self, config: BertConfig) -> None:
        super().__init__(name="bert_pretrainer")
        self.remember(config=config)
        size = config.hidden_size
        self.encoder = BertEncoder(config, skip_padding=True)
        with keras.name_scope("masked_lm"):
            self.transform = _dense(config, size, size, "transform", _activation(config))
            self.norm = layer_norm(config, "norm", rank=3)
            self.word_bias = keras.Variable(tf.zeros([config.vocab_size]), name="bias")
        self.next_sentence = _dense(config, size, 2, "next_sentence")
        self.built = True

    def call(self, features: Features, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = self.encoder(features, training=training)
        positions = tf.cast(features["masked_lm_positions"], tf.int64)
        chosen = tf.gather(outputs["sequence_output"], positions, batch_dims=1)
        hidden = self.norm(self.transform(chosen))
        table = tf.cast(self.encoder.embeddings.words, hidden.dtype)
        words = tf.einsum("bph,vh->bpv", hidden, table) + tf.cast(self.word_bias, hidden.dtype)
        is_random = self.next_sentence(outputs["pooled_output"])
        return tf.cast(words, tf.float32), tf.cast(is_random, tf.float32)


class _Embeddings(keras.Layer):
    def __init__(self, config: BertConfig) -> None:
        super().__init__(name="embeddings")
        self.config = config

        def table(name: str, rows: int) -> keras.Variable:
            shape = (rows, config.hidden_size)
            return keras.Variable(_initializer(config), shape, "float32", name=name)

        with keras.name_scope(self.name):
            self.words = table("words", config.vocab_size)
            self.positions = table("positions", config.max_position_embeddings)
            if config.variant != "distilbert":
                self.segments = table("segments", config.type_vocab_size)
            self.norm = layer_norm(config, "norm")
        self.dropout = keras.layers.Dropout(config.hidden_dropout_prob)
        self.built = True

    def call(
        self, ids: tf.Tensor, segments: tf.Tensor, *, packing: Packing, training: bool = False
    ) -> tf.Tensor:
        start = self.config.first_position
        places = tf.cast(tf.range(start, start + tf.shape(ids)[1]), tf.int64)
        tables = [(self.words, ids), (self.positions, tf.broadcast_to(places, tf.shape(ids)))]
        if self.config.variant != "distilbert":
            tables.append((self.segments, segments if self.config.variant == "bert" else 0 * ids))
        # Gathering from the variable itself would make TensorFlow copy it at every later read.
        rows = [tf.gather(tf.identity(table.value), packing.pack(at)) for table, at in tables]
        return self.dropout(self.norm(tf.add_n(rows)), training=training)


class Block(keras.Layer):
    """Self-attention and a feed-forward layer, each with a residual sum and a norm.

    The norm follows the sum, as in BERT, or with `norm_first` starts the branch, as in a ViT.
    With `layer_scale`, each branch ends in a learned factor for each channel, as in DINOv2.
    """

    def __init__(
        self, config: BertConfig, name: str, *, norm_first: bool = False, layer_scale: bool = False
    ) -> None:
        super().__init__(name=name)
        self.norm_first = norm_first
        size, inner = config.hidden_size, config.intermediate_size
        self.heads = config.num_attention_heads
        with keras.name_scope(name):
            self.qkv = _dense(config, size, 3 * size, "qkv")
            self.attention_output = _dense(config, size, size, "attention_output")
            self.attention_norm = layer_norm(config, "attention_norm")
            self.intermediate = _dense(config, size, inner, "intermediate", _activation(config))
            self.output_dense = _dense(config, inner, size, "output")
            self.output_norm = layer_norm(config, "output_norm")
            self.attention_scale, self.output_scale = (
                keras.Variable("ones", (size,), "float32", name=each) if layer_scale else None
                for each in ("attention_scale", "output_scale")
            )
        self.attention_dropout = keras.layers.Dropout(config.attention_probs_dropout_prob)
        self.dropout = keras.layers.Dropout(config.hidden_dropout_prob)
        self.built = True

    def call(
        self, tokens: tf.Tensor, *, packing: Packing, first_only: bool, training: bool = False
    ) -> tf.Tensor:
        branch = self.attention_norm(tokens) if self.norm_first else tokens
        query, key, value = tf.split(packing.unpack(self.qkv(branch)), 3, axis=-1)
        context = attend(
            query[:, :1] if first_only else query,
            key,
            value,
            packing.mask,
            self.heads,
            lambda weights: self.attention_dropout(weights, training=training),
        )
        if first_only:
            tokens, context = packing.unpack(tokens)[:, 0], context[:, 0]
        else:
            context = packing.pack(context)
        branch = _scaled(self.attention_output(context), self.attention_scale)
        tokens += self.dropout(branch, training=training)
        tokens = tokens if self.norm_first else self.attention_norm(tokens)
        branch = self.output_norm(tokens) if self.norm_first else tokens
        branch = _scaled(self.output_dense(self.intermediate(branch)), self.output_scale)
        tokens += self.dropout(branch, training=training)
        return tokens if self.norm_first else self.output_norm(tokens)


def _scaled(tokens: tf.Tensor, scale: keras.Variable | None) -> tf.Tensor:
    return tokens if scale is None else tokens * tf.cast(scale, tokens.dtype)


def _dense(
    config: BertConfig, inputs: int, units: int, name: str, activation: Any = None
) -> keras.Layer:
    layer = Linear(units, activation, kernel_initializer=_initializer(config), name=name)
    layer.build((None, inputs))
    return layer


def layer_norm(config: BertConfig, name: str, rank: int = 2) -> keras.Layer:
    """Returns a built layer norm for tokens of the config's width."""
    layer = keras.layers.LayerNormalization(epsilon=config.layer_norm_eps, name=name)
    layer.build((*[None] * (rank - 1), config.hidden_size))
    return layer


def _initializer(config: BertConfig) -> keras.Initializer:
    return keras.initializers.TruncatedNormal(stddev=config.initializer_range)


def _activation(config: BertConfig) -> Callable[[tf.Tensor], tf.Tensor]:
    if config.hidden_act == "gelu":
        return lambda inputs: tf.nn.gelu(inputs, approximate=config.approximate_gelu)
    return keras.activations.get(config.hidden_act)
