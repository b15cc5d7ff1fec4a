"""Describes the input of an exported model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

if TYPE_CHECKING:
    from tokenizers import Tokenizer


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
    """Gives what `decode` would for the upright RGB pixels of a picture, or of a batch of them."""
    description: Mapping[str, Any] = field(default_factory=dict)
    """What `decode` and `preprocess` do, as JSON, for the formats that cannot hold them."""
    other_inputs: Callable[[], Mapping[str, "OtherInput"]] = dict
    """Returns further signatures, by name, that take the input in another form."""
    tokenized: Callable[[], "Tokenized"] | None = None
    """For a model of texts, returns what its export to ONNX needs."""
    for_int8: Callable[[keras.Model], keras.Model] = lambda network: network
    """Returns the network in the form that is converted to int8, with any ranges it has learned."""


@dataclass(frozen=True)
class OtherInput:
    """Describes a further signature of an export, such as one that takes raw text."""

    inputs: Any
    """The specs of a batch."""
    to_features: Callable[[Any], Mapping[str, tf.Tensor]]
    """Turns it into the model_fn's features, which the signature also returns."""


@dataclass(frozen=True)
class Tokenized:
    """Describes a model of texts for a client that runs the tokenizer itself."""

    tokenizer: "Tokenizer"
    """It truncates and pads as the model needs."""
    to_features: Callable[[Mapping[str, tf.Tensor]], Mapping[str, tf.Tensor]]
    """Turns its `input_ids`, `attention_mask` and `token_type_ids` into the model_fn's features."""
    label_names: Sequence[str] = ()
    per_token: bool = False
    """Whether the predictions are for each token. They may go on past the last one."""
