"""What an exported file takes: pixels, preprocessed images or token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from official.utils.data.serving import Serving, Tokenized

IMAGES, TOKENIZER_FILE = "images", "tokenizer.json"
_BEFORE_AN_IMAGE = (
    "Turn the image upright as its EXIF orientation says, put it on white if it is transparent, "
    "and convert it to RGB."
)
_TOKEN_INPUTS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}
"""The inputs of a text model's file, with the field of the tokenizer's Encoding that each takes."""
_RGB_IMAGES = tf.TensorSpec([None, None, None, 3], tf.uint8)
_TRIAL_IMAGES, _TRIAL_SIDE = 4, 300
_TRIAL_TEXTS = [("Who?", "Ann wrote a fine book in Lima. " * 70), ("Why", "Because.")]

Tensors = Mapping[str, Any]
Predict = Callable[[Any], Tensors]
"""From a batch of the model_fn's features to its predictions."""


@dataclass(frozen=True)
class Interface:
    """The inputs of a file, what it is to compute from them, and what a client must know."""

    inputs: Mapping[str, tf.TensorSpec]
    function: Callable[[Tensors], Tensors]
    trial: Mapping[str, np.ndarray]
    """A made-up batch, on which the file is compared with `function`."""
    labels: Sequence[str]
    description: Mapping[str, Any]
    beside: Mapping[str, str] = field(default_factory=dict)
    """Further files that a client needs, by name."""


def of_pixels(predict: Predict, serving: Serving) -> Interface:
    """The file does all the preprocessing. With `from_pixels`, it takes RGB images of any size."""
    spec = _RGB_IMAGES if serving.from_pixels else serving.inputs
    return Interface(
        {IMAGES: spec},
        lambda inputs: predict(_preprocessed(inputs[IMAGES], serving)),
        {IMAGES: _trial_pixels(serving)},
        serving.label_names,
        _of_images(spec) | {"preprocessing_in_the_file": dict(serving.description)},
    )


def of_preprocessed_images(predict: Predict, serving: Serving) -> Interface:
    """The file takes the network's own input, and its description says how to make that."""
    images = np.asarray(_preprocessed(tf.constant(_trial_pixels(serving)), serving))
    spec = tf.TensorSpec([None, *images.shape[1:]])
    return Interface(
        {IMAGES: spec},
        lambda inputs: predict(inputs[IMAGES]),
        {IMAGES: images},
        serving.label_names,
        _of_images(spec) | {"preprocessing": dict(serving.description)},
    )


def of_tokens(predict: Predict, text: Tokenized) -> Interface:
    """The file takes what the tokenizer beside it gives."""

    def function(inputs: Tensors) -> Tensors:
        outputs, length = predict(text.to_features(inputs)), tf.shape(inputs["input_ids"])[1]
        return {k: each[:, :length] if text.per_token else each for k, each in outputs.items()}

    spec, encoded = tf.TensorSpec([None, None], tf.int64), text.tokenizer.encode_batch(_TRIAL_TEXTS)
    trial = {
        name: np.array([getattr(each, attribute) for each in encoded], np.int64)
        for name, attribute in _TOKEN_INPUTS.items()
    }
    about = {
        "inputs": [_described(name, spec) for name in trial],
        "first": f"Encode the texts with {TOKENIZER_FILE}, which also truncates and pads them.",
    }
    beside = {TOKENIZER_FILE: text.tokenizer.to_str()}
    return Interface(dict.fromkeys(trial, spec), function, trial, text.label_names, about, beside)


def _of_images(spec: tf.TensorSpec) -> dict[str, Any]:
    return {"input": _described(IMAGES, spec), "first": _BEFORE_AN_IMAGE}


def _described(name: str, spec: tf.TensorSpec) -> dict[str, Any]:
    return {"name": name, "dtype": spec.dtype.name, "shape": spec.shape.as_list()}


def _preprocessed(pixels: tf.Tensor, serving: Serving) -> Any:
    return serving.preprocess(serving.from_pixels(pixels) if serving.from_pixels else pixels)


def _trial_pixels(serving: Serving) -> np.ndarray:
    """Random patches of colour, at the size to which images are resized.

    Two runtimes round a few resized pixels differently, which would hide a fault in the network.
    """
    side = serving.description.get("short_side", _TRIAL_SIDE)
    sides = serving.description.get("stretch_to", (side, side + 3))
    sides = [fixed or free for fixed, free in zip(serving.inputs.shape[1:3], sides, strict=True)]
    channels = 3 if serving.from_pixels else serving.inputs.shape[3]
    coarse = np.random.default_rng(0).uniform(0, 255, (_TRIAL_IMAGES, 6, 6, channels))
    return np.asarray(tf.image.resize(coarse, sides)).astype(np.uint8)
