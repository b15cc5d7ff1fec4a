"""Describes BERT's export, whose folder is both a SavedModel and a model for transformers."""

from collections.abc import Callable, Mapping, Sequence

import safetensors.numpy
import tensorflow as tf

from official.bert import tokenization
from official.bert.pretrained import variants, weight_names
from official.bert.pretrained.initial_model import ConfigAndTokenizer
from official.models.bert.networks import TOKEN_INPUTS
from official.utils import Networks, Serving, files, hub_files
from official.utils.data.serving import OtherInput
from official.utils.training.weights.names import named_weights

ENCODER = "BertModel"
"""The architecture of a model whose head transformers lacks, and so does not get."""


def serving(
    bert: ConfigAndTokenizer,
    architecture: str,
    label_names: Sequence[str] = (),
    inputs: Sequence[str] = TOKEN_INPUTS,
    *,
    problem_type: str | None = None,
    max_length: int | None = None,
    label_scale: tuple[float, float] = weight_names.UNSCALED,
    other_inputs: Callable[[], Mapping[str, OtherInput]] = dict,
) -> Serving:
    """`architecture` is the name of BERT's class in transformers. A variant gets its own."""
    config, head = bert.config, architecture.removeprefix("Bert")

    def extra_files(networks: Networks) -> dict[str, str | bytes]:
        weights = {name: each.numpy() for name, each in named_weights(networks).items()}
        weights = weight_names.in_label_units(weights, *label_scale)
        if architecture == ENCODER:
            weights = {k: v for k, v in weights.items() if not k.startswith(weight_names.HEADS)}
        tensors = weight_names.to_transformers(weights, config.variant)
        values = variants.to_transformers(config, head, label_names, problem_type)
        options = {
            "tokenizer_class": variants.tokenizer_class(config),
            "model_max_length": max_length or config.max_length,
        }
        return {
            hub_files.WEIGHTS: safetensors.numpy.save(tensors, {"format": "pt"}),
            "config.json": files.to_json(values, indent=2) + "\n",
            **(tokenization.to_files(bert.tokenizer, options) if bert.tokenizer else {}),
        }

    specs = {name: tf.TensorSpec([None, None], tf.int32) for name in inputs}
    return Serving(specs, extra_files=extra_files, other_inputs=other_inputs)
