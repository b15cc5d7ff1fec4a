"""Losses that make a student imitate a teacher. Each has a value for each example."""

import tensorflow as tf


def soft_targets(student: tf.Tensor, teacher: tf.Tensor, temperature: float) -> tf.Tensor:
    """T^2 KL(teacher || student), both softened by T (Hinton et al., arXiv:1503.02531).

    The factor keeps the gradient's size whatever the temperature.
    """
    own, target = (
        tf.nn.log_softmax(tf.cast(each, tf.float32) / temperature) for each in (student, teacher)
    )
    target = tf.stop_gradient(target)
    return temperature**2 * tf.reduce_sum(tf.exp(target) * (target - own), axis=-1)


def attention_transfer(student: tf.Tensor, teacher: tf.Tensor, channel_axis: int = -1) -> tf.Tensor:
    """The distance between two layers' maps (Zagoruyko and Komodakis, arXiv:1612.03928).

    A map is the mean square over the channels, at unit length. So their widths may differ.
    """

    def attention(activations: tf.Tensor) -> tf.Tensor:
        energy = tf.reduce_mean(tf.square(tf.cast(activations, tf.float32)), channel_axis)
        return tf.math.l2_normalize(energy, axis=[1, 2])

    squares = tf.square(attention(student) - tf.stop_gradient(attention(teacher)))
    return tf.sqrt(tf.reduce_sum(squares, [1, 2]) + 1e-12)  # the root has no slope at zero
