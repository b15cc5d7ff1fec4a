"""The files of a model in the Hugging Face format, from a folder or from the hub."""

import os
import re
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from official.utils import files
from official.utils.errors import InputError, first_line

WEIGHTS = "model.safetensors"
MAX_WEIGHTS_BYTES = 2**33
FUSED = ("query", "key", "value")
"""The three layers that our attention has as one, named qkv."""
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16, "I64": "<i8"}


def is_hub_model(source: str) -> bool:
    """A folder with config.json, or `owner/name` where no such file or folder exists."""
    if files.exists(source) or files.exists(f"{source}.index"):
        return files.exists(files.join(source, "config.json"))
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    return bool(is_name) and not files.exists(os.path.dirname(source))


def find(source: str, name: str) -> str | None:
    """The path of one of the model's files, or None if it has no such file."""
    if files.is_dir(source):
        return path if files.exists(path := files.join(source, name)) else None
    import huggingface_hub  # only for a run that names a hub model

    try:
        return huggingface_hub.hf_hub_download(source, name)
    except Exception as error:  # the hub's, its HTTP client's and the disk's
        # Offline, a file that is not in the cache looks the same as one that does not exist.
        if isinstance(error, huggingface_hub.errors.EntryNotFoundError) and name != "config.json":
            return None
        raise InputError(
            f"{source} is no file or folder, and the Hugging Face hub gave no {name} for it: "
            f"{first_line(error)}"
        ) from None


def read_json(source: str, name: str) -> dict[str, Any]:
    content = files.read_json(_require(source, name))
    if not isinstance(content, dict):
        raise InputError(f"{source}: {name} is not a JSON object")
    return content


def read_tensors(source: str) -> dict[str, np.ndarray]:
    """As float32. Only from safetensors, since the other formats can run code."""
    path = _require(source, WEIGHTS)
    try:
        return {
            name: np.frombuffer(view["data"], _DTYPES[view["dtype"]])
            .reshape(view["shape"])
            .astype(np.float32, copy=False)
            for name, view in safetensors.deserialize(
                files.read_bytes(path, limit=MAX_WEIGHTS_BYTES)
            )
        }
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(f"{path}: cannot be read: {first_line(error)}") from None


def with_fused_attention(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Joins the weights LAYER/query/X, LAYER/key/X and LAYER/value/X as LAYER/qkv/X."""
    weights = dict(weights)
    for name in [name for name in weights if "/query/" in name]:
        parts = [name.replace("query", part) for part in FUSED]
        if all(part in weights and weights[part].shape == weights[name].shape for part in parts):
            joined = np.concatenate(list(map(weights.pop, parts)), -1)
            weights[name.replace("query", "qkv")] = joined
    return weights


def _require(source: str, name: str) -> str:
    if path := find(source, name):
        return path
    raise InputError(f"{source} has no {name}")
