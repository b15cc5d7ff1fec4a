"""BERT's encoder, its layers and its heads.

Every network takes a dict of `input_ids`, `input_mask` and `segment_ids`, each [batch, length].
The last two are optional, and may have transformers' names, `attention_mask` and `token_type_ids`.

To save time, a classifier's last layer computes only [CLS].
"""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from official.models.bert.config import BertConfig
from official.models.saving import SavedByArguments
from official.models.transformer import MASKED, Linear, Packing, attend, require_keys

Features = Mapping[str, Any]

TOKEN_INPUTS = ("input_ids", "input_mask", "segment_ids")
_OUR_NAMES = {"attention_mask": "input_mask", "token_type_ids": "segment_ids"}


def token_inputs(features: Features) -> dict[str, Any]:
    """The TOKEN_INPUTS among some features. The default is one segment with no padding."""
    ids = features["input_ids"]
    tokens = {"input_ids": ids, "input_mask": tf.ones_like(ids), "segment_ids": tf.zeros_like(ids)}
    for theirs, ours in _OUR_NAMES.items():
        if theirs in features and ours in features:
            raise ValueError(f"{ours} and {theirs} are two names of one input; give only one")
        tokens[ours] = features.get(ours, features.get(theirs, tokens[ours]))
        if not tf.TensorShape(shape := tokens[ours].shape).is_compatible_with(ids.shape):
            raise ValueError(f"{ours} has the shape {shape}, but input_ids has {ids.shape}")
    return tokens


class _Network(SavedByArguments, keras.Model):
    """The encoder, or a network that has one."""

    other_inputs: tuple[str, ...] = ()

    def __call__(self, features: Features, *arguments: Any, **options: Any) -> Any:
        """Takes any mapping, such as the output of a tokenizer of transformers."""
        require_keys(features, ["input_ids"], [*TOKEN_INPUTS, *_OUR_NAMES, *self.other_inputs])
        return super().__call__(dict(features), *arguments, **options)

    def hidden_states(self, features: Features, training: bool = False) -> list[tf.Tensor]:
        """Returns the embeddings and then each layer's output, all [batch, length, hidden]."""
        encoder: Any = getattr(self, "encoder", self)
        return encoder(features, training=training, every_layer=True)["hidden_states"]


@keras.saving.register_keras_serializable(package="official")
class BertEncoder(_Network):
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
        self,
        features: Features,
        training: bool = False,
        pooled_only: bool = False,
        every_layer: bool = False,
    ) -> dict[str, Any]:
        """Encodes a batch. With `pooled_only`, the last layer computes only the first token."""
        features = token_inputs(features)
        # With int32 indices, a GPU would leave part of a gather's gradient to the host.
        ids = tf.cast(features["input_ids"], tf.int64)
        if (ids.shape[1] or 0) > (positions := self.config.max_length):
            raise ValueError(
                f"input_ids has {ids.shape[1]} tokens; the model has {positions} positions"
            )
        segments = tf.cast(features["segment_ids"], tf.int64)
        packing = Packing(features["input_mask"], skip_padding=self.skip_padding)
        states = [tokens := self.embeddings(ids, segments, packing=packing, training=training)]
        for block in self.blocks:
            first_only = pooled_only and block is self.blocks[-1]
            tokens = block(tokens, packing=packing, first_only=first_only, training=training)
            states.append(tokens)
        if every_layer:
            return {"hidden_states": [packing.unpack(each) for each in states]}
        if pooled_only:
            return {"pooled_output": self.pooler(tokens)}
        sequence = packing.unpack(tokens)
        pooled = {"pooled_output": self.pooler(sequence[:, 0])} if self.pooler else {}
        return {"sequence_output": sequence} | pooled

    def mean_of_tokens(self, features: Features, training: bool = False) -> tf.Tensor:
        """The mean of the last layer over a text's tokens, as sentence-transformers takes it."""
        sequence = self(features, training=training)["sequence_output"]
        mask = tf.cast(token_inputs(features)["input_mask"], sequence.dtype)[..., None]
        return tf.reduce_sum(sequence * mask, 1) / tf.maximum(tf.reduce_sum(mask, 1), 1)


@keras.saving.register_keras_serializable(package="official")
class BertClassifier(_Network):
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
class BertTagger(_Network):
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
class BertSpanLabeler(_Network):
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
        is_token = tf.cast(token_inputs(features)["input_mask"], tf.bool)
        logits = tf.where(is_token[..., None], logits, MASKED)
        return logits[..., 0], logits[..., 1]


@keras.saving.register_keras_serializable(package="official")
class BertPretrainer(_Network):
    """Returns logits for the masked words, and for whether the second segment is random.

    The masked words are those at the feature `masked_lm_positions`.
    """

    other_inputs = ("masked_lm_positions",)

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
        outputs = self.encoder(token_inputs(features), training=training)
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
