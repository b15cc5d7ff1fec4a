"""Adds the techniques that the settings ask for to a ResNet's model_fn."""

import contextlib
import dataclasses
import re
from typing import Any

import keras
import tensorflow as tf

from official.resnet import networks as network_table
from official.resnet.compression import distillation, origins, pruning, quantization
from official.resnet.compression.origins import TEACHER
from official.resnet.compression.settings import CompressionSettings
from official.resnet.optimization import NETWORK
from official.utils import EstimatorSpec, InputError, ModeKeys, Networks
from official.utils.training.model_fn import ModelFn
from official.utils.training.names import layers_of
from official.utils.training.taps import tapped

ATTENTION_STAGES = 2
_PIXEL_SCALE = ("pixel_mean", "pixel_std")


def compressible(plain: ModelFn) -> ModelFn:
    """With no technique switched on, the result computes what `plain` does."""

    def networks(params: Any) -> Networks:
        if not _compresses(params):
            return _plain_networks(plain, params)
        built = _plain_networks(plain, params)
        if params.enable_quantize:
            built[NETWORK] = quantization.quantized(
                built[NETWORK], params.q_bits, params.q_mode, online=params.online_quantize
            )
        if params.enable_kd:
            built[TEACHER] = _teacher(params)
            built[TEACHER].trainable = False
        return built

    def model_fn(
        features: tf.Tensor, labels: Any, mode: ModeKeys, params: Any, networks: Networks
    ) -> EstimatorSpec:
        if not (mode == ModeKeys.TRAIN and _compresses(params)):
            return plain(features, labels, mode, params, networks)
        student, terms = networks[NETWORK], {}
        is_quantized = any(isinstance(each, quantization.Quantizer) for each in layers_of(student))
        if (params.enable_kd and TEACHER not in networks) or params.enable_quantize > is_quantized:
            raise InputError(
                "these networks lack the teacher or the quantizers that params ask for"
            )
        ends = _stage_ends(student) if params.enable_at else []
        with tapped([*ends, student] if params.enable_kd else []) as own:
            spec = plain(features, labels, mode, params, networks)
        if params.enable_kd:
            with tapped(_stage_ends(networks[TEACHER])) as theirs:
                logits = networks[TEACHER](_as_teacher_saw(own[-1].inputs, params), training=False)
            soft = distillation.soft_targets(own[-1].outputs, logits, params.temp_dst)
            terms["distillation_loss"] = params.w_dst * soft
        if params.enable_at:
            axis = 1 if params.data_format == "channels_first" else -1
            pairs = zip(own[:-1], theirs, strict=True)
            distances = [
                distillation.attention_transfer(a.outputs, b.outputs, axis) for a, b in pairs
            ]
            terms["attention_loss"] = params.w_at * tf.add_n(distances)
        penalties = [params.gap_lambda * pruning.scale_penalty(student)] if params.gap_train else []
        losses = {NETWORK: [*spec.terms(NETWORK), *terms.values(), *penalties]}
        return dataclasses.replace(spec, losses=losses, metrics={**spec.metrics, **terms})

    model_fn.__name__, model_fn.__doc__ = getattr(plain, "__name__", ""), plain.__doc__
    wrapper = plain.with_networks(networks).wrap(model_fn)
    wrapper.warm_start_fn, wrapper.adjust_networks = origins.warm_start, _adjusted
    return wrapper


def _adjusted(networks: Networks, params: Any) -> Networks:
    """Whoever has built it, a lone network gets the recipe's name, and `fine_tune` freezes it."""
    if len(networks) == 1 and NETWORK not in networks:
        networks = {NETWORK: next(iter(networks.values()))}
    if getattr(params, "fine_tune", False):
        network_table.freeze_body(networks[NETWORK])
    return networks


def _teacher(params: CompressionSettings) -> keras.Model:
    stored = params.teacher_settings or {}
    offered = params.offered_to_network | stored | {"architecture": params.teacher_architecture}
    options = stored.get("network_options") or {}
    return network_table.build(params.teacher_network or "resnet", offered, options)


def _as_teacher_saw(images: tf.Tensor, params: Any) -> tf.Tensor:
    """Changes the student's scale of pixels to the teacher's."""
    mean, std = (tuple((params.teacher_settings or {}).get(each, ())) for each in _PIXEL_SCALE)
    if not mean or (mean, std) == (params.pixel_mean, params.pixel_std):
        return images
    return (tf.cast(images, tf.float32) * params.pixel_std + params.pixel_mean - mean) / std


def _compresses(params: Any) -> bool:
    return isinstance(params, CompressionSettings) and params.compresses


def _plain_networks(plain: ModelFn, params: Any) -> dict[str, Any]:
    filters = getattr(params, "pruned_filters", None)
    if not filters:
        return dict(_adjusted(plain.networks_fn(params), params))
    with contextlib.suppress(ValueError):  # from adding branches of different widths
        built = dict(_adjusted(plain.networks_fn(params), params))
        if {each.name for each in built[NETWORK].layers if hasattr(each, "filters")} == {*filters}:
            return built
    raise InputError(
        "leave out resnet_size, resnet_version and resnet_d: the pruned network has others"
    )


def _stage_ends(network: Any) -> list[Any]:
    """The layers that end the last stages. A block's last layer has the block's name."""
    blocks = (
        each
        for each in getattr(network, "layers", ())
        if re.fullmatch(r"stage\d+_block\d+", each.name)
    )
    return list({each.name.split("_")[0]: each for each in blocks}.values())[-ATTENTION_STAGES:]
