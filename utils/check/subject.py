"""The recipe under test, and the small runs of it that the checks share."""

import functools
import tempfile
from types import ModuleType
from typing import Any

import tensorflow as tf

from official.utils.data.input_fn import InputFn
from official.utils.errors import InputError
from official.utils.run.estimator import Estimator
from official.utils.run.experiment import Experiment
from official.utils.training.contract import ModeKeys
from official.utils.training.devices.feed import Batch
from official.utils.training.devices.run_config import RunConfig
from official.utils.training.model_fn import ModelFn

STEPS = 4


class Subject:
    def __init__(
        self, experiment: Experiment, scratch: str, module: ModuleType | None = None
    ) -> None:
        if not (experiment.train_input_fn and experiment.eval_input_fn):
            raise InputError("the checks need both training and evaluation data")
        self.experiment = experiment
        self.module = module
        """The module of the recipe's plan."""
        self.train_input_fn: InputFn = experiment.train_input_fn
        self.eval_input_fn: InputFn = experiment.eval_input_fn
        self.scratch = scratch

    def estimator(
        self,
        *,
        replicas: int = 1,
        model_fn: ModelFn | None = None,
        model_dir: str | None = None,
        **overrides: Any,
    ) -> Estimator:
        """On the CPU, whose results can be repeated bit for bit."""
        strategy = tf.distribute.OneDeviceStrategy("CPU:0")
        if replicas > 1:
            devices = [f"CPU:{index}" for index in range(replicas)]
            strategy = tf.distribute.MirroredStrategy(devices)
        return Estimator(
            model_fn or self.experiment.model_fn,
            model_dir or tempfile.mkdtemp(dir=self.scratch),
            RunConfig(train_distribute=strategy),
            self.experiment.params.settled(**overrides),
        )

    @functools.cached_property
    def trained(self) -> Estimator:
        """After a few steps, so that a scale that starts at zero blocks no gradient."""
        return self.estimator().train(self.train_input_fn, steps=STEPS)

    @functools.cached_property
    def batches(self) -> tf.data.Dataset:
        return self.trained.feed.stacked(self.train_input_fn, ModeKeys.TRAIN).unbatch()

    @functools.cached_property
    def batch(self) -> Batch:
        return next(iter(self.batches))

    @property
    def one_batch(self) -> InputFn:
        """The first training batch, for ever."""
        features, labels = self.batch.arguments
        element = (features,) if labels is None else (features, labels)
        return lambda: tf.data.Dataset.from_tensors(element).repeat()
