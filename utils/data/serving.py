"""Describes the input of an exported model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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
