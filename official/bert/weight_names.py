"""Translates weights between our names and layouts, transformers' and the original's."""

import re

import numpy as np

Weights = dict[str, np.ndarray]

NETWORK = "bert"
CLASSIFIER, POOLER = f"{NETWORK}/classifier/", f"{NETWORK}/pooler/"
HEADS = (CLASSIFIER, POOLER, *(f"{NETWORK}/{x}/" for x in ("span", "masked_lm", "next_sentence")))
"""What one checkpoint of an encoder may have and another may lack."""

# Each layer's name here and in transformers; # is the number of a block.
_LAYERS = {
    "encoder/embeddings/norm": "bert.embeddings.LayerNorm",
    "encoder/layer#/query": "bert.encoder.layer.#.attention.self.query",
    "encoder/layer#/key": "bert.encoder.layer.#.attention.self.key",
    "encoder/layer#/value": "bert.encoder.layer.#.attention.self.value",
    "encoder/layer#/attention_output": "bert.encoder.layer.#.attention.output.dense",
    "encoder/layer#/attention_norm": "bert.encoder.layer.#.attention.output.LayerNorm",
    "encoder/layer#/intermediate": "bert.encoder.layer.#.intermediate.dense",
    "encoder/layer#/output": "bert.encoder.layer.#.output.dense",
    "encoder/layer#/output_norm": "bert.encoder.layer.#.output.LayerNorm",
    "pooler": "bert.pooler.dense",
    "classifier": "classifier",
    "span": "qa_outputs",
    "masked_lm/transform": "cls.predictions.transform.dense",
    "masked_lm/norm": "cls.predictions.transform.LayerNorm",
    "next_sentence": "cls.seq_relationship",
}
_THEIRS = {
    "encoder/embeddings/words": "bert.embeddings.word_embeddings.weight",
    "encoder/embeddings/positions": "bert.embeddings.position_embeddings.weight",
    "encoder/embeddings/segments": "bert.embeddings.token_type_embeddings.weight",
    "masked_lm/bias": "cls.predictions.bias",
} | {
    f"{ours}/{weight}": f"{theirs}.{their_weight}"
    for ours, theirs in _LAYERS.items()
    for weight, their_weight in zip(
        ("gamma", "beta") if ours.endswith("norm") else ("kernel", "bias"),
        ("weight", "bias"),
        strict=True,
    )
}
_OURS = {theirs: ours for ours, theirs in _THEIRS.items()}
_FUSED = ("query", "key", "value")
_DERIVED = r".*\.(position_ids|token_type_ids)|cls\.predictions\.decoder\..*"
_ORIGINAL_TO_TRANSFORMERS = (
    (r"^output_", "classifier/output_"),
    (r"^cls/squad", "qa_outputs"),
    (r"layer_(\d+)", r"layer/\1"),
    (r"_embeddings$", "_embeddings/weight"),
    (r"(kernel|output_weights)$", "weight"),
    (r"output_bias$", "bias"),
    ("/", "."),
)


def from_transformers(tensors: Weights) -> Weights:
    """A tensor that has no place here keeps its name, so that loading can report it."""
    weights = {}
    for name, tensor in tensors.items():
        name = re.sub(r"^(?=embeddings|encoder|pooler)", "bert.", name)  # a bare BertModel
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
        if not re.fullmatch(_DERIVED, name):
            name = _translate(name, _OURS)
            weights[f"{NETWORK}/{name}"] = tensor.T if name.endswith("kernel") else tensor
    for name in [name for name in weights if "/query/" in name]:
        parts = [name.replace("query", part) for part in _FUSED]
        if all(part in weights and weights[part].shape == weights[name].shape for part in parts):
            weights[name.replace("query", "qkv")] = np.concatenate(
                list(map(weights.pop, parts)), -1
            )
    return weights


def from_original(tensors: Weights) -> Weights:
    """From a TensorFlow 1 checkpoint's variables, which must not include the optimizer's."""
    renamed = {}
    for name, tensor in tensors.items():
        tensor = tensor.T if name.endswith("kernel") else tensor
        for pattern, replacement in _ORIGINAL_TO_TRANSFORMERS:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return from_transformers(renamed)


def to_transformers(weights: Weights) -> Weights:
    tensors = {}
    for name, weight in weights.items():
        name = name.removeprefix(f"{NETWORK}/")
        parts = [name.replace("qkv", part) for part in _FUSED] if "qkv" in name else [name]
        for part, tensor in zip(parts, np.split(weight, len(parts), -1), strict=True):
            tensor = tensor.T if name.endswith("kernel") else tensor
            tensors[_translate(part, _THEIRS)] = np.ascontiguousarray(tensor)
    return tensors


def _translate(name: str, table: dict[str, str]) -> str:
    number = re.search(r"\d+", name)
    found = table.get(re.sub(r"\d+", "#", name, count=1), name)
    return found.replace("#", number[0]) if number else found
