"""Adds what any image classifier can do: start from pretrained weights, fine-tune and compress.

Only a run that asks for compression, or starts from a quantized run, goes on into compression/.
"""

from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from official.resnet.classifier import pretrained
from official.resnet.classifier.optimization import SGD_SETTINGS
from official.resnet.classifier.settings import ResNetSettings
from official.resnet.compression import quantization, sources, techniques
from official.resnet.networks import NETWORK
from official.utils import EstimatorSpec, ModeKeys, Networks, Serving, WarmStart
from official.utils.training.head_fitting import freeze_body
from official.utils.training.model_fn import ModelFn
from official.utils.training.weights.names import layers_of
from official.utils.training.weights.trained_run import TrainedRun

BN_RECOMPUTE_EXAMPLES = 2048


def implied(settings: ResNetSettings, in_model_dir: bool) -> dict[str, Any]:
    """The defaults that the initial weights, the teacher and the network bring.

    A resumed run has them in its own folder, and reads no other.
    """
    resumed = TrainedRun.resumed_by(settings) if in_model_dir else None
    found = {} if resumed else pretrained.implied(settings)
    if settings.compression.is_on:
        found |= sources.implied(settings, resumed)
    is_given = "network" in settings.given
    network = settings.network if is_given else found.get("network", settings.network)
    if network == "vit" and not settings.given.intersection(SGD_SETTINGS):
        found["optimizer"] = "adamw"
    # MLPerf's rules ask for moving statistics, and the fast network's keep up with its weights.
    if not (settings.mlperf_division == "closed" or network == "fast"):
        found["bn_recompute_examples"] = BN_RECOMPUTE_EXAMPLES
    return settings.classifier.defaults_for(network) | found


def with_fine_tuning_and_compression(plain: ModelFn) -> ModelFn:
    """Decorates a model_fn. Unless the settings ask for more, the result computes what it does."""

    def networks(params: ResNetSettings) -> Networks:
        built = _named_and_frozen(plain.networks_fn(params), params)
        return techniques.networks(built, params) if params.compression.is_on else built

    def model_fn(
        features: tf.Tensor, labels: Any, mode: ModeKeys, params: ResNetSettings, networks: Networks
    ) -> EstimatorSpec:
        if mode == ModeKeys.TRAIN and params.compression.is_on:
            return techniques.training_spec(plain, features, labels, params, networks)
        return plain(features, labels, mode, params, networks)

    def serving(params: ResNetSettings) -> Serving:
        assert plain.serving_fn
        own = plain.serving_fn(params)
        return replace(own, for_int8=quantization.frozen) if params.enable_quantize else own

    model_fn.__doc__ = plain.__doc__
    wrapper = plain.with_networks(networks).with_data(serving_fn=serving).wrap(model_fn)
    wrapper.warm_start_fn, wrapper.adjust_networks = _warm_start, _named_and_frozen
    return wrapper


def _warm_start(params: ResNetSettings) -> WarmStart | None:
    run = TrainedRun.find(params.pretrained_model_checkpoint_path)
    if params.compression.is_on or (run and run.settings.get("enable_quantize")):
        return sources.warm_start(params)
    return pretrained.warm_start(params)


def _named_and_frozen(networks: Networks, params: ResNetSettings) -> Networks:
    """Whoever has built it, a lone network gets the recipe's name, and `fine_tune` freezes it."""
    if len(networks) == 1 and NETWORK not in networks:
        networks = {NETWORK: next(iter(networks.values()))}
    if params.fine_tune:
        freeze_body(networks[NETWORK])
    for layer in layers_of(networks[NETWORK]) if params.freeze_batch_norm else ():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False
    return networks
