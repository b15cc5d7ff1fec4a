"""Builds a model's networks and optimizers for a run, and refuses those that it cannot train."""

import logging
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from official import _internals as internals
from official.utils.errors import InputError
from official.utils.training.contract import (
    EstimatorSpec,
    Networks,
    Optimizers,
    each_optimizer,
    term_key,
)
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.model_fn import ModelFn, precision
from official.utils.training.weights.names import layers_of, own_weights

_log = logging.getLogger(__name__)

FP16_LOSS_SCALE = 128


@dataclass(frozen=True)
class Update:
    """An optimizer, and the variables that it trains in the network `name`."""

    name: str
    optimizer: keras.Optimizer
    variables: list[keras.Variable]
    every: int
    """The optimizer runs when the global step is a multiple of this."""

    @property
    def global_clipnorm(self) -> float | None:
        limits = {each.global_clipnorm for each in internals.inner_optimizers(self.optimizer)}
        return limits.pop() if len(limits) == 1 else None

    @property
    def finalizes_weights(self) -> bool:
        """Whether Keras's `fit` replaces the weights when training ends, as with `use_ema`."""
        usual = keras.Optimizer.finalize_variable_values
        return any(
            each.use_ema or type(each).finalize_variable_values is not usual
            for each in internals.inner_optimizers(self.optimizer)
        )

    @property
    def copies_weights(self) -> bool:
        """Whether the optimizer starts with a copy of the weights, as ScheduleFreeAdamW does."""
        if isinstance(internals.inner_optimizers(self.optimizer)[0], internals.Optimizer):
            return False
        by_size = sorted(self.variables, key=lambda each: math.prod(each.shape))
        sample = next((each.numpy() for each in by_size if np.any(each.numpy())), np.ones(0))
        slots = (each for each in self.optimizer.variables if each.shape == np.shape(sample))
        return any(np.array_equal(each.numpy(), sample) for each in slots)


def build_networks(model_fn: ModelFn, params: Any, config: RunConfig, parts: int = 1) -> Networks:
    """Builds the networks for a run in which each batch is split into `parts`."""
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
            if parts > 1:
                _require_splittable(layer)
                internals.make_losses_thread_local(layer)
    return networks


def _require_splittable(layer: keras.Layer) -> None:
    """Refuses a layer that needs to see the whole batch at once."""
    if isinstance(layer, keras.layers.RNN) and layer.stateful:
        reason = "is stateful, and so keeps a state for each row of a whole batch"
    elif any(each.overwrite_with_gradient for each in own_weights(layer)):
        reason = "has a weight with overwrite_with_gradient, which cannot be added up"
    else:
        return
    raise InputError(
        f"the layer {layer.name!r} {reason}. Train it on one replica, without "
        "gradient_accumulation_steps"
    )


def build_updates(networks: Networks, optimizers: Optimizers, config: RunConfig) -> list[Update]:
    """Builds each optimizer for its variables, with loss scaling if the run needs it."""
    scale = config.loss_scale or (FP16_LOSS_SCALE if config.dtype == "fp16" else 1)
    updates = []
    for name, subset, every in each_optimizer(optimizers):
        if name not in networks:
            raise InputError(f"optimizer {name!r} matches none of the networks {list(networks)}")
        optimizer = subset.optimizer
        variables = list(filter(subset.select, networks[name].trainable_variables))
        if not variables:
            raise InputError(f"an optimizer of network {name!r} has no variable to train")
        if any(each.gradient_accumulation_steps for each in internals.inner_optimizers(optimizer)):
            raise InputError("set gradient_accumulation_steps on the run, not the optimizer")
        is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        if is_scaled and config.loss_scale:
            optimizer.initial_scale = config.loss_scale
        elif not is_scaled and (scale != 1 or config.dtype == "fp16"):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=scale)
        elif not (is_scaled or optimizer.loss_scale_factor) and _is_mixed_float16(networks[name]):
            _log.warning(
                "network %r computes in float16 without the loss scaling that Keras's fit would "
                "add, so small gradients are lost. Set dtype=fp16",
                name,
            )
        optimizer.build(variables)
        updates.append(Update(name, optimizer, variables, every))
    return updates


def require_one_optimizer_each(networks: Networks, updates: list[Update]) -> None:
    """Refuses to train a network with a trainable variable that is in no Subset, or in two."""
    counts = Counter((each.name, id(variable)) for each in updates for variable in each.variables)
    trained = dict.fromkeys(each.name for each in updates)
    for name, variable in ((n, v) for n in trained for v in networks[n].trainable_variables):
        if not any(counts[owner, id(variable)] for owner in trained):
            raise InputError(
                f"no Subset of network {name!r} selects {variable.path}, so it would never train. "
                "Select it, or set trainable = False on it or its layer where you build the network"
            )
        if counts[name, id(variable)] > 1:
            raise InputError(
                f"several optimizers of network {name!r} would each train {variable.path}. Give "
                "each a Subset(optimizer, select), and let only one `select` be true for it"
            )


def require_tied_weights_to_train_once(spec: EstimatorSpec, updates: list[Update]) -> None:
    """Refuses a variable that two networks with one loss share, since it would take two steps."""
    owners: dict[tuple[Any, ...], str] = {}
    for update in updates:
        loss = frozenset(map(term_key, spec.terms(update.name)))
        for variable in update.variables:
            if (other := owners.setdefault((loss, id(variable)), update.name)) != update.name:
                raise InputError(
                    f"networks {other!r} and {update.name!r} share {variable.path} and their loss, "
                    "so it would train twice. Give one of them Subset(optimizer, select), with a "
                    "`select` that is false for it"
                )


def _is_mixed_float16(network: keras.Layer) -> bool:
    return any(each.dtype_policy.name == "mixed_float16" for each in layers_of(network))
