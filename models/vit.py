"""The Vision Transformer (Dosovitskiy et al., arXiv:2010.11929), on BERT's blocks."""

from typing import Any

import keras
import tensorflow as tf

from official.models.bert import BertConfig
from official.models.bert.networks import Block, layer_norm
from official.models.resnet import head_for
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
    layer_scale: bool = False,
    native_size: int | None = None,
) -> keras.Model:
    """Builds a ViT, by default ViT-Tiny. Patches are 16 pixels wide, or 1/8 of a small image.

    `native_size` is the size of image that the learned positions are for, by default `image_size`.
    """
    native_size = native_size or image_size
    patch_size = patch_size or min(16, native_size // 8)
    if not 0 < patch_size <= (most := min(image_size, native_size)):
        raise ValueError(f"patch_size must be from 1 to {most}; got {patch_size}")
    config = BertConfig(
        *(1, hidden_size, num_hidden_layers, num_attention_heads),
        intermediate_size or 4 * hidden_size,
        hidden_dropout_prob=float(dropout),
        attention_probs_dropout_prob=0.0,
        layer_norm_eps=layer_norm_eps,
        approximate_gelu=False,
    )
    return VisionTransformer(config, native_size, patch_size, num_classes, layer_scale)


@keras.saving.register_keras_serializable(package="official")
class VisionTransformer(SavedByArguments, keras.Model):
    """Maps channels-last images to float32 logits.

    It learns positions for images of `image_size`, and interpolates them for any other size.
    """

    def __init__(
        self,
        config: BertConfig,
        image_size: int,
        patch_size: int,
        num_classes: int,
        layer_scale: bool = False,
    ) -> None:
        super().__init__(name="vit")
        self.remember(
            config=config,
            image_size=image_size,
            patch_size=patch_size,
            num_classes=num_classes,
            layer_scale=layer_scale,
        )
        self.embeddings = _Patches(config, image_size, patch_size)
        self.blocks = [
            Block(config, f"layer{number}", norm_first=True, layer_scale=layer_scale)
            for number in range(config.num_hidden_layers)
        ]
        self.norm = layer_norm(config, "final_norm")
        self.head = head_for(num_classes)
        self.head.build((None, config.hidden_size))
        self.built = True

    def call(self, images: tf.Tensor, training: bool = False, every_layer: bool = False) -> Any:
        sequence = self.embeddings(images, training=training)
        packing = Packing(tf.ones(tf.shape(sequence)[:2]), skip_padding=False)
        states = [packing.pack(sequence)]
        for block in self.blocks:
            only = block is self.blocks[-1] and not every_layer
            states.append(block(states[-1], packing=packing, first_only=only, training=training))
        return [*map(packing.unpack, states)] if every_layer else self.head(self.norm(states[-1]))

    def hidden_states(self, images: Any, training: bool = False) -> list[tf.Tensor]:
        """Returns the embeddings and then each layer's output, all [batch, 1 + patches, hidden].

        As in transformers, the class token comes first, and the last has not passed `norm` yet.
        """
        return self(images, training=training, every_layer=True)


class _Patches(keras.Layer):
    """A class token and a token for each patch, with their learned positions added."""

    def __init__(self, config: BertConfig, image_size: int, patch_size: int) -> None:
        super().__init__(name="embeddings")
        self.side = image_size // patch_size
        size, count = config.hidden_size, self.side**2
        start = keras.initializers.TruncatedNormal(stddev=config.initializer_range)
        with keras.name_scope(self.name):
            self.class_token = keras.Variable(start, (size,), "float32", name="class_token")
            self.positions = keras.Variable(start, (1 + count, size), "float32", name="positions")
            self.projection = keras.layers.Conv2D(size, patch_size, patch_size, name="patches")
            self.projection.build((None, image_size, image_size, 3))
        self.dropout = keras.layers.Dropout(config.hidden_dropout_prob)
        self.built = True

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        grid = self.projection(images)
        rows, columns = (grid.shape[axis] or tf.shape(grid)[axis] for axis in (1, 2))
        is_native = grid.shape[1:3] == (self.side, self.side)
        positions = self.positions if is_native else self._positions_for(rows, columns)
        patches = tf.reshape(grid, [-1, rows * columns, grid.shape[-1]])
        first = tf.pad(tf.convert_to_tensor(self.class_token)[None], [[0, rows * columns], [0, 0]])
        added = tf.cast(first, patches.dtype) + tf.cast(positions, patches.dtype)
        return self.dropout(tf.pad(patches, [[0, 0], [1, 0], [0, 0]]) + added, training=training)

    def _positions_for(self, rows: Any, columns: Any) -> tf.Tensor:
        first, grid = tf.split(tf.cast(self.positions, tf.float32), [1, self.side**2])
        grid = tf.matmul(_bicubic(self.side, rows), tf.reshape(grid, [self.side, -1]))
        grid = tf.matmul(_bicubic(self.side, columns), tf.reshape(grid, [rows, self.side, -1]))
        return tf.concat([first, tf.reshape(grid, [-1, first.shape[1]])], 0)


def _bicubic(old: int, new: Any) -> tf.Tensor:
    """Returns the matrix that resizes one axis as PyTorch does. TensorFlow has another kernel."""
    new = tf.cast(new, tf.float32)
    centres = (tf.range(new)[:, None] + 0.5) * old / new - 0.5
    taps = tf.floor(centres) + tf.range(-1.0, 3.0)
    gap, a = tf.abs(taps - centres), -0.75
    near, far = (a + 2) * gap**3 - (a + 3) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2
    sources = tf.one_hot(tf.cast(tf.clip_by_value(taps, 0, old - 1), tf.int64), old)
    return tf.reduce_sum(tf.where(gap <= 1, near, far)[..., None] * sources, 1)
