"""What a compressed run takes from its teacher and from a pruned network: shapes and weights."""

import logging
from collections.abc import Collection
from functools import partial
from typing import Any

from official.models.resnet import HEAD
from official.resnet.classifier import hub, pretrained
from official.resnet.classifier.settings import ResNetSettings
from official.resnet.compression import quantization
from official.resnet.networks import NETWORK, Network
from official.utils import InputError, RunSettings, WarmStart
from official.utils.run.records.run_folder import has_source
from official.utils.training.weights import checkpoints
from official.utils.training.weights.checkpoints import Values
from official.utils.training.weights.trained_run import TrainedRun, checkpoint_of

_log = logging.getLogger(__name__)

TEACHER = "teacher"


def implied(settings: ResNetSettings, resumed: TrainedRun | None) -> dict[str, Any]:
    """The shapes of the pruned network and of the teacher. A resumed run has stored them."""
    found: dict[str, Any] = {}
    if settings.gap_ft:
        if not resumed:
            found = pretrained.shape_of(_pruned_run(settings), settings)
        elif not has_source(resumed.record, "pruned_dir", settings.pruned_dir):
            raise InputError(f"{resumed.path} holds another run than pruned_dir's; use a new one")
    if settings.enable_kd and not settings.teacher_architecture:
        run = TrainedRun.open(settings.teacher_dir, "teacher_dir", [settings.main])
        teacher = pretrained.network_of(run, settings)
        found["teacher_architecture"] = teacher.architecture
        found["teacher_network"] = None if teacher.network == "resnet" else teacher.network
        found["teacher_settings"] = pretrained.shape_of(run, settings)
    return found


def warm_start(params: ResNetSettings) -> WarmStart | None:
    """The initial weights of the student and of any teacher. A head that fits is kept."""
    source = params.pretrained_model_checkpoint_path
    named = " and ".join(filter(None, (source, params.pruned_dir, params.teacher_dir)))
    if not (named or params.enable_quantize):
        return None
    has_weights = bool(source or (params.gap_ft and not params.random_init))
    optional = (f"{HEAD}/", quantization.PREFIX) if has_weights else ("",)
    return WarmStart(
        named or "nothing",
        reset_head=False if params.eval_only else None,
        read=partial(_initial_weights, params, has_weights),
        heads=tuple(f"{NETWORK}/{each}" for each in optional),
    )


def _initial_weights(params: ResNetSettings, student_has_weights: bool) -> Values:
    weights = {f"{NETWORK}/{name}": value for name, value in _student_weights(params).items()}
    if params.enable_kd:
        run = TrainedRun.open(params.teacher_dir, "teacher_dir", [params.main])
        teacher = pretrained.network_of(run, params)
        require_same_data(teacher, params, f"teacher_dir {run.path}", can_rescale=True)
        weights |= {f"{TEACHER}/{name}": value for name, value in float_weights(run).items()}
    if params.enable_quantize and not (student_has_weights or params.online_quantize):
        _log.warning("the ranges will be those of random weights; consider --online_quantize")
    return weights


def _student_weights(params: ResNetSettings) -> Values:
    """Training finds its own ranges and statistics. It keeps a head that is for its classes."""
    source, weights = params.pretrained_model_checkpoint_path, {}
    if params.gap_ft:
        run = _pruned_run(params)
        require_same_data(pretrained.network_of(run, params), params, f"pruned_dir {run.path}")
        weights = {} if params.random_init else float_weights(run)
    elif model := pretrained.hub_source(params):
        weights = of_network(hub.weights(model))
    elif source:
        stored = checkpoints.load(checkpoint_of(source))[1]
        weights = of_network(checkpoints.inference_weights(stored))
    if params.eval_only:
        if params.enable_quantize and not any(k.startswith(quantization.PREFIX) for k in weights):
            raise InputError("enable_quantize finds its ranges in training; eval_only has none")
        return weights
    earlier = TrainedRun.find(source)
    is_new_task = earlier and pretrained.network_of(earlier, params).task != params.classifier.task
    resets_head = params.fine_tune or is_new_task
    stale = (quantization.PREFIX, f"{HEAD}/") if resets_head else quantization.PREFIX
    return {
        name: 0 * value if name.endswith("/updates") else value
        for name, value in weights.items()
        if not name.startswith(stale)
    }


def _pruned_run(params: ResNetSettings) -> TrainedRun:
    run = open_resnet(params.pruned_dir, "pruned_dir", [params.main])
    if not run.settings.get("pruned_filters"):
        raise InputError(
            f"pruned_dir {run.path} is not pruned; see python -m official.resnet.prune"
        )
    return run


def open_resnet(source: str, role: str, mains: Collection[str]) -> TrainedRun:
    """Like `TrainedRun.open`, but it also refuses a run of another network than a ResNet."""
    run = TrainedRun.open(source, role, mains)
    if (network := run.settings.get("network", "resnet")) != "resnet":
        raise InputError(f"{role} {source} holds the {network} network, and this needs a ResNet")
    return run


def float_weights(run: TrainedRun) -> Values:
    """The weights of a run's classifier by "layer/weight", without the ranges of quantization."""
    if run.settings.get("q_bits") == 4:
        _log.warning("%s learned with 4 bits; without the rounding it may be worse", run.path)
    weights = of_network(run.weights()).items()
    return {name: value for name, value in weights if not name.startswith(quantization.PREFIX)}


def of_network(weights: Values) -> Values:
    """Of all networks' weights, those of the classifier, by "layer/weight"."""
    prefix = f"{NETWORK}/"
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def require_same_data(
    theirs: Network, params: RunSettings, name: str, *, can_rescale: bool = False
) -> None:
    """Refuses a trained network, called `name`, with other classes or images than `params` give.

    If the caller `can_rescale` the pixels for it, their scale may differ.
    """
    ours: Network = params.classifier
    old, new = theirs.task.classes, ours.task.classes
    if len(old) != len(new):
        raise InputError(f"{name} has {len(old)} classes, and this run {len(new)}")
    if theirs.input_size != ours.input_size:
        raise InputError(
            f"{name} has image_size {theirs.input_size}, and this run {ours.input_size}"
        )
    for their_class, our_class in zip(old, new, strict=True):
        if their_class != our_class:
            raise InputError(
                f"{name} has the class {their_class!r} where this run has {our_class!r}"
            )
    if bool(theirs.pixel_scale) != bool(ours.pixel_scale):
        raise InputError(f"{name}: on CIFAR-10, fast has a pixel scale of its own")
    if theirs.pixel_scale != ours.pixel_scale and not can_rescale:
        raise InputError(f"{name} has {theirs.pixel_scale}, and this run {ours.pixel_scale}")
