"""Batches of noise, with real images beside it.

The noise is drawn here rather than in the model, so that it is the same on any number of replicas.
"""

from functools import partial

import numpy as np
import tensorflow as tf

from official.gan.settings import GanSettings
from official.utils import InputContext, Serving
from official.utils.data.input_fn import default_context, sent_compactly
from official.utils.data.order import index_batches

Features = dict[str, tf.Tensor]


def training(
    images: np.ndarray, settings: GanSettings, context: InputContext | None = None
) -> tf.data.Dataset:
    """Endless batches. The noise depends only on the seed and the step."""
    context, size = context or default_context(), settings.batch_size
    with tf.device("CPU:0"):
        pixels = tf.constant(images)

    def features(step: tf.Tensor, batch: tuple[tf.Tensor, tf.Tensor]) -> Features:
        numbers = batch[0]
        key = tf.stack([tf.constant(context.seed + 2**32, tf.int64), step])
        noise_key, share_key = tf.unstack(tf.random.split(key, 2))
        mine = context.shard_index * numbers.shape[0] + tf.range(numbers.shape[0])
        noise = tf.random.stateless_normal([size, settings.noise_dim], noise_key)
        share = tf.random.stateless_uniform([size], share_key)
        return _features(tf.gather(pixels, numbers), tf.gather(noise, mine), tf.gather(share, mine))

    batches = index_batches(
        len(images), size, is_training=True, num_epochs=None, context=context, across_epochs=True
    )
    return sent_compactly(batches.enumerate(context.start_step).map(features), _scaled)


def evaluation(
    images: np.ndarray, settings: GanSettings, context: InputContext | None = None
) -> tf.data.Dataset:
    """Batches of `eval_samples` examples in all. The real images repeat if there are fewer."""
    count = settings.eval_samples
    share = np.random.default_rng(1).random(count, np.float32)
    with tf.device("CPU:0"):
        pixels, noise = tf.constant(images), tf.constant(fixed_noise(count, settings.noise_dim))

    def features(numbers: tf.Tensor, seeds: tf.Tensor) -> Features:
        real = tf.gather(pixels, numbers % len(images))
        return _features(real, tf.gather(noise, numbers), tf.gather(share, numbers))

    batches = index_batches(count, settings.batch_size, is_training=False, context=context)
    return batches.map(features).map(_scaled)


def serving(params: GanSettings) -> Serving:
    """The export takes noise, or a seed from which it draws noise."""
    return Serving(
        tf.TensorSpec([None, params.noise_dim], tf.float32),
        lambda noise: {"random_noise": noise},
        draw=partial(tf.random.stateless_normal, [params.noise_dim]),
    )


def fixed_noise(count: int, noise_dim: int) -> np.ndarray:
    """Returns noise that is the same in every run. A larger count adds rows at the end."""
    return np.random.default_rng(0).standard_normal((count, noise_dim), np.float32)


def _features(pixels: tf.Tensor, noise: tf.Tensor, share: tf.Tensor) -> Features:
    return {"real_images": pixels, "random_noise": noise, "real_share": share}


def _scaled(features: Features) -> Features:
    """Turns the real images from uint8 into floats between -1 and 1."""
    return features | {"real_images": tf.cast(features["real_images"], tf.float32) / 127.5 - 1}
