"""Describes the input of an exported model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf


@dataclass(frozen=True)
class Serving:
    """How an exported model gets from what a client sends to the model_fn's features."""

    inputs: tf.TensorSpec | Mapping[str, tf.TensorSpec]
    """A raw batch. A lone tensor is named `input_tensor`."""
    preprocess: Callable[[Any], Any] = lambda inputs: inputs
    """From a raw batch to features."""
    label_names: Sequence[str] = ()
    """Turns the prediction `classes` into another, `labels`."""
    decode: Callable[[tf.Tensor], tf.Tensor] | None = None
    """From the bytes of a file to one raw example. `python -m official predict` needs it."""
    files_by_default: bool = False
    """Whether the main signatures take files too, rather than `inputs`."""
    extra_files: Callable[[Mapping[str, keras.Layer]], Mapping[str, str | bytes]] = (
        lambda networks: {}
    )
    """What to put beside the SavedModel, by name: a vocabulary, or weights in another format."""
    draw: Callable[[tf.Tensor], tf.Tensor] | None = None
    """From a stateless seed to one raw example. With it, `predict` writes samples."""
