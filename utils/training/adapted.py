"""What layers know besides their weights: vocabularies, bins, an RNN's state or their own.

Checkpoints hold it under `adapted/NETWORK/LAYER/`. A traced step has it as constants, so a step
must be traced anew when it changes.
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

from official.utils.training.checkpoints import ADAPTED, Values
from official.utils.training.contract import Networks
from official.utils.training.names import named_layers

_log = logging.getLogger(__name__)

_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)


def adapted_in(values: Values) -> Values:
    """That part of a checkpoint's tensors."""
    return {name: value for name, value in values.items() if name.startswith(ADAPTED)}


class Adapted:
    def __init__(self, networks: Networks) -> None:
        layers = {id(layer): (name, layer) for name, layer in networks.items()}
        layers |= {id(layer): (name, layer) for name, layer in named_layers(networks).items()}
        self._layers: dict[str, keras.Layer] = dict(layers.values())
        self._vocabularies: dict[str, tuple[Any, Values]] = {}

    def snapshot(self, *, with_variables: bool = True) -> Values:
        """Without `with_variables`, it leaves out what a traced step reads afresh each time."""
        return {
            f"{ADAPTED}{name}//{key}": value
            for name in self._layers
            for key, value in self._state_of(name, with_variables).items()
        }

    def assign(self, variables: Mapping[str, Any], values: Values) -> None:
        """Puts `values` into the variables of their names and into the layers.

        A layer that has no part in them stays as it was built.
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
                        "%s was built with another %s than its weights were trained with; the "
                        "checkpoint's is used",
                        *(name, next(iter(own)).replace("bin_boundaries", "set of bins")),
                    )
                _put_into(self._layers[name], stored)

    def fingerprint(self) -> str:
        """Changes whenever a traced step would be out of date."""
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


def _put_into(layer: keras.Layer, stored: Values) -> None:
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
    """The arguments of `set_vocabulary`. Keras's own file would lose a token with a line break."""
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
    """Whether the layer's author has given it a format of its own."""
    return not getattr(getattr(layer, method, None), "__module__", "keras.").startswith("keras.")


def _as_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _digest(values: Mapping[str, np.ndarray]) -> str:
    hasher = hashlib.sha256()
    for name in sorted(values):
        hasher.update(name.encode() + values[name].tobytes())
    return hasher.hexdigest()
