"""The model that a run ended with, rebuilt from its folder without its data."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.utils.run.records.model_code import ModelCode
from official.utils.training.contract import ModeKeys
from official.utils.training.model_fn import ModelFn
from official.utils.training.weights.trained_run import TrainedRun
from official.utils.training.weights.warm_start import WarmStart


class FinishedModel:
    """Has the weights that the run exports, in float32 and with channels last."""

    def __init__(self, model_fn: ModelFn, run: TrainedRun, given: Mapping[str, Any] = {}) -> None:
        """`given` replaces stored settings. A network that is the user's code must be in it."""
        assert model_fn.settings is not None
        stored = model_fn.settings.from_run(run.path, **given)
        idle = {"mlperf_log": None, "profile_every_n_steps": None, "profile_steps": ()}
        self.params: Any = stored.settled(dtype="fp32", eval_only=True, **idle).for_export()
        ModelCode.of(model_fn, self.params).compare_with(run.path)
        self.run, self.model_fn, self.networks = run, model_fn, model_fn.networks_fn(self.params)
        evaluated = model_fn.initial_weights(self.params) if run.borrows_weights else None
        (evaluated or WarmStart(run.checkpoint, reset_head=False)).load_into(self.networks)
        self._forward = tf.function(self._predictions, autograph=False)

    @property
    def network(self) -> keras.Model:
        """The first network, which for a classifier is the one that was trained."""
        return next(iter(self.networks.values()))

    def predict(self, batches: tf.data.Dataset) -> Iterator[dict[str, np.ndarray]]:
        """The predictions for each example of a dataset of features, in order."""
        forward = self._forward.get_concrete_function(batches.element_spec)
        for batch in batches:
            columns = {name: each.numpy() for name, each in forward(batch).items()}
            for row in zip(*columns.values(), strict=True):
                yield dict(zip(columns, row, strict=True))

    def _predictions(self, features: Any) -> dict[str, tf.Tensor]:
        spec = self.model_fn(features, None, ModeKeys.PREDICT, self.params, self.networks)
        return dict(spec.predictions)
