"""What a run takes from the folders that it starts from: shapes, and initial weights."""

import logging
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from official.models.resnet import HEAD
from official.resnet import hub
from official.resnet.compression import quantization, trained
from official.resnet.compression.settings import CompressionSettings
from official.resnet.compression.trained import TrainedRun
from official.resnet.optimization import NETWORK
from official.utils import InputError, Scope, WarmStart, files, hub_files, run_record
from official.utils.run.run_folder import RunFolder, has_source
from official.utils.training import old_checkpoints
from official.utils.training.checkpoints import Values

_log = logging.getLogger(__name__)

TEACHER = "teacher"
_OF_TEACHER = ("teacher_architecture", "teacher_network", "teacher_settings")


def implied(settings: CompressionSettings, *, in_model_dir: bool = True) -> Mapping[str, Any]:
    """Initial weights bring their architecture and preprocessing; a teacher, its architecture."""
    found = dict(_from_folders(settings, in_model_dir))
    network = settings.network if "network" in settings.given else found.get("network")
    return settings.suited_to(network or settings.network) | found


def _from_folders(settings: CompressionSettings, in_model_dir: bool) -> Mapping[str, Any]:
    source, folder = settings.pretrained_model_checkpoint_path, RunFolder(settings.model_dir)
    for name in ("teacher_dir", "pruned_dir") if settings.clean else ():
        if os.path.abspath(getattr(settings, name) or "/") == os.path.abspath(folder.path):
            raise InputError(f"clean would remove {name}; use another model_dir")
    if in_model_dir and not settings.clean and (record := folder.resumed_record()):
        stored = record.settings  # it needs the other folders no more
        if settings.pruned_dir and not has_source(record, "pruned_dir", settings.pruned_dir):
            raise InputError(f"{folder.path} holds another run than pruned_dir's; use a new one")
        facts = {name: stored.get(name) for name in ("pruned_filters", *_OF_TEACHER)}
        return (_shape(settings, stored) if source or settings.gap_ft else {}) | facts
    found: dict[str, Any] = {}
    if settings.gap_ft:
        if not settings.pruned_filters or files.exists(settings.pruned_dir or ""):
            found = _shape(settings, _pruned_run(settings).settings)
    elif source and hub_files.is_hub_model(source):
        found = hub.settings_of(source) if "image_size" in settings.describe() else {}
    elif source and (old := old_checkpoints.find(source)):
        found = _shape_of_upstream(settings, old)
    elif source:
        stored = run_record.settings_of(source)
        theirs, ours = (each.get("network", "resnet") for each in (stored, settings.as_dict()))
        is_fixed = "network" in settings.given or "fast" in (theirs, ours)
        if stored and theirs != ours and is_fixed and not settings.eval_only:
            raise InputError(f"{source} holds the {theirs} network, and this recipe has another")
        found = _shape(settings, stored)
    if settings.enable_kd and not settings.teacher_architecture:
        found |= _teacher(settings)
    return found


def _teacher(settings: CompressionSettings) -> dict[str, Any]:
    run = _teacher_run(settings)
    return {
        "teacher_architecture": run.architecture,
        "teacher_network": None if run.network_name == "resnet" else run.network_name,
        "teacher_settings": _shape(settings, run.settings),
    }


def warm_start(params: Any) -> WarmStart | None:
    """The initial weights of a compressed, unfrozen or Hugging Face network; None for others."""
    if not isinstance(params, CompressionSettings):
        return None
    source = params.pretrained_model_checkpoint_path
    takes_hub = "image_size" in params.describe() and not params.compresses
    if source and takes_hub and hub_files.is_hub_model(source):
        return WarmStart(source, not params.eval_only, partial(hub.weights, source))
    stored = run_record.settings_of(source) if source else {}
    if not (params.compresses or stored.get("enable_quantize")):
        is_unfrozen = stored.get("fine_tune") and not params.fine_tune
        is_same_task = _task(stored) == _task(params.as_dict())
        return WarmStart(source, False) if source and is_unfrozen and is_same_task else None
    has_weights = bool(source or (params.gap_ft and not params.random_init))

    def read() -> Values:
        weights = {f"{NETWORK}/{name}": value for name, value in _student(params).items()}
        if params.enable_kd:
            teacher = _teacher_run(params)
            teacher.require_data_of(params, "teacher_dir", rescales=True)
            weights |= {f"{TEACHER}/{name}": value for name, value in teacher.weights().items()}
        if params.enable_quantize and not (has_weights or params.online_quantize):
            _log.warning("the ranges will be those of random weights; consider --online_quantize")
        return weights

    named = " and ".join(filter(None, (source, params.pruned_dir, params.teacher_dir)))
    if not (named or params.enable_quantize):
        return None
    optional = (f"{HEAD}/", quantization.PREFIX) if has_weights else ("",)
    heads = tuple(f"{NETWORK}/{each}" for each in optional)
    return WarmStart(named or "nothing", False if params.eval_only else None, read, heads)


def _student(params: CompressionSettings) -> Values:
    """Training finds its own ranges and statistics. It keeps a head that is for its classes."""
    source = params.pretrained_model_checkpoint_path
    if params.gap_ft:
        run = _pruned_run(params)
        run.require_data_of(params, "pruned_dir")
        weights = {} if params.random_init else run.weights()
    elif source and hub_files.is_hub_model(source):
        weights = trained.of_network(hub.weights(source))
    else:
        weights = trained.weights_at(source) if source else {}
    if params.eval_only:
        if params.enable_quantize and not any(k.startswith(quantization.PREFIX) for k in weights):
            raise InputError("enable_quantize finds its ranges in training; eval_only has none")
        return weights
    before = run_record.settings_of(source) if source else {}
    is_other_task = trained.classes_of(before) and _task(before) != _task(params.as_dict())
    is_new_task = params.fine_tune or is_other_task
    stale = (quantization.PREFIX, f"{HEAD}/") if is_new_task else quantization.PREFIX
    return {
        name: 0 * value if name.endswith("/updates") else value
        for name, value in weights.items()
        if not name.startswith(stale)
    }


def _task(settings: Mapping[str, Any]) -> tuple[list[str], bool]:
    """A head's outputs mean its classes, and either one of them or any number."""
    return trained.classes_of(settings), bool(settings.get("multi_label"))


def _teacher_run(params: CompressionSettings) -> TrainedRun:
    return TrainedRun(params.teacher_dir or "", "teacher_dir", any_network=True)


def _pruned_run(params: CompressionSettings) -> TrainedRun:
    run = TrainedRun(params.pruned_dir or "", "pruned_dir")
    if not run.settings.get("pruned_filters"):
        raise InputError(
            f"pruned_dir {run.path} is not pruned; see python -m official.resnet.prune"
        )
    if run.is_imagenet != ("image_size" in params.describe()):
        raise InputError(
            f"pruned_dir {run.path} is for {'imagenet' if run.is_imagenet else 'cifar10'}_main"
        )
    return run


def _shape(settings: CompressionSettings, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Of a stored run's settings, those that decide its network and its input."""
    if ("image_size" in stored) != ("image_size" in settings.describe()):
        return {}
    of_model = (name for name, about in settings.describe().items() if about.scope == Scope.MODEL)
    left_out = {
        *(() if settings.eval_only else ("multi_label",)),
        "label_names",
        "class_ids",
        *(() if settings.eval_only else ("enable_quantize", "q_bits")),
    }
    return {name: stored[name] for name in of_model if name in stored and name not in left_out}


def _shape_of_upstream(settings: CompressionSettings, prefix: str) -> dict[str, Any]:
    """The depth and the version of a ResNet of tensorflow/models, from its numbers of layers."""
    names = old_checkpoints.shapes(prefix)
    convs, norms = (
        sum(bool(re.fullmatch(rf"resnet_model/{layer}(_\d+)?/{weight}", name)) for name in names)
        for layer, weight in (("conv2d", "kernel"), ("batch_normalization", "gamma"))
    )
    if not convs:
        raise InputError(f"{prefix} holds no ResNet of tensorflow/models")
    shortcuts = 4 if "image_size" in settings.describe() else 3  # which the depth does not count
    return {"resnet_size": convs - shortcuts + 1, "resnet_version": 1 if norms == convs else 2}
