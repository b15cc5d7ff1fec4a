"""The Vision Transformer (Dosovitskiy et al., arXiv:2010.11929), on BERT's blocks."""

from typing import Any

import keras
import numpy as np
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
        positions = self._positions_for(*(each or self.side for each in grid.shape[1:3]))
        length, size = positions.shape
        patches = tf.reshape(grid, [-1, length - 1, size])
        first = tf.pad(tf.convert_to_tensor(self.class_token)[None], [[0, length - 1], [0, 0]])
        added = tf.cast(first, patches.dtype) + tf.cast(positions, patches.dtype)
        return self.dropout(tf.pad(patches, [[0, 0], [1, 0], [0, 0]]) + added, training=training)

    def _positions_for(self, rows: int, columns: int) -> Any:
        if rows == columns == self.side:
            return self.positions
        first, grid = tf.split(tf.cast(self.positions, tf.float32), [1, self.side**2])
        grid = tf.matmul(_bicubic(self.side, rows), tf.reshape(grid, [self.side, -1]))
        grid = tf.matmul(_bicubic(self.side, columns), tf.reshape(grid, [rows, self.side, -1]))
        return tf.concat([first, tf.reshape(grid, [rows * columns, -1])], 0)


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns the matrix that resizes one axis as PyTorch does. TensorFlow has another kernel."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    gap, a = np.abs(taps - centres), -0.75
    near, far = (a + 2) * gap**3 - (a + 3) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2
    weights = np.where(gap <= 1, near, far)[..., None] * np.eye(old)[taps.clip(0, old - 1)]
    return weights.sum(1).astype(np.float32)
