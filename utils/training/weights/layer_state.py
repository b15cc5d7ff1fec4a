"""Saves and restores layer state that is not a weight: vocabularies, bins and RNN states.

A layer with a saving format of its own is covered too. Checkpoints hold this state under
`adapted/NETWORK/LAYER/`. A traced step holds it as constants, so the step must be traced again when
the state changes.
"""

import hashlib
import json
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from official.utils.training.contract import Networks
from official.utils.training.weights.checkpoints import ADAPTED, Values
from official.utils.training.weights.names import named_layers

_log = logging.getLogger(__name__)

_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)


def adapted_in(values: Values) -> Values:
    """Returns the entries of a checkpoint that hold such layer state."""
    return {name: value for name, value in values.items() if name.startswith(ADAPTED)}


class Adapted:
    """Reads and writes that state for all the layers of some networks."""

    def __init__(self, networks: Networks) -> None:
        layers = {id(layer): (name, layer) for name, layer in networks.items()}
        layers |= {id(layer): (name, layer) for name, layer in named_layers(networks).items()}
        self._layers: dict[str, keras.Layer] = dict(layers.values())
        self._vocabularies: dict[str, tuple[Any, Values]] = {}

    def snapshot(self, *, with_variables: bool = True) -> Values:
        """Copies the state. Without `with_variables`, only what a trace holds as constants."""
        return {
            f"{ADAPTED}{name}//{key}": value
            for name in self._layers
            for key, value in self._state_of(name, with_variables).items()
        }

    def assign(self, variables: Mapping[str, Any], values: Values) -> None:
        """Assigns `values` to the variables of the same names, and restores the layers' state.

        A layer that has no entry in `values` stays as it was built.
        """
        self._load(adapted_in(values))
        for name, value in values.items():
            if not name.startswith(ADAPTED):
                variables[name].assign(value)
        for layer in self._normalizations():  # which compute with copies of their weights
            layer.finalize_state()

    def _load(self, values: Values) -> None:
        by_layer: dict[str, Values] = {}
        for full_name, value in values.items():
            name, _, key = full_name.removeprefix(ADAPTED).partition("//")
            by_layer.setdefault(name, {})[key] = value
        for name, stored in by_layer.items():
            if name in self._layers and _digest(own := self._state_of(name)) != _digest(stored):
                if own.keys() & {"vocabulary", "bin_boundaries"}:
                    _log.warning(
                        "%s was built with a different %s from the one in the checkpoint; the "
                        "checkpoint's is used",
                        *(name, next(iter(own)).replace("bin_boundaries", "set of bins")),
                    )
                _restore(self._layers[name], stored)

    def fingerprint(self) -> str:
        """Returns a hash that changes whenever a step would have to be traced again."""
        moments = [(each.mean, each.variance) for each in self._normalizations() if each.built]
        constants = {str(n): np.asarray(each, np.float64) for n, each in enumerate(moments)}
        return _digest(self.snapshot(with_variables=False) | constants)

    def _normalizations(self) -> list[keras.Layer]:
        return [e for e in self._layers.values() if isinstance(e, keras.layers.Normalization)]

    def _state_of(self, name: str, with_variables: bool = True) -> Values:
        layer = self._layers[name]
        if isinstance(layer, _LOOKUPS):
            # Reading a vocabulary is slow, so it is cached until the layer gets a new table.
            if self._vocabularies.get(name, (None,))[0] is not layer.lookup_table:
                self._vocabularies[name] = layer.lookup_table, _vocabulary_of(layer)
            return self._vocabularies[name][1]
        if isinstance(layer, keras.layers.Discretization):
            bins = layer.bin_boundaries
            return {} if bins is None else {"bin_boundaries": _as_json(np.asarray(bins).tolist())}
        if isinstance(layer, keras.layers.RNN) and layer.stateful and with_variables:
            states = enumerate(keras.tree.flatten(layer.states))
            return {f"states/{number}": each.numpy() for number, each in states}
        store: dict[str, Any] = {}
        if _overrides(layer, "load_own_variables"):
            layer.save_own_variables(store)
        state = {
            f"variables/{key}": np.asarray(value)
            for key, value in store.items()
            if with_variables or not getattr(value, "trainable", False)
        }
        return state | (_assets_of(layer) if _overrides(layer, "load_assets") else {})


def _restore(layer: keras.Layer, stored: Values) -> None:
    def under(prefix: str) -> Values:
        return {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}

    if "vocabulary" in stored:
        layer.set_vocabulary(*json.loads(stored["vocabulary"].tobytes()))
    if "bin_boundaries" in stored:
        layer.bin_boundaries = json.loads(stored["bin_boundaries"].tobytes())
    for number, value in under("states/").items():
        if (state := keras.tree.flatten(layer.states)[int(number)]).shape == value.shape:
            state.assign(value)
    if store := under("variables/"):
        layer.load_own_variables(store)
    if assets := under("assets/"):
        with tempfile.TemporaryDirectory() as folder:
            for name, content in assets.items():
                Path(folder, Path(name).name).write_bytes(content.tobytes())
            layer.load_assets(folder)


def _vocabulary_of(layer: keras.Layer) -> Values:
    """Returns the arguments of `set_vocabulary`. Keras's own file loses tokens with line breaks."""
    if not layer.get_vocabulary(include_special_tokens=False):
        return {}
    tokens = [
        each.item() if isinstance(each, np.generic) else each for each in layer.get_vocabulary()
    ]
    has_idf = layer.output_mode == "tf_idf"
    idf = layer.idf_weights.numpy()[: len(tokens)].tolist() if has_idf else None
    return {"vocabulary": _as_json([tokens, idf])}


def _assets_of(layer: keras.Layer) -> Values:
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        return {
            f"assets/{each.name}": np.fromfile(each, np.uint8) for each in Path(folder).iterdir()
        }


def _overrides(layer: keras.Layer, method: str) -> bool:
    """Whether the layer defines `method` itself, instead of inheriting it from Keras."""
    return not getattr(getattr(layer, method, None), "__module__", "keras.").startswith("keras.")


def _as_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _digest(values: Mapping[str, np.ndarray]) -> str:
    hasher = hashlib.sha256()
    for name in sorted(values):
        hasher.update(name.encode() + values[name].tobytes())
    return hasher.hexdigest()
