"""Reads the files of a model in the Hugging Face format, from a folder or from the hub."""

import functools
import logging
import os
import re
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from official.utils import files
from official.utils.errors import InputError, first_line

_log = logging.getLogger(__name__)

WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_WEIGHTS_BYTES = 2**33
FUSED = ("query", "key", "value")
"""The three projections that our attention layer joins into one, named qkv."""
_DTYPES: dict[str, Any] = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": ml_dtypes.bfloat16,
    "BOOL": "?",
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
"""Every type of safetensors that holds a real number in whole bytes."""
_ADVICE = {
    "GatedRepoError": "the model is gated. Accept its terms on its page, and set HF_TOKEN",
    "RepositoryNotFoundError": "no public model has that name. Correct it, or set HF_TOKEN",
    "RevisionNotFoundError": "the model has no such branch, tag or commit",
    "OfflineModeIsEnabled": "HF_HUB_OFFLINE is set. Run `hf download` where there is a network",
}
"""By the class of the hub's error, whose own first line often gives only the HTTP status."""
_CONFIG = "config.json"
_commits: dict[str, str] = {}
"""The commit of each model on the hub that this process has read."""
_warn_once = functools.cache(_log.warning)


def is_hub_model(source: str) -> bool:
    """Whether `source` is a folder with config.json, or `owner/name[@revision]` and not a path."""
    if files.exists(source) or files.exists(f"{source}.index"):
        return files.exists(files.join(source, _CONFIG))
    is_name = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*(@\w[\w./-]*)?", source)
    return is_name is not None and not files.exists(is_name[1])


def find(source: str, name: str) -> str | None:
    """Returns the path of one of the model's files, or None if it has no such file.

    All files of a model on the hub come from one commit, the one that its config.json came from.
    """
    if files.is_dir(source):
        return path if files.exists(path := files.join(source, name)) else None
    import huggingface_hub  # only for a run that names a hub model

    model, _, revision = source.partition("@")
    if name != _CONFIG and source not in _commits:
        find(source, _CONFIG)
    commit = _commits.get(source)
    try:
        path = huggingface_hub.hf_hub_download(model, name, revision=commit or revision or None)
    except Exception as error:  # the hub's, its HTTP client's and the disk's
        if commit and _is_absent(error, model, name, commit):
            return None
        kinds = (type(each).__name__ for each in (error, error.__cause__))
        reason = next(filter(None, map(_ADVICE.get, kinds)), first_line(error))
        raise InputError(
            f"{source} is not a file or folder, and the Hugging Face hub gave no {name} for it: "
            f"{reason}"
        ) from None
    _commits.setdefault(source, os.path.basename(os.path.dirname(path)))
    return path


def commits_of(sources: Iterable[str]) -> dict[str, str]:
    """Returns the commit at which each hub model in `sources` was read. Owners may be omitted."""
    return {k: v for given in sources for k, v in _commits.items() if f"/{k}".endswith(f"/{given}")}


def _is_absent(error: BaseException, model: str, name: str, commit: str) -> bool:
    """Whether the file does not exist, as opposed to an outage. Offline, the cache is the hub."""
    import huggingface_hub.errors

    known = huggingface_hub.try_to_load_from_cache(model, name, revision=commit)
    if known is not None and not isinstance(known, str):
        return True
    if isinstance(error.__cause__, huggingface_hub.errors.OfflineModeIsEnabled):
        _warn_once(f"HF_HUB_OFFLINE is set and {name} is not cached, so {model} is read without it")
        return True
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(getattr(each, "status_code", 0) == 404 for each in responses)


def weight_files(source: str) -> list[str]:
    """Returns the paths of model.safetensors or its shards, or [] if the model has neither."""
    if whole := find(source, WEIGHTS):
        return [whole]
    if not find(source, SHARD_INDEX):
        return []
    listed = read_json(source, SHARD_INDEX).get("weight_map")
    names = sorted({*map(str, listed.values())}) if isinstance(listed, dict) else []
    if not names or not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise InputError(f"{source}: {SHARD_INDEX} needs a weight_map that names files beside it")
    return [_require(source, name) for name in names]


def read_json(source: str, name: str) -> dict[str, Any]:
    content = files.read_json(_require(source, name))
    if not isinstance(content, dict):
        raise InputError(f"{source}: {name} is not a JSON object")
    return content


def read_tensors(source: str) -> dict[str, np.ndarray]:
    """Returns the weights as float32. Only safetensors is read: other formats can run code."""
    if read_json(source, _CONFIG).get("quantization_config"):
        raise InputError(f"{source} is quantized; give the model that it was made from")
    tensors = {}
    for path in weight_files(source) or [_require(source, WEIGHTS)]:
        with files.as_input_error(f"{path}: cannot be read", safetensors.SafetensorError):
            stored = safetensors.deserialize(files.read_bytes(path, limit=MAX_WEIGHTS_BYTES))
        for name, view in stored:
            if view["dtype"] not in _DTYPES:
                raise InputError(f"{path}: {name} has the unsupported type {view['dtype']}")
            values = np.frombuffer(view["data"], _DTYPES[view["dtype"]])
            tensors[name] = values.reshape(view["shape"]).astype(np.float32, copy=False)
    return tensors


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
