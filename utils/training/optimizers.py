"""Optimizers that the reference recipes need and Keras lacks."""

from typing import Any

import keras
import tensorflow as tf


class Momentum(keras.Optimizer):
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

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=self.velocities[self._get_variable_index(variable)].handle,
            lr=tf.cast(learning_rate, variable.dtype),
            grad=tf.convert_to_tensor(gradient),
            momentum=tf.cast(self.momentum, variable.dtype),
            use_nesterov=self.nesterov,
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"momentum": self.momentum, "nesterov": self.nesterov}
