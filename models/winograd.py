"""Winograd's F(4x4, 3x3) in plain TensorFlow ops (Lavin and Gray, arXiv:1509.09308).

The input is cut into overlapping 6x6 tiles. Once tiles and kernel are transformed, 36 products give
4x4 outputs that would otherwise take 144. Tiles are held as [place in a tile, tile, channel], so
that each transform is one matrix product, and the convolution a batch of 36.
"""

from typing import Any

import numpy as np
import tensorflow as tf

_POINTS = (0, 1, -1, 2, -0.5)
"""These and infinity are the interpolation points. They round better than 2 and -2 do."""


def _evaluation(terms: int) -> np.ndarray:
    """Returns the matrix from a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_TILE_TRANSFORM, _KERNEL_TRANSFORM, _OUTPUT_TRANSFORM = (
    np.kron(matrix, matrix).astype(np.float32)  # which acts on rows and columns at once
    for matrix in (np.linalg.inv(_evaluation(6)).T, _evaluation(3), _evaluation(4).T)
)


@tf.custom_gradient
def convolve(images: tf.Tensor, kernel: tf.Tensor) -> Any:
    """Equals `tf.nn.conv2d(images, kernel, 1, "SAME")` for a 3x3 kernel, within rounding.

    The images are float32, with channels last, and only their number may be unknown.
    """
    tiling = _Tiling(images)
    tiles = _transform(_TILE_TRANSFORM, tiling.cut(images, margin=1))
    filters = _transform(_KERNEL_TRANSFORM, kernel)
    outputs = tiling.join(_transform(_OUTPUT_TRANSFORM, tf.matmul(tiles, filters)))

    def gradients(d_outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Every step above is linear, so these are their transposes, in reverse."""
        d_outputs = tf.ensure_shape(tf.convert_to_tensor(d_outputs), outputs.shape)
        d_products = _transform(_OUTPUT_TRANSFORM.T, tiling.cut(d_outputs, margin=0))
        d_tiles = tf.matmul(d_products, filters, transpose_b=True)
        d_filters = tf.matmul(tiles, d_products, transpose_a=True)
        return (
            tiling.add_up(_transform(_TILE_TRANSFORM.T, d_tiles)),
            tf.reshape(_transform(_KERNEL_TRANSFORM.T, d_filters), kernel.shape),
        )

    return outputs, gradients


def _transform(matrix: np.ndarray, squares: tf.Tensor) -> tf.Tensor:
    product = tf.matmul(matrix, tf.reshape(squares, [matrix.shape[1], -1]))
    return tf.reshape(product, [len(matrix), -1, squares.shape[-1]])


class _Tiling:
    """Moves pixels between a batch of images and tiles that start four pixels apart."""

    def __init__(self, images: tf.Tensor) -> None:
        self.count = images.shape[0] or tf.shape(images)[0]
        self.height, self.width = images.shape[1:3]
        self.down, self.across = -(-self.height // 4), -(-self.width // 4)

    def cut(self, images: tf.Tensor, margin: int) -> tf.Tensor:
        """Cuts images into tiles of 4x4 pixels plus a margin, with zeros outside the image."""
        height, width = 4 * self.down + 2 * margin, 4 * self.across + 2 * margin
        ends = [[margin, height - self.height - margin], [margin, width - self.width - margin]]
        pixels = tf.reshape(tf.pad(images, [[0, 0], *ends, [0, 0]]), [-1, images.shape[-1]])
        rows, columns = self._places(4 + 2 * margin)
        places = self._starts(height * width) + (rows * width + columns)
        return tf.gather(pixels, tf.reshape(places, [len(rows), -1]))

    def join(self, tiles: tf.Tensor) -> tf.Tensor:
        """Reassembles images from tiles that have no margin."""
        rows, columns = np.indices((self.height, self.width), np.int32).reshape(2, -1)
        tiles_in_image = self.down * self.across
        tile = self._starts(tiles_in_image) + (rows // 4 * self.across + columns // 4)
        places = tf.constant(rows % 4 * 4 + columns % 4) * self.count * tiles_in_image + tile
        return self._as_images(tf.gather(tf.reshape(tiles, [-1, tiles.shape[-1]]), places))

    def add_up(self, tiles: tf.Tensor) -> tf.Tensor:
        """Reassembles images from tiles with a margin of one, and adds them where they overlap."""
        rows, columns = (each - 1 for each in self._places(6))
        is_inside = (rows >= 0) & (rows < self.height) & (columns >= 0) & (columns < self.width)
        size = self.height * self.width
        places = tf.where(is_inside, self._starts(size) + (rows * self.width + columns), -1)
        sums = tf.math.unsorted_segment_sum(tiles, tf.reshape(places, [36, -1]), self.count * size)
        return self._as_images(sums)

    def _places(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows and the columns of an image's tiles, as [place in a tile, 1, tile]."""
        row, column, down, across = np.indices((side, side, self.down, self.across), np.int32)
        shape = (side * side, 1, -1)
        return (4 * down + row).reshape(shape), (4 * across + column).reshape(shape)

    def _starts(self, size: int) -> tf.Tensor:
        """Returns a column with each image's first row, if each takes up `size` rows."""
        return size * tf.range(self.count)[:, None]

    def _as_images(self, pixels: tf.Tensor) -> tf.Tensor:
        return tf.reshape(pixels, [self.count, self.height, self.width, pixels.shape[-1]])
