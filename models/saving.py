"""Lets a network that is built from a few arguments be saved as a `.keras` file."""

import dataclasses
import functools
import json
import typing
from typing import Any, Self

import keras


class SavedByArguments:
    """Makes a model's config its constructor's arguments, which it passes to `remember`.

    It is no keras.Model itself, since Keras rewrites the bases of a functional model's class.
    """

    layers: Any

    def remember(self, **arguments: Any) -> None:
        """Records the constructor's arguments: plain values, dataclasses of them, or functions."""
        config = {"arguments": arguments, "policy": keras.config.dtype_policy().name}
        self._config_json = functools.partial(json.dumps, config, default=_as_json)

    def get_config(self) -> dict[str, Any]:
        frozen = [place for place, layer in enumerate(self.layers) if not layer.trainable]
        return json.loads(self._config_json()) | {"frozen": frozen}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        arguments = keras.saving.deserialize_keras_object(config["arguments"], custom_objects)
        before = keras.config.dtype_policy()
        for name, kind in typing.get_type_hints(cls.__init__).items():
            if isinstance(kind, type) and dataclasses.is_dataclass(kind):
                fields = arguments[name].items()
                arguments[name] = kind(**{k: tuple(v) if type(v) is list else v for k, v in fields})
        keras.config.set_dtype_policy(config["policy"])
        try:
            model = cls(**arguments)
        finally:
            keras.config.set_dtype_policy(before)
        for place in config["frozen"]:
            model.layers[place].trainable = False
        return model


def _as_json(value: Any) -> Any:
    is_data = dataclasses.is_dataclass(value)
    return dataclasses.asdict(value) if is_data else keras.saving.serialize_keras_object(value)
