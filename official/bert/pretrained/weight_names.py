"""Translates weights between our names and layouts, transformers' and the original's."""

import functools
import re

import numpy as np

from official.utils import hub_files

Weights = dict[str, np.ndarray]

NETWORK = "bert"
CLASSIFIER, POOLER, TAGGER = (f"{NETWORK}/{each}/" for each in ("classifier", "pooler", "tagger"))
HEADS = (
    *(CLASSIFIER, POOLER, TAGGER),
    *(f"{NETWORK}/{each}/" for each in ("span", "masked_lm", "next_sentence")),
)
"""The prefixes of the layers on top of the encoder. A checkpoint may have or lack each."""
UNSCALED = (0.0, 1.0)
"""The mean and the standard deviation for labels that are learned as they are."""

# Each layer's name here and in transformers. # is the number of a block, and @ the encoder's name.
_BERT = {
    "encoder/embeddings/norm": "@.embeddings.LayerNorm",
    "encoder/layer#/query": "@.encoder.layer.#.attention.self.query",
    "encoder/layer#/key": "@.encoder.layer.#.attention.self.key",
    "encoder/layer#/value": "@.encoder.layer.#.attention.self.value",
    "encoder/layer#/attention_output": "@.encoder.layer.#.attention.output.dense",
    "encoder/layer#/attention_norm": "@.encoder.layer.#.attention.output.LayerNorm",
    "encoder/layer#/intermediate": "@.encoder.layer.#.intermediate.dense",
    "encoder/layer#/output": "@.encoder.layer.#.output.dense",
    "encoder/layer#/output_norm": "@.encoder.layer.#.output.LayerNorm",
    "pooler": "@.pooler.dense",
    "classifier": "classifier",
    "span": "qa_outputs",
    "masked_lm": "cls.predictions",
    "masked_lm/transform": "cls.predictions.transform.dense",
    "masked_lm/norm": "cls.predictions.transform.LayerNorm",
    "next_sentence": "cls.seq_relationship",
}
_DISTILBERT = _BERT | {
    "encoder/layer#/query": "@.transformer.layer.#.attention.q_lin",
    "encoder/layer#/key": "@.transformer.layer.#.attention.k_lin",
    "encoder/layer#/value": "@.transformer.layer.#.attention.v_lin",
    "encoder/layer#/attention_output": "@.transformer.layer.#.attention.out_lin",
    "encoder/layer#/attention_norm": "@.transformer.layer.#.sa_layer_norm",
    "encoder/layer#/intermediate": "@.transformer.layer.#.ffn.lin1",
    "encoder/layer#/output": "@.transformer.layer.#.ffn.lin2",
    "encoder/layer#/output_norm": "@.transformer.layer.#.output_layer_norm",
    "pooler": "pre_classifier",
    "masked_lm": "vocab_projector",
    "masked_lm/transform": "vocab_transform",
    "masked_lm/norm": "vocab_layer_norm",
}
_ROBERTA = _BERT | {
    "pooler": "classifier.dense",
    "classifier": "classifier.out_proj",
    "masked_lm": "lm_head",
    "masked_lm/transform": "lm_head.dense",
    "masked_lm/norm": "lm_head.layer_norm",
}
_LAYERS = {"bert": _BERT, "distilbert": _DISTILBERT, "roberta": _ROBERTA}
_TABLES = {"words": "word", "positions": "position", "segments": "token_type"}
_DERIVED = r".*\.(position_ids|token_type_ids)|(cls\.predictions|lm_head)\.decoder\..*"
_ORIGINAL_TO_TRANSFORMERS = (
    (r"^output_", "classifier/output_"),
    (r"^cls/squad", "qa_outputs"),
    (r"layer_(\d+)", r"layer/\1"),
    (r"_embeddings$", "_embeddings/weight"),
    (r"(kernel|output_weights)$", "weight"),
    (r"output_bias$", "bias"),
    ("/", "."),
)


def from_transformers(tensors: Weights, variant: str = "bert", *, tags: bool = False) -> Weights:
    """Translates transformers' tensors. An unknown one keeps its name, for loading to report.

    With `tags`, the model's `classifier` classifies tokens, and so is our tagger.
    """
    encoder, weights = variant.removeprefix("xlm-"), {}
    ours = {theirs: ours for ours, theirs in _their_names(encoder, tags).items()}
    # RoBERTa's classifier has a pooler of its own, which sorts last and so replaces the encoder's.
    ours |= {f"roberta.pooler.dense.{b}": f"pooler/{a}" for a, b in _weights_of("pooler")}
    for name in sorted(tensors, key=lambda name: name.startswith("classifier")):
        tensor, name = tensors[name], re.sub(r"\.gamma$", ".weight", name)
        name = re.sub(r"^(?=embeddings|encoder|transformer|pooler)", f"{encoder}.", name)
        if not re.fullmatch(_DERIVED, name):
            name = _translate(re.sub(r"\.beta$", ".bias", name), ours)
            weights[f"{NETWORK}/{name}"] = tensor.T if name.endswith("kernel") else tensor
    return hub_files.with_fused_attention(weights)


def from_original(tensors: Weights) -> Weights:
    """Translates a TensorFlow 1 checkpoint's variables, which must not include the optimizer's."""
    renamed = {}
    for name, tensor in tensors.items():
        tensor = tensor.T if name.endswith("kernel") else tensor
        for pattern, replacement in _ORIGINAL_TO_TRANSFORMERS:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return from_transformers(renamed)


def to_transformers(weights: Weights, variant: str = "bert") -> Weights:
    tensors, tags = {}, any(name.startswith(TAGGER) for name in weights)
    theirs = _their_names(variant.removeprefix("xlm-"), tags)
    for name, weight in weights.items():
        name = name.removeprefix(f"{NETWORK}/")
        parts = [name.replace("qkv", part) for part in hub_files.FUSED] if "qkv" in name else [name]
        for part, tensor in zip(parts, np.split(weight, len(parts), -1), strict=True):
            tensor = tensor.T if name.endswith("kernel") else tensor
            tensors[_translate(part, theirs)] = np.ascontiguousarray(tensor)
    return tensors


def in_label_units(weights: Weights, mean: float, deviation: float) -> Weights:
    """Folds a regression's scale into its head, which then gives output * deviation + mean."""
    shifts = {f"{CLASSIFIER}kernel": 0, f"{CLASSIFIER}bias": mean}
    return weights | {k: weights[k] * deviation + v for k, v in shifts.items() if k in weights}


@functools.cache
def _their_names(encoder: str, tags: bool) -> dict[str, str]:
    layers = _LAYERS[encoder] | ({"tagger": "classifier"} if tags else {})
    names = {
        f"encoder/embeddings/{ours}": f"@.embeddings.{theirs}_embeddings.weight"
        for ours, theirs in _TABLES.items()
    } | {
        f"{ours}/{weight}": f"{theirs}.{their_weight}"
        for ours, theirs in layers.items()
        for weight, their_weight in _weights_of(ours)
    }
    return {ours: theirs.replace("@", encoder) for ours, theirs in names.items()}


def _weights_of(layer: str) -> list[tuple[str, str]]:
    """Our names and transformers' for a layer's two weights."""
    is_norm = layer.endswith("norm")
    return [("gamma" if is_norm else "kernel", "weight"), ("beta" if is_norm else "bias", "bias")]


def _translate(name: str, table: dict[str, str]) -> str:
    block = re.search(r"(?<=layer)\.?(\d+)", name)
    found = table.get(re.sub(r"(layer\.?)\d+", r"\1#", name, count=1), name)
    return found.replace("#", block[1]) if block else found
