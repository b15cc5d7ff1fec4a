"""The Vision Transformer (Dosovitskiy et al., arXiv:2010.11929), on BERT's blocks."""

import keras
import tensorflow as tf

from official.models.bert import BertConfig, Block, layer_norm
from official.models.resnet import HEAD
from official.models.saving import SavedByArguments
from official.models.transformer import Packing


def vision_transformer(
    num_classes: int,
    image_size: int,
    patch_size: int | None = None,
    hidden_size: int = 192,
    num_hidden_layers: int = 12,
    num_attention_heads: int = 3,
    intermediate_size: int | None = None,
    dropout: float = 0.0,
    layer_norm_eps: float = 1e-12,
) -> keras.Model:
    """Builds a ViT, by default ViT-Tiny. Patches are 16 pixels wide, or 1/8 of a small image."""
    config = BertConfig(
        *(1, hidden_size, num_hidden_layers, num_attention_heads),
        intermediate_size or 4 * hidden_size,
        hidden_dropout_prob=float(dropout),
        attention_probs_dropout_prob=0.0,
        layer_norm_eps=layer_norm_eps,
        approximate_gelu=False,
    )
    return VisionTransformer(
        config, image_size, patch_size or min(16, image_size // 8), num_classes
    )


@keras.saving.register_keras_serializable(package="official")
class VisionTransformer(SavedByArguments, keras.Model):
    """Maps channels-last images of one size to float32 logits."""

    def __init__(
        self, config: BertConfig, image_size: int, patch_size: int, num_classes: int
    ) -> None:
        super().__init__(name="vit")
        self.remember(
            config=config, image_size=image_size, patch_size=patch_size, num_classes=num_classes
        )
        self.embeddings = _Patches(config, image_size, patch_size)
        self.blocks = [
            Block(config, f"layer{number}", norm_first=True)
            for number in range(config.num_hidden_layers)
        ]
        self.norm = layer_norm(config, "final_norm")
        self.head = keras.layers.Dense(num_classes, dtype="float32", name=HEAD)
        self.head.build((None, config.hidden_size))
        self.built = True

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        sequence = self.embeddings(images, training=training)
        packing = Packing(tf.ones(tf.shape(sequence)[:2]), skip_padding=False)
        tokens = packing.pack(sequence)
        for block in self.blocks:
            is_last = block is self.blocks[-1]
            tokens = block(tokens, packing=packing, first_only=is_last, training=training)
        return self.head(self.norm(tokens))


class _Patches(keras.Layer):
    """A class token and a token for each patch, with their learned positions added."""

    def __init__(self, config: BertConfig, image_size: int, patch_size: int) -> None:
        super().__init__(name="embeddings")
        if not 0 < patch_size <= image_size:
            raise ValueError(f"patch_size must be from 1 to {image_size}; got {patch_size}")
        size, count = config.hidden_size, (image_size // patch_size) ** 2
        start = keras.initializers.TruncatedNormal(stddev=config.initializer_range)
        with keras.name_scope(self.name):
            self.class_token = keras.Variable(start, (size,), "float32", name="class_token")
            self.positions = keras.Variable(start, (1 + count, size), "float32", name="positions")
            self.projection = keras.layers.Conv2D(size, patch_size, patch_size, name="patches")
            self.projection.build((None, image_size, image_size, 3))
        self.dropout = keras.layers.Dropout(config.hidden_dropout_prob)
        self.built = True

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        length, size = self.positions.shape
        patches = tf.reshape(self.projection(images), [-1, length - 1, size])
        first = tf.pad(tf.convert_to_tensor(self.class_token)[None], [[0, length - 1], [0, 0]])
        added = tf.cast(first, patches.dtype) + tf.cast(self.positions, patches.dtype)
        return self.dropout(tf.pad(patches, [[0, 0], [1, 0], [0, 0]]) + added, training=training)
