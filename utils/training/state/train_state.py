"""Holds everything that training changes, as variables with stable names.

tf.train.Checkpoint silently leaves out Keras layers that are held in lists or dicts, so the
state is collected from each network's own list of variables instead.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.utils.errors import InputError
from official.utils.training.contract import ModeKeys, Networks
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.devices.runtime import python_seeded
from official.utils.training.model_fn import ModelFn
from official.utils.training.state.building import Update, build_networks, build_updates
from official.utils.training.weights.checkpoints import Values, inference_weights
from official.utils.training.weights.layer_state import Adapted, adapted_in
from official.utils.training.weights.names import (
    layers_of,
    named_weights,
    own_weights,
    stable_names,
)


class TrainState:
    """Builds a run's networks and optimizers, and copies their variables out and back in."""

    def __init__(
        self, model_fn: ModelFn, params: Any, config: RunConfig, strategy: tf.distribute.Strategy
    ) -> None:
        self._strategy = strategy
        self._new_updates = lambda: build_updates(
            self.networks, model_fn.optimizers_fn(params), config
        )
        self.parts = strategy.num_replicas_in_sync * config.gradient_accumulation_steps
        """The number of parts of a training batch: replicas times accumulation steps."""
        self.warnings: set[str] = set()
        """The warnings that were given about the model_fn, so that none is repeated."""
        with python_seeded(config.seed), strategy.scope():
            keras.utils.set_random_seed(config.seed)  # for TensorFlow's and Keras's generators
            self.networks: Networks = build_networks(model_fn, params, config, self.parts)
            self.updates = self._new_updates()
            self.adapted = Adapted(self.networks)
            self.weights = named_weights(self.networks)
            variables = (each for network in self.networks.values() for each in network.variables)
            self.seeds = _unique(each for each in variables if each.name == "seed_generator_state")
            self.seed_generator = keras.random.SeedGenerator(0)
            """What keras.random draws from when a model_fn gives it no seed."""
            self.seeds.append(self.seed_generator.state)
            self.gradient_norms = {e.name: tf.Variable(0.0, trainable=False) for e in self.updates}
            """The norm of each trained network's last gradient, which is only logged."""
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
        layers = [layer for each in self.networks.values() for layer in layers_of(each)]
        fixed = {id(v) for layer in layers if hasattr(layer, "adapt") for v in layer.weights}
        self.set_in_forward_pass = [v for v in _non_trainable_weights(layers) if id(v) not in fixed]
        """The weights that a forward pass may change."""
        self.batch_norms = [e for e in layers if isinstance(e, keras.layers.BatchNormalization)]
        self.assigned_in: dict[ModeKeys, list[keras.Variable]] = {}
        """The weights and seeds that the model_fn changes, in each mode that was traced."""
        self.may_be_infinite = {
            f"networks/{name}"
            for name, each in self.weights.items()
            if not each.trainable and "float" in each.dtype and not np.isfinite(each.numpy()).all()
        }
        """The weights that hold an infinity on purpose, such as a mask of attention."""
        self._optimizers_copy_weights = any(each.copies_weights for each in self.updates)
        self._optimizers_match_weights = True
        self.slots: dict[str, tf.Variable] = {}
        for index, update in enumerate(self.updates):
            # A constant learning rate is a variable too. It comes from params, and is not saved.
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

    @property
    def trained_batch_norms(self) -> list[keras.Layer]:
        """The batch norms whose statistics training moves, and only inference reads."""
        moving = {id(each) for each in self.statistics}
        return [e for e in self.batch_norms if id(e.moving_mean) in moving and not e.renorm]

    @property
    def per_replica_statistics(self) -> list[keras.Variable]:
        """The statistics that each replica updates from its own examples, also in a teacher."""
        moving = {id(e) for e in (*self.statistics, *self.assigned_in.get(ModeKeys.TRAIN, ()))}
        own = (each for each in self.set_in_forward_pass if each.aggregation == "none")
        return [each for each in own if id(each) in moving and "float" in each.dtype]

    def draws_in(self, mode: ModeKeys) -> bool:
        """Whether the model_fn drew random numbers when it was traced in this mode."""
        return not {*map(id, self.seeds)}.isdisjoint(map(id, self.assigned_in.get(mode, ())))

    def evaluated(self, weight: keras.Variable) -> Any:
        """Returns the variable whose value evaluation uses: the weight's average, if it has one."""
        averages = (each for name, each in self.averages.items() if self.weights[name] is weight)
        return next(averages, weight)

    def statistics_of(self, updates: Iterable[Update]) -> list[keras.Variable]:
        """Returns the float weights that these networks update themselves, as batch norm does."""
        layers = (layer for update in updates for layer in layers_of(self.networks[update.name]))
        return [each for each in _non_trainable_weights(layers) if "float" in each.dtype]

    def snapshot(self) -> Values:
        """Copies all that a checkpoint holds. Dropout seeds are derived from the step instead."""
        return {name: np.array(value) for name, value in self.tensors().items()}

    def tensors(self) -> dict[str, tf.Tensor | np.ndarray]:
        """Returns all that a checkpoint holds, in host memory, without copying a CPU's variables.

        Later steps do not change these tensors: TensorFlow then updates a copy of the variable.
        """
        values = {f"averages/{name}": value for name, value in self._finalized_weights().items()}
        for name, variable in self._saved.items():
            value = variable.read_value()
            with tf.device("CPU:0"):
                values[name] = tf.identity(value)
        return values | self.adapted.snapshot()

    def load(self, values: Values, source: str) -> None:
        """Restores a snapshot. If it does not match the model, it raises and changes nothing."""
        derived = {f"averages/{name}" for name in self._finalized_names()} - {*self._saved}
        adapted = adapted_in(values)
        own = {k: v for k, v in values.items() if k not in derived and k not in adapted}
        _require_match(self._saved, own, source)
        self.adapted.assign(self._saved, own | adapted)
        self.diverged_at.assign(0)
        self._optimizers_match_weights = True

    def load_for_inference(self, values: Values, source: str) -> None:
        """Restores the weights and the step, whatever optimizers wrote the snapshot."""
        weights = inference_weights(values)
        _require_match(self.weights, weights, source)
        self.assign_weights(weights | adapted_in(values))
        self.global_step.assign(values["global_step"])

    def assign_weights(self, weights: Values) -> None:
        """Sets the weights and their averages. `weights` may include an `Adapted.snapshot`."""
        self.adapted.assign(self.weights, weights)
        self._optimizers_match_weights = False
        for name in self.averages.keys() & weights.keys():
            self.averages[name].assign(weights[name])

    def start_from_weights(self) -> None:
        """Refreshes the averages' and optimizers' copies of the weights before the first step."""
        for name, average in self.averages.items():
            average.assign(self.weights[name].numpy())
        if self._optimizers_copy_weights:
            with self._strategy.scope():
                for old, new in zip(self.updates, self._new_updates(), strict=True):
                    old.optimizer.set_weights([each.numpy() for each in new.optimizer.variables])
        self._optimizers_match_weights = True

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Swaps the moving averages of the weights, if there are any, into the networks.

        When the block ends, the weights and the states of stateful RNNs are restored.
        """
        averages = self._averages()
        trained = {name: self.weights[name].numpy() for name in averages}
        trained |= {k: v for k, v in self.adapted.snapshot().items() if "//states/" in k}
        try:
            for name, average in averages.items():
                self.weights[name].assign(average)
            yield
        finally:
            self.adapted.assign(self.weights, trained)

    def weights_sha256(self) -> str:
        """Returns a digest of the weights that evaluation uses, in the networks' order."""
        digest, averages = hashlib.sha256(), self._averages()
        for name, variable in self.weights.items():
            digest.update(np.asarray(averages.get(name, variable)).tobytes())
        return digest.hexdigest()

    def _averages(self) -> Values:
        averages = {name: each.numpy() for name, each in self.averages.items()}
        return self._finalized_weights() | averages

    def _finalized_names(self) -> list[str]:
        owned = {id(v) for each in self.updates if each.finalizes_weights for v in each.variables}
        return [name for name, variable in self.weights.items() if id(variable) in owned]

    def _finalized_weights(self) -> Values:
        """Returns the weights that Keras's `fit` would put in place when training ends, if any."""
        names = self._finalized_names()
        if not (names and self._optimizers_match_weights and self.step):
            return {}
        trained = {name: self.weights[name].numpy() for name in names}
        with self._strategy.scope():
            for update in (each for each in self.updates if each.finalizes_weights):
                update.optimizer.finalize_variable_values(update.variables)
        final = {name: np.asarray(self.weights[name].numpy()) for name in names}
        for name, value in trained.items():
            self.weights[name].assign(value)
        return final


def _non_trainable_weights(layers: Iterable[keras.Layer]) -> list[keras.Variable]:
    """Returns the weights that no optimizer trains, in those layers that are not frozen."""
    unfrozen = _unique(v for layer in layers if layer.trainable for v in own_weights(layer))
    return [each for each in unfrozen if not each.trainable]


def _unique(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    return list({id(variable): variable for variable in variables}.values())


def _require_match(variables: Mapping[str, Any], values: Values, source: str) -> None:
    faults = [
        f"{name} has shape {values[name].shape}, but the model needs {tuple(variable.shape)}"
        if name in values
        else f"{name} is missing"
        for name, variable in variables.items()
        if name not in values or values[name].shape != tuple(variable.shape)
    ]
    unused = [f"{name} is not in the model" for name in values if name not in variables]
    if faults or unused:
        raise InputError(
            f"{source} does not fit this model: {len(variables) - len(faults)} variables matched, "
            f"{len(faults)} missing, {len(unused)} unused; {(faults + unused)[0]}"
        )
