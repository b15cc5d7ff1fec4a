"""Adds the techniques that the settings ask for to a classifier's networks and to its loss."""

import dataclasses
import re
from typing import Any

import keras
import tensorflow as tf

from official.resnet.classifier.settings import ResNetSettings
from official.resnet.compression import distillation, pruning, quantization
from official.resnet.compression.sources import TEACHER
from official.resnet.networks import NETWORK, build, offered_by
from official.utils import EstimatorSpec, InputError, ModeKeys, Networks
from official.utils.training.inspection.layer_calls import tapped
from official.utils.training.model_fn import ModelFn
from official.utils.training.weights.names import layers_of

ATTENTION_STAGES = 2


def networks(plain: Networks, params: ResNetSettings) -> Networks:
    """Quantizes the classifier, and adds a frozen teacher."""
    built = dict(plain)
    if params.enable_quantize:
        built[NETWORK] = quantization.quantized(
            built[NETWORK], params.q_bits, params.q_mode, online=params.online_quantize
        )
    if params.enable_kd:
        stored = params.teacher_settings or {}
        offered = offered_by(params) | stored | {"architecture": params.teacher_architecture}
        options = stored.get("network_options") or {}
        built[TEACHER] = build(params.teacher_network or "resnet", offered, options)
        built[TEACHER].trainable = False
    return built


def training_spec(
    plain: ModelFn, features: tf.Tensor, labels: Any, params: ResNetSettings, networks: Networks
) -> EstimatorSpec:
    """What `plain` gives in training, with the losses of distillation and of pruning added."""
    student, terms = networks[NETWORK], {}
    is_quantized = any(isinstance(each, quantization.Quantizer) for each in layers_of(student))
    if (params.enable_kd and TEACHER not in networks) or params.enable_quantize > is_quantized:
        raise InputError("these networks lack the teacher or the quantizers that params ask for")
    ends = _stage_ends(student) if params.enable_at else []
    with tapped([*ends, student] if params.enable_kd else []) as own:
        spec = plain(features, labels, ModeKeys.TRAIN, params, networks)
    if params.enable_kd:
        with tapped(_stage_ends(networks[TEACHER]) if params.enable_at else []) as theirs:
            logits = networks[TEACHER](_in_teachers_scale(own[-1].inputs, params), training=False)
        soft = distillation.soft_targets(own[-1].outputs, logits, params.temp_dst)
        terms["distillation_loss"] = params.w_dst * soft
    if params.enable_at:
        axis = 1 if params.data_format == "channels_first" else -1
        pairs = zip(own[:-1], theirs, strict=True)
        distances = [distillation.attention_transfer(a.outputs, b.outputs, axis) for a, b in pairs]
        terms["attention_loss"] = params.w_at * tf.add_n(distances)
    penalties = [params.gap_lambda * pruning.scale_penalty(student)] if params.gap_train else []
    losses = {NETWORK: [*spec.terms(NETWORK), *terms.values(), *penalties]}
    return dataclasses.replace(spec, losses=losses, metrics={**spec.metrics, **terms})


def _in_teachers_scale(images: tf.Tensor, params: ResNetSettings) -> tf.Tensor:
    """Undoes the student's normalisation of the pixels, and applies the teacher's."""
    ours = params.classifier.pixel_scale
    theirs = params.classifier.with_values(params.teacher_settings or {}).pixel_scale
    if not (ours and theirs) or ours == theirs:
        return images
    return (tf.cast(images, tf.float32) * ours.std + ours.mean - theirs.mean) / theirs.std


def _stage_ends(network: keras.Model) -> list[keras.Layer]:
    """The layers that end a ResNet's last stages. A block's last layer has the block's name."""
    blocks = (each for each in network.layers if re.fullmatch(r"stage\d+_block\d+", each.name))
    return list({each.name.split("_")[0]: each for each in blocks}.values())[-ATTENTION_STAGES:]
