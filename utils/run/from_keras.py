"""Trains a compiled Keras model without a model_fn. docs/keras.md describes it."""

import inspect
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from official import _internals as internals
from official.utils import files
from official.utils.data.serving import Serving
from official.utils.errors import InputError
from official.utils.flags.settings import Settings
from official.utils.run.estimator import Estimator
from official.utils.training.contract import EstimatorSpec, ModeKeys, Networks, Optimizers
from official.utils.training.devices import rows
from official.utils.training.devices.feed import Batch, WeightedLabels
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.model_fn import ModelFn, ScoreFn, precision
from official.utils.training.weights.names import layers_of
from official.utils.training.weights.warm_start import WarmStart

_log = logging.getLogger(__name__)

NETWORK = "model"
BuildModel = Callable[..., keras.Model]
_add_variable = keras.Metric.add_variable


def model_to_estimator(
    build_model: BuildModel,
    model_dir: files.PathLike | None = None,
    config: RunConfig | None = None,
    params: Any = None,
    warm_start_from: WarmStart | files.PathLike | None = None,
    *,
    class_weight: Mapping[int, float] | None = None,
) -> Estimator:
    """Returns an Estimator that trains, evaluates and predicts as the model's own methods would.

    `build_model` and `class_weight` are those of `model_to_model_fn`, and the other arguments are
    the Estimator's.
    """
    model_fn = model_to_model_fn(build_model, class_weight=class_weight)
    return Estimator(model_fn, model_dir, config, params, warm_start_from)


def model_to_model_fn(
    build_model: BuildModel,
    *,
    class_weight: Mapping[int, float] | None = None,
    settings: type[Settings] | None = None,
    serving_fn: Callable[[Any], Serving] | None = None,
    score_fn: ScoreFn | None = None,
) -> ModelFn:
    """Returns the model_fn of a Keras model, for a recipe. Its input may have sample weights.

    Args:
        build_model: returns a new model that is built and compiled. If it has a parameter, it is
            given `params`.
        class_weight: the weight of each class's examples in training, as in `fit`.
        settings, serving_fn, score_fn: as for `@model`.
    """
    if isinstance(build_model, keras.Layer) or not callable(build_model):
        raise InputError(
            "give a function that builds and compiles the model, and not the model itself: its "
            "variables must be created for the devices of the run"
        )
    builder = _Builder(build_model)

    def model_fn(features: Any, labels: Any, mode: ModeKeys, _: Any, networks: Networks) -> Any:
        return _spec(networks[NETWORK], features, labels, mode, class_weight)

    return _KerasModelFn(
        model_fn, builder.networks, builder.optimizers, settings, serving_fn, score_fn
    )


class _Builder:
    """Hands out a model and then its optimizer, which the driver asks for separately."""

    def __init__(self, build_model: BuildModel) -> None:
        self._build_model = build_model
        self._unclaimed: tuple[Any, keras.Optimizer] | None = None

    def networks(self, params: Any) -> Networks:
        model = self._build(params)
        self._unclaimed = params, model.optimizer
        return {NETWORK: model}

    def optimizers(self, params: Any) -> Optimizers:
        unclaimed, self._unclaimed = self._unclaimed, None
        if unclaimed and unclaimed[0] is params:
            return {NETWORK: unclaimed[1]}
        with precision(getattr(params, "dtype", "fp32")):
            return {NETWORK: self._build(params).optimizer}

    def _build(self, params: Any) -> keras.Model:
        parameters = inspect.signature(self._build_model).parameters
        needs_one = any(
            each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
            for each in parameters.values()
        )
        if "params" in parameters:
            model = self._build_model(params=params)
        else:
            model = self._build_model(params) if needs_one else self._build_model()
        if not (isinstance(model, keras.Model) and model.compiled and model.optimizer):
            raise InputError(
                "build_model must return a Keras model, after model.compile(optimizer, loss); "
                f"got {model!r:.80}"
            )
        for method in ("train_step", "test_step"):
            if getattr(type(model), method) is not getattr(keras.Model, method):
                raise InputError(
                    f"{type(model).__name__} has its own {method}, which the driver cannot run. "
                    "Move its loss to compute_loss, or write a model_fn"
                )
        if model.run_eagerly:
            raise InputError("give run_eagerly to the RunConfig or in params, and not to compile")
        return model


@dataclass(frozen=True)
class _KerasSpec(EstimatorSpec):
    outputs: Any = None
    """What the model returned, in its own structure and with Keras's masks."""


class _KerasModelFn(ModelFn):
    takes_sample_weights = must_equal_fit = True

    def input_spec(self, networks: Networks) -> Any:
        model = networks[NETWORK]
        if not (inputs := getattr(model, "inputs", None)):
            return None
        is_one = not inputs[1:] and not isinstance(getattr(model, "input", None), Mapping)
        return tf.nest.map_structure(_spec_of, inputs[0] if is_one else model.input)

    def reset_metrics(self, networks: Networks) -> None:
        networks[NETWORK].reset_metrics()

    def rows_for_metrics(self, spec: EstimatorSpec, batch: Batch) -> Any:
        assert isinstance(spec, _KerasSpec)
        features, labels = batch.arguments
        labels, weights = labels if isinstance(labels, WeightedLabels) else (labels, None)
        masks = list(map(internals.keras_mask_of, tf.nest.flatten(spec.outputs)))
        return features, labels, spec.outputs, weights, masks

    def update_metrics(self, networks: Networks, given: Any) -> None:
        model, (features, labels, outputs, weights, masks) = networks[NETWORK], given
        for output, mask in zip(tf.nest.flatten(outputs), masks, strict=True):
            internals.attach_keras_mask(output, mask)
        with _metrics_built_outside():
            model.compute_metrics(features, labels, outputs, weights)
        own = (metric for layer in layers_of(model) for metric in vars(layer).values())
        trackers = internals.names_of_loss_trackers(model)
        for metric in own if tf.distribute.get_strategy().num_replicas_in_sync > 1 else ():
            if isinstance(metric, keras.Metric) and not (
                metric.name in trackers or metric.name.startswith("compile_metric")
            ):
                _log.warning(
                    "the model's own metric %r also counts the repeats that fill up a batch which "
                    "does not divide among the replicas. Compiled metrics do not",
                    metric.name,
                )

    def metric_results(self, networks: Networks) -> dict[str, Any]:
        model = networks[NETWORK]
        trackers = internals.names_of_loss_trackers(model)  # which count padding
        return {k: v for k, v in model.get_metrics_result().items() if k not in trackers}


def _spec(
    model: keras.Model,
    features: Any,
    labels: Any,
    mode: ModeKeys,
    class_weight: Mapping[int, float] | None,
) -> EstimatorSpec:
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, _named(model.predict_step((features,))))
    is_training = mode == ModeKeys.TRAIN
    labels, weights = labels if isinstance(labels, WeightedLabels) else (labels, None)
    if class_weight and is_training:
        if weights is not None:
            raise InputError("give class_weight or sample weights, not both")
        weights = _weights_of_classes(labels, class_weight)
    outputs = model(features, training=is_training)
    takes_mode = "training" in inspect.signature(model.compute_loss).parameters
    mode_option = {"training": is_training} if takes_mode else {}
    with _metrics_built_outside():
        loss = model.compute_loss(features, labels, outputs, weights, **mode_option)
    total = tf.reduce_sum(loss) if loss.shape.rank else loss  # as a gradient tape would
    return _KerasSpec(mode, _named(outputs), {NETWORK: total}, outputs=outputs)


def _metrics_built_outside() -> AbstractContextManager[Any]:
    """Keras makes a metric's variables at its first use, which fails in a replica's graph."""

    def add_variable(*arguments: Any, **options: Any) -> keras.Variable:
        with tf.init_scope():
            return _add_variable(*arguments, **options)

    return mock.patch.object(keras.Metric, "add_variable", add_variable)


def _named(outputs: Any) -> dict[str, Any]:
    if not tf.nest.is_nested(outputs):
        return {"output": outputs}
    prefix = "" if isinstance(outputs, Mapping) else "output_"
    return {prefix + name: each for name, each in rows.by_name(outputs).items()}


def _weights_of_classes(labels: Any, class_weight: Mapping[int, float]) -> tf.Tensor:
    if not tf.is_tensor(labels):
        raise InputError("class_weight needs a model with one output, and labels for it")
    if labels.shape.rank > 1:
        labels = labels[..., 0] if labels.shape[-1] == 1 else tf.argmax(labels, -1)
    classes = tf.cast(tf.round(tf.cast(labels, tf.float32)), tf.int64)
    table = [float(class_weight.get(each, 1)) for each in range(int(max(class_weight)) + 2)]
    return tf.gather(table, tf.minimum(classes, len(table) - 1))


def _spec_of(given: keras.KerasTensor) -> Any:
    kind = tf.SparseTensorSpec if given.sparse else tf.TensorSpec
    return (tf.RaggedTensorSpec if given.ragged else kind)([None, *given.shape[1:]], given.dtype)
