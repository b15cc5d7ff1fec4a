"""What a run takes from pretrained_model_checkpoint_path: a network's shape, and its weights."""

import re
from functools import partial
from typing import Any

from official.resnet.classifier import hub
from official.resnet.classifier.settings import CIFAR10_MAIN, IMAGENET_MAIN, ResNetSettings
from official.resnet.networks import Network
from official.utils import InputError, Scope, WarmStart, hub_files
from official.utils.training import transfer
from official.utils.training.weights import old_checkpoints
from official.utils.training.weights.trained_run import TrainedRun


def implied(settings: ResNetSettings) -> dict[str, Any]:
    """The architecture and the preprocessing that the pretrained weights need.

    With `eval_only` their head is kept, so they bring its classes too.
    """
    if not (source := settings.pretrained_model_checkpoint_path):
        return {}
    if hub_source(settings):
        names = hub.label_names(source) if settings.eval_only else ()
        return hub.settings_of(source) | ({"label_names": names} if names else {})
    if prefix := old_checkpoints.find(source):
        return _shape_of_old_checkpoint(settings, prefix)
    if not (run := TrainedRun.find(source)):
        return {}
    theirs, ours = network_of(run, settings).network, settings.network
    is_chosen = "network" in settings.given or "fast" in (theirs, ours)
    if theirs != ours and is_chosen and not settings.eval_only:
        raise InputError(f"{source} holds the {theirs} network, and this recipe has another")
    shape = shape_of(run, settings)
    keeps_head = shape and settings.eval_only
    return shape | ({"label_names": network_of(run, settings).label_names} if keeps_head else {})


def warm_start(params: ResNetSettings) -> WarmStart | None:
    """The initial weights, where they are not loaded in the usual way, which resets the head."""
    if source := hub_source(params):
        return WarmStart(source, not params.eval_only, partial(hub.weights, source))
    source = params.pretrained_model_checkpoint_path
    run = TrainedRun.find(source)
    if not (source and run and run.settings.get("fine_tune")) or params.fine_tune:
        return None
    # A run that trained only its head is being unfrozen, so the head stays if the classes do.
    is_same_task = network_of(run, params).task == params.classifier.task
    return WarmStart(source, reset_head=False) if is_same_task else None


def hub_source(settings: ResNetSettings) -> str | None:
    """The Hugging Face model that the run starts from, if it starts from one."""
    source = settings.pretrained_model_checkpoint_path
    is_hub = source and settings.classifier.takes_hub_weights and hub_files.is_hub_model(source)
    return source if is_hub else None


def network_of(run: TrainedRun, settings: ResNetSettings) -> Network:
    """The settings of a trained run's network."""
    return settings.classifier.with_values(settings.stored_in(run.record))


def shape_of(run: TrainedRun, settings: ResNetSettings) -> dict[str, Any]:
    """Of a run's settings, those that decide its network and its input.

    The other of the two mains means something else by them, so its runs give none.
    """
    if run.record.recipe in {CIFAR10_MAIN, IMAGENET_MAIN} - {settings.main}:
        return {}
    names = {name for name, about in settings.describe().items() if about.scope == Scope.MODEL}
    names -= {"label_names", "class_ids"}  # the data decides these
    if not settings.eval_only:  # training may have another task, and chooses whether to quantize
        names -= {"multi_label", "enable_quantize", "q_bits"}
    shape = {name: value for name, value in run.settings.items() if name in names}
    if shape.get("network") == "vit" and "image_size" in shape:  # so that it takes another size
        options = {"native_size": shape["image_size"]} | (shape.get("network_options") or {})
        shape["network_options"] = options
    return shape


def require_body_to_fine_tune(settings: ResNetSettings) -> None:
    has_weights = (
        settings.pretrained_model_checkpoint_path
        or settings.gap_ft
        or (settings.network_options or {}).get("weights")
        or ":" in settings.network  # whose builder may load some
        or TrainedRun.resumed_by(settings)
    )
    if (settings.fine_tune or settings.recipe == transfer.NAME) and not has_weights:
        raise InputError(
            "fine-tuning needs pretrained weights: give --pretrained_model_checkpoint_path, or for "
            "keras.applications --network_options weights=imagenet"
        )


def _shape_of_old_checkpoint(settings: ResNetSettings, prefix: str) -> dict[str, Any]:
    """The depth and the version of a ResNet of tensorflow/models, from its numbers of layers."""
    names = old_checkpoints.shapes(prefix)
    convs, norms = (
        sum(bool(re.fullmatch(rf"resnet_model/{layer}(_\d+)?/{weight}", name)) for name in names)
        for layer, weight in (("conv2d", "kernel"), ("batch_normalization", "gamma"))
    )
    if not convs:
        raise InputError(f"{prefix} holds no ResNet of tensorflow/models")
    shortcuts = len(settings.classifier.architecture.blocks)  # which the depth does not count
    return {"resnet_size": convs - shortcuts + 1, "resnet_version": 1 if norms == convs else 2}
