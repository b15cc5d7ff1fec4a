"""The model that a run ended with, rebuilt from its folder without its data."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.utils.errors import InputError
from official.utils.flags.settings import Scope
from official.utils.run.run_folder import RunFolder
from official.utils.training.contract import ModeKeys
from official.utils.training.model_fn import ModelFn
from official.utils.training.warm_start import WarmStart


class FinishedModel:
    """Has the weights that the run exports, in float32 and with channels last."""

    def __init__(self, model_fn: ModelFn, run_dir: str, given: Mapping[str, Any] = {}) -> None:
        """`given` replaces stored settings. A network that is the user's code must be in it."""
        folder, cls = RunFolder(run_dir), model_fn.settings
        assert cls is not None
        stored = folder.stored_settings(cls, *Scope)
        cls.require_no_code(stored, given)
        here = {"model_dir": run_dir, "dtype": "fp32", "eval_only": True, "clean": False}
        idle = dict.fromkeys(("mlperf_log", "profile_every_n_steps")) | {"profile_steps": ()}
        values = {**stored, **given, **here, **idle}
        self.params: Any = cls.assemble(values, (), is_resolved=True).for_export()
        self.model_fn, self.networks = model_fn, model_fn.networks_fn(self.params)
        if folder.checkpoints.steps():
            source = folder.best.folder if folder.stopped_on_patience() else run_dir
            start: WarmStart | None = WarmStart(source, reset_head=False)
        else:  # it has only evaluated other weights
            start = model_fn.initial_weights(self.params)
        if start is None:
            raise InputError(f"{run_dir} has no checkpoint yet")
        start.load_into(self.networks)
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
