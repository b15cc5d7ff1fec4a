"""Describes the input of an exported model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf


@dataclass(frozen=True)
class Serving:
    """Describes how an exported model turns a client's input into the model_fn's features."""

    inputs: Any
    """The specs of a raw batch, which may be ragged, sparse or nested.

    A lone tensor is named `input_tensor`.
    """
    preprocess: Callable[[Any], Any] = lambda inputs: inputs
    """Turns a raw batch into the model_fn's features."""
    label_names: Sequence[str] = ()
    """The name of each class. If given, the export also returns `classes` as names, in `labels`."""
    decode: Callable[[tf.Tensor], tf.Tensor] | None = None
    """Turns the bytes of a file into one raw example. `python -m official predict` needs it."""
    files_by_default: bool = False
    """Whether the main signatures take the bytes of files instead of `inputs`."""
    extra_files: Callable[[Mapping[str, keras.Layer]], Mapping[str, str | bytes]] = (
        lambda networks: {}
    )
    """Returns files to put beside the SavedModel, by name: a vocabulary or converted weights."""
    draw: Callable[[tf.Tensor], tf.Tensor] | None = None
    """Turns a stateless seed into one raw example. `predict` needs it to write samples."""
    from_pixels: Callable[[tf.Tensor], tf.Tensor] | None = None
    """Gives what `decode` would for a picture's upright RGB pixels. It spares encoding them."""
    description: Mapping[str, Any] = field(default_factory=dict)
    """What `decode` and `preprocess` do, as JSON, for the formats that cannot hold them."""
    other_inputs: Callable[[], Mapping[str, "OtherInput"]] = dict
    """Returns further signatures, by name, that take the input in another form."""


@dataclass(frozen=True)
class OtherInput:
    """Describes a further signature of an export, such as one that takes raw text."""

    inputs: Any
    """The specs of a batch."""
    to_features: Callable[[Any], Mapping[str, tf.Tensor]]
    """Turns it into the model_fn's features, which the signature also returns."""
