"""Batch normalisation on TensorFlow's fused op, which Keras 3's own layer does not use."""

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="official")
class FusedBatchNorm(keras.layers.BatchNormalization):
    """Batch norm for images, with the channels on axis -1 or 1.

    The momentum rises from 0.1 to `momentum`, as (1 + n) / (10 + n) after n updates. A constant
    0.997 would leave a tenth of the initial statistics in place after two CIFAR-10 epochs, and
    evaluation far behind training. Training itself does not read the moving statistics.
    """

    def build(self, input_shape: Any) -> None:
        if not self.center or self.renorm or len(input_shape) != 4:
            raise ValueError("FusedBatchNorm needs a 4-D input, center=True and renorm=False")
        super().build(input_shape)
        self.updates = self.add_weight(
            name="updates", shape=(), initializer="zeros", trainable=False, autocast=False
        )

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: None = None) -> tf.Tensor:
        if not (training and self.trainable):
            return self._fused(inputs, self.moving_mean.value, self.moving_variance.value)[0]
        replica = tf.distribute.get_replica_context()
        if self.synchronized and replica is not None and replica.num_replicas_in_sync > 1:
            outputs, mean, variance = self._across_replicas(inputs, replica)
        else:
            outputs, mean, variance = self._fused(inputs)
        updates = tf.convert_to_tensor(self.updates)
        rate = 1 - tf.minimum(self.momentum, (1 + updates) / (10 + updates))
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            # Without momentum, not even the rounding may depend on the earlier value.
            moving.assign(moving + rate * (value - moving) if self.momentum else value)
        self.updates.assign(updates + 1)
        return outputs

    def _scale(self) -> Any:
        return self.gamma.value if self.scale else tf.ones(self.beta.shape)

    def _fused(self, inputs: tf.Tensor, mean: Any = None, variance: Any = None) -> Any:
        # Compiling batch norm with XLA is slower on a CPU: 0.92 of ResNet-20's throughput.
        return tf.compat.v1.nn.fused_batch_norm(
            inputs,
            self._scale(),
            self.beta.value,
            mean,
            variance,
            epsilon=self.epsilon,
            data_format="NCHW" if self.axis == 1 else "NHWC",
            is_training=mean is None,
        )

    def _across_replicas(self, inputs: tf.Tensor, replica: Any) -> Any:
        """Returns the fused op's results for the global batch, including the unbiased variance."""
        axes = [0, 2, 3] if self.axis == 1 else [0, 1, 2]
        values = tf.cast(inputs, tf.float32)
        mean = replica.all_reduce("MEAN", tf.reduce_mean(values, axes, keepdims=True))
        centred = values - mean
        variance = replica.all_reduce("MEAN", tf.reduce_mean(centred**2, axes, keepdims=True))
        gamma, beta = (tf.reshape(each, mean.shape) for each in (self._scale(), self.beta))
        outputs = centred * (gamma * tf.math.rsqrt(variance + self.epsilon)) + beta
        count = tf.cast(tf.size(values) // tf.size(mean), tf.float32) * replica.num_replicas_in_sync
        unbiased = variance * count / (count - 1)
        return tf.cast(outputs, inputs.dtype), tf.reshape(mean, [-1]), tf.reshape(unbiased, [-1])
