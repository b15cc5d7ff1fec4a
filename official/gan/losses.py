"""The losses of a GAN, for any generator and discriminator.

Each takes the discriminator's logits of real and of generated examples, and gives a value for
each example.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf


class Losses(NamedTuple):
    generator: tf.Tensor
    discriminator: tf.Tensor


def minimax(real: tf.Tensor, generated: tf.Tensor, label_smoothing: float = 0.0) -> Losses:
    """Returns losses in which the generator minimises log(1 - D(G(z))).

    See Goodfellow et al., arXiv:1406.2661. As in TF-GAN, the discriminator's target for a real
    example is 1 - label_smoothing / 2, and that for a generated one stays 0.
    """
    of_real = tf.nn.softplus(-real)
    if label_smoothing:
        of_real += label_smoothing / 2 * real
    return Losses(-tf.nn.softplus(generated), of_real + tf.nn.softplus(generated))


def non_saturating(real: tf.Tensor, generated: tf.Tensor, label_smoothing: float = 0.0) -> Losses:
    """Returns `minimax`, but the generator maximises log D(G(z)), for more gradient early on."""
    return minimax(real, generated, label_smoothing)._replace(generator=tf.nn.softplus(-generated))


def hinge(real: tf.Tensor, generated: tf.Tensor) -> Losses:
    """Returns the hinge losses of Lim and Ye (arXiv:1705.02894)."""
    return Losses(-generated, tf.nn.relu(1 - real) + tf.nn.relu(1 + generated))


def wasserstein(real: tf.Tensor, generated: tf.Tensor) -> Losses:
    """Returns the Wasserstein losses of Arjovsky et al. (arXiv:1701.07875).

    Add `gradient_penalty` to the discriminator's loss.
    """
    return Losses(-generated, generated - real)


def gradient_penalty(
    discriminator: Callable[[tf.Tensor], tf.Tensor],
    real: tf.Tensor,
    generated: tf.Tensor,
    share: tf.Tensor,
) -> tf.Tensor:
    """Returns (|gradient| - 1)^2 at a blend of each pair (Gulrajani et al., arXiv:1704.00028).

    `real` and `generated` are the examples themselves, and `share` has a uniform draw from [0, 1]
    for each. The discriminator must treat each example alone, and so have no batch norm.
    """
    axes = list(range(1, len(real.shape)))
    share = tf.reshape(share, [-1, *[1] * len(axes)])
    blend = tf.stop_gradient(share * real + (1 - share) * generated)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(blend)
        logits = discriminator(blend)
    squares = tf.reduce_sum(tf.square(tape.gradient(logits, blend)), axes)
    return tf.square(tf.sqrt(squares + 1e-12) - 1)  # the root has no slope at zero


BY_NAME: dict[str, Callable[..., Losses]] = {
    "minimax": minimax,
    "non_saturating": non_saturating,
    "hinge": hinge,
    "wasserstein_gp": wasserstein,
}
