"""An export's folder is both a SavedModel and a model that transformers loads."""

from collections.abc import Sequence

import safetensors.numpy
import tensorflow as tf

from official.bert import tokenization, weight_names
from official.bert.pretrained import Basis
from official.utils import Networks, Serving, files, hub_files
from official.utils.training.names import named_weights

TOKEN_INPUTS = ("input_ids", "input_mask", "segment_ids")


def serving(
    basis: Basis,
    architecture: str,
    label_names: Sequence[str] = (),
    inputs: Sequence[str] = TOKEN_INPUTS,
) -> Serving:
    """`architecture` is the name of the class in transformers."""

    def extra_files(networks: Networks) -> dict[str, str | bytes]:
        weights = {name: each.numpy() for name, each in named_weights(networks).items()}
        tensors = weight_names.to_transformers(weights)
        config = basis.config.to_dict() | {"model_type": "bert", "architectures": [architecture]}
        if config.pop("approximate_gelu") and config["hidden_act"] == "gelu":
            config["hidden_act"] = "gelu_pytorch_tanh"
        if label_names:
            config["id2label"] = dict(enumerate(label_names))
            config["label2id"] = {name: number for number, name in enumerate(label_names)}
        return {
            hub_files.WEIGHTS: safetensors.numpy.save(tensors, {"format": "pt"}),
            "config.json": files.to_json(config, indent=2) + "\n",
            **(tokenization.to_files(basis.tokenizer) if basis.tokenizer else {}),
        }

    specs = {name: tf.TensorSpec([None, None], tf.int32) for name in inputs}
    return Serving(specs, label_names=label_names, extra_files=extra_files)
