"""Adds the techniques that the settings ask for to a ResNet's model_fn."""

import contextlib
import dataclasses
import re
from typing import Any

import tensorflow as tf

from official.models.resnet import ResNet
from official.resnet.compression import distillation, origins, pruning, quantization
from official.resnet.compression.origins import TEACHER
from official.resnet.compression.settings import CompressionSettings
from official.resnet.optimization import NETWORK
from official.utils import EstimatorSpec, InputError, ModeKeys, Networks
from official.utils.training.model_fn import ModelFn
from official.utils.training.taps import tapped

ATTENTION_STAGES = 2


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
            built[TEACHER] = ResNet(
                params.teacher_architecture,
                num_classes=len(params.label_names),
                data_format=params.data_format,
            )
            built[TEACHER].trainable = False
        return built

    def model_fn(
        features: tf.Tensor, labels: Any, mode: ModeKeys, params: Any, networks: Networks
    ) -> EstimatorSpec:
        if not (mode == ModeKeys.TRAIN and _compresses(params)):
            return plain(features, labels, mode, params, networks)
        student, terms = networks[NETWORK], {}
        is_quantized = any(isinstance(each, quantization.Quantizer) for each in student.layers)
        if (params.enable_kd and TEACHER not in networks) or params.enable_quantize > is_quantized:
            raise InputError(
                "these networks lack the teacher or the quantizers that params ask for"
            )
        with tapped([*_stage_ends(student), student] if params.enable_kd else []) as own:
            spec = plain(features, labels, mode, params, networks)
        if params.enable_kd:
            with tapped(_stage_ends(networks[TEACHER])) as theirs:
                logits = networks[TEACHER](own[-1].inputs, training=False)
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
    wrapper.warm_start_fn = origins.warm_start
    return wrapper


def _compresses(params: Any) -> bool:
    return isinstance(params, CompressionSettings) and params.compresses


def _plain_networks(plain: ModelFn, params: Any) -> dict[str, Any]:
    filters = getattr(params, "pruned_filters", None)
    if not filters:
        return dict(plain.networks_fn(params))
    with contextlib.suppress(ValueError):  # from adding branches of different widths
        built = dict(plain.networks_fn(params))
        if {each.name for each in built[NETWORK].layers if hasattr(each, "filters")} == {*filters}:
            return built
    raise InputError(
        "leave out resnet_size, resnet_version and resnet_d: the pruned network has others"
    )


def _stage_ends(network: Any) -> list[Any]:
    """The layers that end the last stages. A block's last layer has the block's name."""
    blocks = (each for each in network.layers if re.fullmatch(r"stage\d+_block\d+", each.name))
    return list({each.name.split("_")[0]: each for each in blocks}.values())[-ATTENTION_STAGES:]
