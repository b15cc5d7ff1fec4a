"""Optimizers that the reference recipes need and Keras lacks."""

from typing import Any

import keras
import tensorflow as tf


class _WithVelocity(keras.Optimizer):
    """Keeps one velocity for each variable."""

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def _velocity(self, variable: Any) -> tf.Tensor:
        return self.velocities[self._get_variable_index(variable)].handle


class Momentum(_WithVelocity):
    """SGD with momentum as TensorFlow 1 and PyTorch define it, in one fused op.

    velocity = momentum * velocity + gradient; weight -= rate * velocity. Keras's SGD keeps the
    rate inside the velocity, and so takes other steps whenever the rate changes.
    """

    def __init__(
        self, learning_rate: Any, momentum: float = 0.9, nesterov: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum = momentum
        self.nesterov = nesterov

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=self._velocity(variable),
            lr=tf.cast(learning_rate, variable.dtype),
            grad=tf.convert_to_tensor(gradient),
            momentum=tf.cast(self.momentum, variable.dtype),
            use_nesterov=self.nesterov,
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"momentum": self.momentum, "nesterov": self.nesterov}


class Lars(_WithVelocity):
    """Layer-wise adaptive rate scaling (You et al., arXiv:1708.03888), as MLPerf defines it.

    Biases and batch norm, the variables with one axis, get neither the scaling nor the decay.
    """

    def __init__(
        self,
        learning_rate: Any,
        momentum: float = 0.9,
        l2: float = 1e-4,
        trust: float = 0.001,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum = momentum
        self.l2 = l2
        self.trust = trust

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        rate, gradient = tf.cast(learning_rate, variable.dtype), tf.convert_to_tensor(gradient)
        if len(variable.shape) > 1:
            weights = tf.convert_to_tensor(variable)
            size, slope = tf.norm(weights), tf.norm(gradient)
            ratio = self.trust * size / (slope + self.l2 * size)
            rate *= tf.where((size > 0) & (slope > 0), ratio, 1.0)
            gradient += self.l2 * weights
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=self._velocity(variable),
            lr=rate,
            grad=gradient,
            momentum=tf.cast(self.momentum, variable.dtype),
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "momentum": self.momentum,
            "l2": self.l2,
            "trust": self.trust,
        }
