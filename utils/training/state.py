"""Everything that training changes, as variables with stable names.

tf.train.Checkpoint silently leaves out Keras layers that are held in lists or dicts, so the
state is collected from each network's own list of variables instead.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.utils.errors import InputError
from official.utils.training.checkpoints import Values, inference_weights
from official.utils.training.contract import Networks, Optimizers, each_optimizer
from official.utils.training.model_fn import ModelFn, precision
from official.utils.training.names import layers_of, named_weights, own_weights, stable_names
from official.utils.training.run_config import RunConfig
from official.utils.training.runtime import python_seeded

FP16_LOSS_SCALE = 128


@dataclass(frozen=True)
class Update:
    """One optimizer and the variables of network `name` that it owns."""

    name: str
    optimizer: keras.Optimizer
    variables: list[keras.Variable]
    every: int
    """It acts when the global step is a multiple of this."""


class TrainState:
    def __init__(
        self, model_fn: ModelFn, params: Any, config: RunConfig, strategy: tf.distribute.Strategy
    ) -> None:
        with python_seeded(config.seed), strategy.scope():
            keras.utils.set_random_seed(config.seed)  # for TensorFlow's and Keras's generators
            self.networks = build_networks(model_fn, params, config)
            self.updates = list(_updates(self.networks, model_fn.optimizers_fn(params), config))
            self.weights = named_weights(self.networks)
            self.seeds = _unique(
                variable
                for network in self.networks.values()
                for variable in network.variables
                if variable.name == "seed_generator_state"
            )
            self.statistics = self.statistics_of(self.updates)
            trained = [variable for update in self.updates for variable in update.variables]
            changing = {id(variable) for variable in trained + self.statistics}
            self.averages = {
                name: tf.Variable(variable.numpy(), trainable=False)
                for name, variable in self.weights.items()
                if config.ema_decay and id(variable) in changing
            }
            self.global_step, self.examples, self.diverged_at = (
                tf.Variable(0, dtype=tf.int64, trainable=False) for _ in range(3)
            )
        self.slots: dict[str, tf.Variable] = {}
        for index, update in enumerate(self.updates):
            # A constant rate is a variable too, but it is for params to decide.
            slots = [each for each in update.optimizer.variables if each.name != "learning_rate"]
            for name, slot in zip(stable_names(each.name for each in slots), slots, strict=True):
                self.slots[f"{index}/{name}"] = slot.value
        self._saved = {"global_step": self.global_step}
        self._saved |= {f"networks/{name}": each.value for name, each in self.weights.items()}
        self._saved |= {f"averages/{name}": each for name, each in self.averages.items()}
        self._saved |= {f"optimizers/{name}": each for name, each in self.slots.items()}

    @property
    def step(self) -> int:
        return int(self.global_step.numpy())

    def statistics_of(self, updates: Iterable[Update]) -> list[keras.Variable]:
        """What their networks' layers update by themselves: batch norm's moving statistics."""
        return _unique(
            variable
            for update in updates
            for layer in layers_of(self.networks[update.name])
            for variable in own_weights(layer)
            if layer.trainable and not variable.trainable and "float" in variable.dtype
        )

    def snapshot(self) -> Values:
        """A copy of everything that a checkpoint holds. Dropout seeds follow from the step."""
        return {name: np.asarray(variable.numpy()) for name, variable in self._saved.items()}

    def load(self, values: Values, source: str) -> None:
        """Restores a snapshot whole, or changes nothing."""
        _require_match(self._saved, values, source)
        for name, variable in self._saved.items():
            variable.assign(values[name])
        self.diverged_at.assign(0)

    def load_for_inference(self, values: Values, source: str) -> None:
        """Restores the weights and the step, whatever optimizers wrote the snapshot."""
        weights = inference_weights(values)
        _require_match(self.weights, weights, source)
        self.assign_weights(weights)
        self.global_step.assign(values["global_step"])

    def assign_weights(self, weights: Values) -> None:
        for name, value in weights.items():
            self.weights[name].assign(value)
            if name in self.averages:
                self.averages[name].assign(value)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside, the networks hold the moving averages of their weights, if there are any."""
        trained = {name: self.weights[name].numpy() for name in self.averages}
        try:
            for name, average in self.averages.items():
                self.weights[name].assign(average.numpy())
            yield
        finally:
            for name, value in trained.items():
                self.weights[name].assign(value)

    def weights_sha256(self) -> str:
        """A digest of the weights that evaluation uses, in the networks' order."""
        digest = hashlib.sha256()
        for name, variable in self.weights.items():
            digest.update(np.asarray(self.averages.get(name, variable).numpy()).tobytes())
        return digest.hexdigest()


def build_networks(model_fn: ModelFn, params: Any, config: RunConfig) -> Networks:
    with precision(config.dtype):
        networks = model_fn.networks_fn(params)
    for name, network in networks.items():
        if not network.built:
            raise InputError(f"network {name!r} is not built: give it a keras.Input, or call it")
        for layer in layers_of(network):
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.synchronized |= config.sync_batch_norm
                if layer.synchronized and config.xla:
                    raise InputError(f"xla cannot compile the synchronized layer {layer.name!r}")
    return networks


def _unique(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    return list({id(variable): variable for variable in variables}.values())


def _updates(networks: Networks, optimizers: Optimizers, config: RunConfig) -> Iterator[Update]:
    scale = config.loss_scale or (FP16_LOSS_SCALE if config.dtype == "fp16" else 1)
    for name, subset, every in each_optimizer(optimizers):
        if name not in networks:
            raise InputError(f"optimizer {name!r} has no network; there are {list(networks)}")
        optimizer = subset.optimizer
        variables = list(filter(subset.select, networks[name].trainable_variables))
        if not variables:
            raise InputError(f"an optimizer of network {name!r} has no variable to train")
        if optimizer.gradient_accumulation_steps:
            raise InputError("set gradient_accumulation_steps on the run, not the optimizer")
        if scale != 1 or config.dtype == "fp16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=scale)
        optimizer.build(variables)
        yield Update(name, optimizer, variables, every)


def _require_match(variables: Mapping[str, Any], values: Values, source: str) -> None:
    faults = [
        f"{name} is {values[name].shape} there but {tuple(variable.shape)} here"
        if name in values
        else f"{name} is not there"
        for name, variable in variables.items()
        if name not in values or values[name].shape != tuple(variable.shape)
    ]
    unused = [f"{name} is only there" for name in values if name not in variables]
    if faults or unused:
        raise InputError(
            f"{source} does not fit this model: {len(variables) - len(faults)} variables matched, "
            f"{len(faults)} missing, {len(unused)} unused; {(faults + unused)[0]}"
        )
