"""Optimizers that the reference recipes need and Keras lacks."""

from typing import Any

import keras
import tensorflow as tf

from official import _internals as internals
from official.utils.errors import InputError


class _Base(internals.Optimizer):
    """Keeps a subclass's hyperparameters for its Keras config, and its slots for each variable."""

    slot_names: tuple[str, ...] = ("velocity",)

    def __init__(self, learning_rate: Any, hyperparameters: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self._names = tuple(hyperparameters)
        for name, value in hyperparameters.items():
            setattr(self, name, value)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {name: getattr(self, name) for name in self._names}

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self._slots = self.add_optimizer_variables(variables, self.slot_names)

    def slots_of(self, variable: Any) -> list[keras.Variable]:
        return [slots[self.index_of(variable)] for slots in self._slots]


class Momentum(_Base):
    """SGD with momentum as TensorFlow 1 and PyTorch define it, in one fused op.

    velocity = momentum * velocity + gradient; weight -= rate * velocity. Keras's SGD keeps the
    rate inside the velocity, and so takes other steps whenever the rate changes.
    """

    def __init__(
        self, learning_rate: Any, momentum: float = 0.9, nesterov: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, {"momentum": momentum, "nesterov": nesterov}, **kwargs)

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=self.slots_of(variable)[0].handle,
            lr=tf.cast(learning_rate, variable.dtype),
            grad=tf.convert_to_tensor(gradient),
            momentum=tf.cast(self.momentum, variable.dtype),
            use_nesterov=self.nesterov,
        )


class Lars(_Base):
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
        super().__init__(learning_rate, {"momentum": momentum, "l2": l2, "trust": trust}, **kwargs)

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
            accum=self.slots_of(variable)[0].handle,
            lr=rate,
            grad=gradient,
            momentum=tf.cast(self.momentum, variable.dtype),
        )


class Muon(_Base):
    """Nesterov momentum whose step is made orthogonal (Jordan et al., 2024).

    It is for the kernels of hidden layers, each taken as a matrix with a column for each output.
    Give biases, norms, embeddings and the last layer to another optimizer, through `Subset`.
    `renormalize` first scales a kernel to a mean square column length of 1, in place of weight
    decay; that suits a kernel which a normalisation follows.
    """

    def __init__(
        self,
        learning_rate: Any,
        momentum: float = 0.95,
        newton_steps: int = 5,
        renormalize: bool = False,
        **kwargs: Any,
    ) -> None:
        own = {"momentum": momentum, "newton_steps": newton_steps, "renormalize": renormalize}
        super().__init__(learning_rate, own, **kwargs)

    def build(self, variables: list[keras.Variable]) -> None:
        if vectors := [each.path for each in variables if len(each.shape) < 2]:
            raise InputError(f"Muon trains matrices; give {vectors[0]} to another optimizer")
        super().build(variables)

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        gradient, weights = tf.convert_to_tensor(gradient), tf.convert_to_tensor(variable)
        (stored,), outputs = self.slots_of(variable), variable.shape[-1]
        velocity = self.momentum * stored + gradient
        self.assign(stored, velocity)
        ahead = tf.reshape(gradient + self.momentum * velocity, [-1, outputs])
        step = tf.reshape(orthogonalized(ahead, self.newton_steps), variable.shape)
        if self.renormalize:
            weights *= tf.math.divide_no_nan(outputs**0.5, tf.norm(weights))
        self.assign(variable, weights - tf.cast(learning_rate, variable.dtype) * step)


def orthogonalized(matrix: tf.Tensor, steps: int) -> tf.Tensor:
    """Returns `matrix` with the same singular vectors, and singular values driven towards 1.

    This Newton-Schulz iteration has Jordan's coefficients, which give up convergence for speed:
    five steps bring most to between 0.7 and 1.2.
    """
    if matrix.shape[0] < matrix.shape[1]:
        return tf.transpose(orthogonalized(tf.transpose(matrix), steps))
    matrix = tf.math.divide_no_nan(matrix, tf.norm(matrix))
    for _ in range(steps):
        gram = tf.matmul(matrix, matrix, transpose_a=True)
        matrix = 3.4445 * matrix + matrix @ (2.0315 * gram @ gram - 4.7750 * gram)
    return matrix


class _WithMoments(_Base):
    """Keeps Adam's two moments. Variables with one axis, biases and norms, get no weight decay."""

    slot_names = ("m", "v")

    def __init__(
        self,
        learning_rate: Any,
        decay_rate: float = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        own = {"decay_rate": decay_rate, "beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        super().__init__(learning_rate, own, **kwargs)

    def clip_by_global_norm(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        """Uses TensorFlow's op, which takes the norm in one pass and so is faster than Keras."""
        return list(tf.clip_by_global_norm(gradients, self.global_clipnorm)[0])


class AdamWeightDecay(_WithMoments):
    """BERT's optimizer: AdamW without bias correction, in a fused op.

    weight -= rate * (m / (sqrt(v) + epsilon) + decay_rate * weight)
    """

    def _powers(self) -> tuple[Any, Any]:
        """Returns the powers of the betas for bias correction. Zeros turn the correction off."""
        return 0.0, 0.0

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        powers = self._powers()
        rate, (mean, square) = tf.cast(learning_rate, variable.dtype), self.slots_of(variable)
        if self.decay_rate and len(variable.shape) > 1:
            variable.assign_sub(variable * (rate * self.decay_rate))
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=mean.handle,
            v=square.handle,
            beta1_power=powers[0],
            beta2_power=powers[1],
            lr=rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=tf.convert_to_tensor(gradient),
        )


class Adam(AdamWeightDecay):
    """Adam as TensorFlow 1 defines it, with bias correction and no decay, in a fused op."""

    def __init__(self, learning_rate: Any, **kwargs: Any) -> None:
        super().__init__(learning_rate, **{"decay_rate": 0.0, "epsilon": 1e-8} | kwargs)

    def rate_of_step(self, learning_rate: Any) -> Any:
        """Returns the learning rate times Adam's bias correction, which all variables share."""
        count = tf.cast(self.iterations + 1, tf.float32)
        correction = tf.sqrt(1 - self.beta_2**count) / (1 - self.beta_1**count)
        return learning_rate * correction


class AdamW(AdamWeightDecay):
    """AdamW (Loshchilov and Hutter, arXiv:1711.05101), with bias correction, in a fused op."""

    def __init__(self, learning_rate: Any, decay_rate: float = 0.01, **kwargs: Any) -> None:
        super().__init__(learning_rate, decay_rate, **{"epsilon": 1e-8} | kwargs)

    def _powers(self) -> tuple[Any, Any]:
        count = tf.cast(self.iterations + 1, tf.float32)
        return self.beta_1**count, self.beta_2**count


class Lamb(_WithMoments):
    """Layer-wise adaptive moments (You et al., arXiv:1904.00962), as MLPerf's BERT has them.

    Unlike in Keras's Lamb, the decay is inside the trust ratio, and one-axis variables have none.
    """

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        gradient, weights = tf.convert_to_tensor(gradient), tf.convert_to_tensor(variable)
        mean, square = self.slots_of(variable)
        first = self.beta_1 * mean + (1 - self.beta_1) * gradient
        second = self.beta_2 * square + (1 - self.beta_2) * tf.square(gradient)
        self.assign(mean, first)
        self.assign(square, second)
        count = tf.cast(self.iterations + 1, variable.dtype)
        deviation = tf.sqrt(second / (1 - self.beta_2**count))
        step = first / (1 - self.beta_1**count) / (deviation + self.epsilon)
        rate = tf.cast(learning_rate, variable.dtype)
        if len(variable.shape) > 1:
            step += self.decay_rate * weights
            size, length = tf.norm(weights), tf.norm(step)
            rate *= tf.where((size > 0) & (length > 0), size / length, 1.0)
        self.assign_sub(variable, rate * step)
