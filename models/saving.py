"""Lets a network that is built from a few arguments be saved as a `.keras` file."""

import dataclasses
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
        """Records the constructor's arguments, which are plain values or dataclasses of them."""
        config = {"arguments": arguments, "policy": keras.config.dtype_policy().name}
        self._config_json = json.dumps(config, default=dataclasses.asdict)

    def get_config(self) -> dict[str, Any]:
        frozen = [place for place, layer in enumerate(self.layers) if not layer.trainable]
        return json.loads(self._config_json) | {"frozen": frozen}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        arguments, before = dict(config["arguments"]), keras.config.dtype_policy()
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
