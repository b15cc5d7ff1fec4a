"""QANet (Yu et al., arXiv:1804.09541)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from official.models.saving import SavedByArguments
from official.models.transformer import MASKED, LayerNorm, Linear, attend, require_keys

PADDING, UNKNOWN = 0, 1
"""The word ids of padding and of an unknown word. Character id 0 is padding too."""
CHARACTERS = 1024
INPUTS = ("context_words", "question_words", "context_chars", "question_chars")
_CHARACTER_KERNEL = 5
_PER_ENCODER = ("hidden_size", "num_heads", "ffn_ratio", "layer_dropout", "attention_dropout")

Features = Mapping[str, tf.Tensor]


@dataclass(frozen=True, kw_only=True)
class QANetConfig:
    """The sizes and dropout rates of a QANet. The defaults are the paper's."""

    vocabulary_size: int
    word_dim: int = 300
    frozen_words: bool = False
    """Whether the word vectors are given and stay fixed. UNKNOWN's vector is always learned."""
    char_dim: int = 200
    """The size of a character's embedding. 0 leaves the characters out."""
    highway_layers: int = 2
    hidden_size: int = 128
    num_heads: int = 8
    ffn_ratio: int = 1
    embedding_convs: int = 4
    embedding_kernel_size: int = 7
    model_blocks: int = 7
    model_convs: int = 2
    model_kernel_size: int = 5
    model_passes: int = 3
    """How many times the model encoder is applied. The last three outputs give the logits."""
    word_dropout: float = 0.1
    char_dropout: float = 0.05
    layer_dropout: float = 0.1
    attention_dropout: float = 0.0
    output_dropout: float = 0.0
    stochastic_depth: float = 0.1
    """The chance of skipping an encoder's last sublayer. It rises linearly with depth to this."""
    embedding_blocks: int = 1
    # Each of these replaces, for one encoder, the field whose name it ends with.
    embedding_hidden_size: int | None = None
    embedding_num_heads: int | None = None
    embedding_ffn_ratio: int | None = None
    embedding_layer_dropout: float | None = None
    embedding_attention_dropout: float | None = None
    model_hidden_size: int | None = None
    model_num_heads: int | None = None
    model_ffn_ratio: int | None = None
    model_layer_dropout: float | None = None
    model_attention_dropout: float | None = None

    def of_encoder(self, encoder: str) -> "QANetConfig":
        """Returns the config with the values that hold in the "embedding" or "model" encoder."""
        own = {name: getattr(self, f"{encoder}_{name}") for name in _PER_ENCODER}
        return replace(self, **{name: value for name, value in own.items() if value is not None})


@keras.saving.register_keras_serializable(package="official")
class QANet(SavedByArguments, keras.Model):
    """Returns float32 logits of an answer's first and last token, each [batch, context length].

    The features are `context_words` and `question_words`, [batch, length], and `context_chars` and
    `question_chars`, [batch, length, characters]. Padding does not change the result.
    """

    def __init__(self, config: QANetConfig) -> None:
        super().__init__(name="qanet")
        self.remember(config=config)
        lower, upper = config.of_encoder("embedding"), config.of_encoder("model")
        size, self.passes = upper.hidden_size, config.model_passes
        self.embedding = _Embedding(lower)
        self.embedding_encoder = _Encoder(lower, "embedding")
        self.context_query = _ContextQueryAttention(config, lower.hidden_size, size)
        self.model_encoder = _Encoder(upper, "model")
        self.dropout = layers.Dropout(config.output_dropout)
        self.start, self.end = (layers.Dense(1, use_bias=False, name=n) for n in ("start", "end"))
        for head in (self.start, self.end):
            head.build((None, 2 * size))
        self.built = True

    def call(self, features: Features, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        require_keys(features, INPUTS if self.embedding.chars else INPUTS[:2], INPUTS)

        def encoded(part: str) -> tuple[tf.Tensor, tf.Tensor]:
            words = tf.cast(features[f"{part}_words"], tf.int64)  # a GPU leaves int32 to the host
            x = self.embedding(words, features.get(f"{part}_chars"), training=training)
            is_token = tf.not_equal(words, PADDING)
            return self.embedding_encoder(x, is_token, training=training), is_token

        (context, in_context), (question, in_question) = encoded("context"), encoded("question")
        passes = [self.context_query(context, question, in_context, in_question, training=training)]
        for _ in range(self.passes):
            passes.append(self.model_encoder(passes[-1], in_context, training=training))
        first, second, third = (self.dropout(each, training=training) for each in passes[-3:])

        def logits(head: keras.Layer, other: tf.Tensor) -> tf.Tensor:
            values = head(tf.concat([first, other], -1))[..., 0]
            return tf.where(in_context, tf.cast(values, tf.float32), MASKED)

        return logits(self.start, second), logits(self.end, third)

    def set_word_vectors(self, vectors: object) -> None:
        """Replaces the word embeddings with `vectors`, of shape [vocabulary_size, word_dim]."""
        self.embedding.words.embeddings.assign(vectors)


class _Embedding(keras.Layer):
    """Concatenates word and character embeddings, and passes them through highway layers."""

    def __init__(self, config: QANetConfig) -> None:
        super().__init__(name="embedding")
        size = config.word_dim + config.char_dim
        self.word_dropout = layers.Dropout(config.word_dropout)
        self.char_dropout = layers.Dropout(config.char_dropout)
        self.chars = self.char_conv = None
        with keras.name_scope(self.name):
            self.words = _table(config.vocabulary_size, config.word_dim, "words")
            self.words.trainable = not config.frozen_words
            self.unknown = keras.Variable("zeros", (config.word_dim,), "float32", name="unknown")
            if config.char_dim:
                self.chars = _table(CHARACTERS, config.char_dim, "chars")
                self.char_conv = layers.Conv1D(config.char_dim, _CHARACTER_KERNEL, name="char_conv")
                self.char_conv.build((None, None, config.char_dim))
            self.highways = [
                _linear(size, 2 * size, "highway") for _ in range(config.highway_layers)
            ]
            self.projection = _linear(size, config.hidden_size, "projection")
        self.built = True

    def call(self, words: tf.Tensor, chars: tf.Tensor | None, training: bool = False) -> tf.Tensor:
        x = self.words(words)
        x += tf.cast(tf.equal(words, UNKNOWN), x.dtype)[..., None] * tf.cast(self.unknown, x.dtype)
        x = self.word_dropout(x, training=training)
        if self.chars and self.char_conv:
            chars = tf.cast(chars, tf.int64)
            letters = self.chars(tf.reshape(chars, [-1, tf.shape(chars)[-1]]))
            spelled = tf.reduce_max(
                self.char_conv(self.char_dropout(letters, training=training)), 1
            )
            shape = [*tf.unstack(tf.shape(words)), spelled.shape[-1]]
            x = tf.concat([x, tf.reshape(tf.nn.relu(spelled), shape)], -1)
        for highway in self.highways:
            gate, transformed = tf.split(highway(x), 2, -1)
            x += tf.sigmoid(gate) * (tf.nn.relu(transformed) - x)
        return self.projection(x)


class _Encoder(keras.Layer):
    """Blocks of convolutions, self-attention and a feed-forward layer, and a last norm."""

    def __init__(self, config: QANetConfig, encoder: str) -> None:
        super().__init__(name=f"{encoder}_encoder")
        sizes = ("blocks", "convs", "kernel_size")
        blocks, convs, kernel = (getattr(config, f"{encoder}_{name}") for name in sizes)
        self.block_length = convs + 2
        self.sublayers = []
        with keras.name_scope(self.name):
            for number in range(1, blocks * self.block_length + 1):
                place = (number - 1) % self.block_length
                skip_rate = config.stochastic_depth * number / (blocks * self.block_length)
                self.sublayers.append(
                    _Convolution(config, skip_rate, kernel)
                    if place < convs
                    else (_SelfAttention, _FeedForward)[place - convs](config, skip_rate)
                )
            self.norm = _norm(config.hidden_size)
        self.built = True

    def call(self, x: tf.Tensor, is_token: tf.Tensor, training: bool = False) -> tf.Tensor:
        positions = tf.cast(_sinusoids(tf.shape(x)[1], x.shape[-1]), x.dtype)
        for number, sublayer in enumerate(self.sublayers):
            if number % self.block_length == 0:
                x += positions
            x = sublayer(x, is_token, training=training)
        return self.norm(x)


class _Residual(keras.Layer):
    """x + branch(norm(x)). In training, each example skips the branch at `skip_rate`."""

    def __init__(self, config: QANetConfig, skip_rate: float, name: str) -> None:
        super().__init__(name=name)
        with keras.name_scope(name):
            self.norm = _norm(config.hidden_size)
        self.dropout = layers.Dropout(config.layer_dropout)
        self.skip = layers.Dropout(skip_rate, noise_shape=(None, 1, 1))
        self.built = True

    def call(self, x: tf.Tensor, is_token: tf.Tensor, training: bool = False) -> tf.Tensor:
        change = self.dropout(self.branch(self.norm(x), is_token, training), training=training)
        return x + self.skip(change, training=training)

    def branch(self, x: tf.Tensor, is_token: tf.Tensor, training: bool) -> tf.Tensor:
        raise NotImplementedError


class _Convolution(_Residual):
    """A depthwise separable convolution."""

    def __init__(self, config: QANetConfig, skip_rate: float, kernel: int) -> None:
        super().__init__(config, skip_rate, "convolution")
        size, spread = config.hidden_size, keras.initializers.RandomNormal(stddev=kernel**-0.5)
        with keras.name_scope(self.name):
            self.depthwise = keras.Variable(
                spread, (1, kernel, size, 1), "float32", name="depthwise"
            )
            self.pointwise = _linear(size, size, "pointwise", "relu")

    def branch(self, x: tf.Tensor, is_token: tf.Tensor, training: bool) -> tf.Tensor:
        rows = (x * tf.cast(is_token, x.dtype)[..., None])[:, None]
        mixed = tf.nn.depthwise_conv2d(rows, tf.cast(self.depthwise, x.dtype), [1] * 4, "SAME")
        return self.pointwise(tf.squeeze(mixed, 1))


class _SelfAttention(_Residual):
    def __init__(self, config: QANetConfig, skip_rate: float) -> None:
        super().__init__(config, skip_rate, "attention")
        size, self.heads = config.hidden_size, config.num_heads
        self.attention_dropout = layers.Dropout(config.attention_dropout)
        with keras.name_scope(self.name):
            self.qkv, self.merge = _linear(size, 3 * size, "qkv"), _linear(size, size, "merge")

    def branch(self, x: tf.Tensor, is_token: tf.Tensor, training: bool) -> tf.Tensor:
        query, key, value = tf.split(self.qkv(x), 3, -1)
        dropout = lambda weights: self.attention_dropout(weights, training=training)  # noqa: E731
        return self.merge(attend(query, key, value, is_token, self.heads, dropout))


class _FeedForward(_Residual):
    def __init__(self, config: QANetConfig, skip_rate: float) -> None:
        super().__init__(config, skip_rate, "feed_forward")
        size, inner = config.hidden_size, config.hidden_size * config.ffn_ratio
        with keras.name_scope(self.name):
            self.up, self.down = _linear(size, inner, "up", "relu"), _linear(inner, size, "down")

    def branch(self, x: tf.Tensor, is_token: tf.Tensor, training: bool) -> tf.Tensor:
        return self.down(self.up(x))


class _ContextQueryAttention(keras.Layer):
    """Context-query attention: projects [c, a, c*a, c*b], with the similarity w . [c, q, c*q]."""

    def __init__(self, config: QANetConfig, size: int, output_size: int) -> None:
        super().__init__(name="context_query")
        self.dropout = layers.Dropout(config.layer_dropout)
        # The product's weights start alike, so that equal words attend to each other at once.
        start = tf.stack([tf.zeros(size), tf.zeros(size), tf.fill([size], size**-0.5)])
        with keras.name_scope(self.name):
            self.trilinear = keras.Variable(start, name="trilinear")
            self.projection = _linear(4 * size, output_size, "projection")
        self.built = True

    def call(
        self, c: tf.Tensor, q: tf.Tensor, in_c: tf.Tensor, in_q: tf.Tensor, training: bool = False
    ) -> tf.Tensor:
        """`in_c` and `in_q` are true for the tokens of the context and the question."""
        of_c, of_q, of_both = tf.unstack(tf.cast(self.trilinear, c.dtype))
        similarity = tf.matmul(c, q * of_both + of_c, transpose_b=True)
        similarity += tf.reduce_sum(q * of_q, -1)[:, None]
        to_question = tf.nn.softmax(tf.where(in_q[:, None], similarity, MASKED))
        to_context = tf.nn.softmax(
            tf.where(in_c[:, None], tf.transpose(similarity, [0, 2, 1]), MASKED)
        )
        a, b = to_question @ q, to_question @ (to_context @ c)
        return self.projection(self.dropout(tf.concat([c, a, c * a, c * b], -1), training=training))


def _sinusoids(length: tf.Tensor, size: int) -> tf.Tensor:
    rates = np.geomspace(1, 1e-4, size // 2, dtype=np.float32)
    angles = tf.cast(tf.range(length), tf.float32)[:, None] * rates
    return tf.concat([tf.sin(angles), tf.cos(angles)], -1)


def _table(rows: int, size: int, name: str) -> keras.Layer:
    layer = layers.Embedding(rows, size, keras.initializers.RandomNormal(stddev=1.0), name=name)
    layer.build()
    return layer


def _linear(inputs: int, units: int, name: str, activation: str | None = None) -> keras.Layer:
    layer = Linear(units, activation, name=name)
    layer.build((None, inputs))
    return layer


def _norm(size: int) -> keras.Layer:
    layer = LayerNorm(epsilon=1e-6, name="norm")
    layer.build((None, None, size))
    return layer
