"""A tiny pretrained BERT in each format, and the paper's equations in NumPy to compare with."""

import json
import string

import numpy as np
import safetensors.numpy
import tensorflow as tf
from scipy.special import erf, softmax

WORDS = ["good", "bad", "film", "the", "is", "what", "where", "paris", "cafe", "play", "##ing"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *'.,?"']
VOCABULARY += [prefix + each for prefix in ("", "##") for each in string.ascii_lowercase]
SIZE, INNER, HEADS, POSITIONS = 16, 32, 2, 64


def config(layers=1):
    return {
        "vocab_size": len(VOCABULARY),
        "hidden_size": SIZE,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "intermediate_size": INNER,
        "max_position_embeddings": POSITIONS,
        "type_vocab_size": 2,
        "hidden_act": "gelu",
    }


def tensors(layers=1):
    """Under transformers' names, with the heads of pretraining."""
    linear = {"bert.pooler.dense": (SIZE, SIZE), "cls.seq_relationship": (2, SIZE)}
    linear["cls.predictions.transform.dense"] = (SIZE, SIZE)
    norms = ["bert.embeddings", "cls.predictions.transform"]
    for block in (f"bert.encoder.layer.{number}" for number in range(layers)):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            linear[f"{block}.attention.{name}"] = (SIZE, SIZE)
        linear[f"{block}.intermediate.dense"] = (INNER, SIZE)
        linear[f"{block}.output.dense"] = (SIZE, INNER)
        norms += [f"{block}.attention.output", f"{block}.output"]
    shapes = {"cls.predictions.bias": (len(VOCABULARY),)}
    for name, rows in (("word", len(VOCABULARY)), ("position", POSITIONS), ("token_type", 2)):
        shapes[f"bert.embeddings.{name}_embeddings.weight"] = (rows, SIZE)
    for name, shape in (linear | {f"{each}.LayerNorm": (SIZE,) for each in norms}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    return {
        name: random.normal(name.endswith("LayerNorm.weight"), 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_vocabulary(path, tokens=VOCABULARY):
    path.write_text("".join(f"{token}\n" for token in tokens))
    return path


def write_hugging_face(folder, layers=1, weights=None, **more_config):
    folder.mkdir(parents=True, exist_ok=True)
    values = config(layers) | {"model_type": "bert"} | more_config
    (folder / "config.json").write_text(json.dumps(values))
    write_vocabulary(folder / "vocab.txt")
    safetensors.numpy.save_file(weights or tensors(layers), folder / "model.safetensors")
    return folder


def write_original(folder, layers=1, **more):
    """As google-research/bert's downloads are laid out. Returns the checkpoint's prefix."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "bert_config.json").write_text(json.dumps(config(layers)))
    write_vocabulary(folder / "vocab.txt")
    variables = {"global_step": np.int64(7), "bert/pooler/dense/bias/adam_m": np.zeros(SIZE)} | more
    for name, tensor in tensors(layers).items():
        scope, _, kind = name.replace("layer.", "layer_").replace(".", "/").rpartition("/")
        if scope.endswith("_embeddings"):
            variables[scope] = tensor
        elif scope.endswith("LayerNorm"):
            variables[f"{scope}/{'gamma' if kind == 'weight' else 'beta'}"] = tensor
        elif scope in ("cls/predictions", "cls/seq_relationship"):
            variables[f"{scope}/output_{'weights' if kind == 'weight' else 'bias'}"] = tensor
        else:
            variables[f"{scope}/{'kernel' if kind == 'weight' else 'bias'}"] = tensor.T
    tf.raw_ops.SaveV2(
        prefix=str(folder / "bert_model.ckpt"),
        tensor_names=list(variables),
        shape_and_slices=[""] * len(variables),
        tensors=[tf.constant(each) for each in variables.values()],
    )
    return folder / "bert_model.ckpt"


def features():
    ids = np.random.default_rng(1).integers(5, len(VOCABULARY), (3, 9), np.int32)
    mask = (np.arange(9) < [[9], [4], [6]]).astype(np.int32)
    return {"input_ids": ids * mask, "input_mask": mask, "segment_ids": mask * (np.arange(9) > 2)}


class Reference:
    def __init__(self, weights, tanh_gelu=False):
        self.weights, self.tanh_gelu = weights, tanh_gelu

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]

    def gelu(self, x):
        if self.tanh_gelu:
            return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        return x / 2 * (1 + erf(x / np.sqrt(2)))

    def table(self, name):
        return self.weights[f"bert.embeddings.{name}_embeddings.weight"].astype(np.float64)

    def sequence(self, input_ids, input_mask, segment_ids):
        x = self.table("word")[input_ids] + self.table("token_type")[segment_ids]
        x = self.norm("bert.embeddings", x + self.table("position")[: x.shape[1]])
        for block in sorted({n[:20] for n in self.weights if n.startswith("bert.encoder")}):
            q, k, v = (
                self.linear(f"{block}.attention.self.{part}", x).reshape(*x.shape[:2], HEADS, -1)
                for part in ("query", "key", "value")
            )
            scores = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(SIZE / HEADS)
            shares = softmax(np.where(input_mask[:, None, None], scores, -np.inf), -1)
            context = np.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape)
            x += self.linear(f"{block}.attention.output.dense", context)
            x = self.norm(f"{block}.attention.output", x)
            inner = self.gelu(self.linear(f"{block}.intermediate.dense", x))
            x = self.norm(f"{block}.output", x + self.linear(f"{block}.output.dense", inner))
        return x

    def pooled(self, **features):
        return np.tanh(self.linear("bert.pooler.dense", self.sequence(**features)[:, 0]))
