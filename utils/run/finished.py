"""A trained model, rebuilt without its data: from a run folder, or from Hugging Face's files."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from official.utils.data.serving import Serving
from official.utils.errors import InputError
from official.utils.kernels import rewriting
from official.utils.run.records.model_code import ModelCode
from official.utils.training.contract import ModeKeys
from official.utils.training.model_fn import ModelFn
from official.utils.training.step import single_images
from official.utils.training.weights import checkpoints
from official.utils.training.weights.trained_run import TrainedRun
from official.utils.training.weights.warm_start import WarmStart

Texts = Sequence[tuple[str, ...]]
"""The one or two texts of each of some inputs."""


class FinishedModel:
    """Has the weights that a run exports, or published ones, in float32 and with channels last.

    `run` is None for a published model. `text_reader` is None unless the model reads texts.
    """

    def __init__(
        self,
        model_fn: ModelFn,
        params: Any,
        weights: WarmStart | None,
        text_reader: "Callable[[FinishedModel], TextReader] | None" = None,
        run: TrainedRun | None = None,
    ) -> None:
        self.model_fn, self.params, self.text_reader, self.run = model_fn, params, text_reader, run
        self.networks = model_fn.networks_fn(params)
        if weights:
            weights.load_into(self.networks)
        self._traces: dict[Any, Any] = {}
        self._tracing = threading.Lock()

    @classmethod
    def of_run(
        cls,
        model_fn: ModelFn,
        run: TrainedRun,
        given: Mapping[str, Any] = {},
        text_reader: "Callable[[FinishedModel], TextReader] | None" = None,
    ) -> Self:
        """`given` replaces stored settings. A network that is the user's code must be in it."""
        assert model_fn.settings is not None
        stored = model_fn.settings.from_run(run.path, **given)
        idle = {"mlperf_log": None, "profile_every_n_steps": None, "profile_steps": ()}
        params = stored.settled(dtype="fp32", eval_only=True, **idle).for_export()
        ModelCode.of(model_fn, params).compare_with(run.path)
        evaluated = model_fn.initial_weights(params) if run.borrows_weights else None
        weights = evaluated or WarmStart(run.checkpoint, reset_head=False)
        unfrozen = params.settled(**dict.fromkeys(params.freezing, False))
        return cls(model_fn, unfrozen, weights, text_reader, run)

    @property
    def network(self) -> keras.Model:
        """The first network, which for a classifier is the one that was trained."""
        return next(iter(self.networks.values()))

    @functools.cached_property
    def serving(self) -> Serving:
        """What the model takes as its input, and how it prepares that."""
        if self.model_fn.serving_fn is None:
            raise InputError("this model's model_fn has no serving_fn to describe its input")
        return self.model_fn.serving_fn(self.params)

    @functools.cached_property
    def step(self) -> int:
        """The step of the run's checkpoint, or 0 for weights that come from elsewhere."""
        if self.run is None or self.run.borrows_weights:
            return 0
        return max(checkpoints.Checkpoints(self.run.checkpoint).steps(), default=0)

    def traced(self, function: Callable[[Any], Any], spec: Any) -> Callable[[Any], Any]:
        """A forward pass as a graph, traced once for each spec. Every pass is traced here.

        It reads the networks' variables at each call, and so follows any further training.
        """

        def forward(inputs: Any) -> Any:
            outputs = rewriting.rewritten(function(inputs))
            single_images.avoid_slow_convolutions()
            return outputs

        with self._tracing:
            if (key := (function, str(spec))) not in self._traces:
                graph = tf.function(forward, autograph=False)
                self._traces[key] = graph.get_concrete_function(spec)
            return self._traces[key]

    def forget_traces(self) -> None:
        """Makes `traced` trace again, as it must once a network has other variables."""
        with self._tracing:
            self._traces.clear()

    def predictions(self, features: Any) -> dict[str, tf.Tensor]:
        """The model_fn's predictions for a batch."""
        spec = self.model_fn(features, None, ModeKeys.PREDICT, self.params, self.networks)
        return dict(spec.predictions)

    def predict(self, batches: Iterable[Any], spec: Any) -> Iterator[dict[str, np.ndarray]]:
        """The predictions for each example in some batches of features, in order."""
        forward = self.traced(self.predictions, spec)
        for batch in batches:
            columns = {name: each.numpy() for name, each in forward(batch).items()}
            for row in zip(*columns.values(), strict=True):
                yield dict(zip(columns, row, strict=True))


class TextReader:
    """Takes raw texts through a finished model. A subclass overrides what its model can do."""

    columns: Sequence[str] = ("text",)
    """The names of the one or two texts of an input, which are also a table's columns."""
    optional_column: str | None = None
    """The name of a second text, for a model that may or may not be given one."""
    label_names: Sequence[str] = ()
    """The class of each of the network's outputs, if they are classes."""

    def __init__(self, model: FinishedModel) -> None:
        self.model = model

    def outputs(self, rows: Texts) -> Iterable[Mapping[str, Any]]:
        """For each row in order, its `probabilities`, or its `label` and what goes with that."""
        return [{} for _ in rows]

    def embeddings(self, rows: Texts) -> np.ndarray:
        """A vector for each row."""
        raise InputError("this model gives no embeddings")

    def features(self, rows: Texts) -> Any:
        """The network's input for the rows, as one batch."""
        raise InputError("this model's input cannot be made apart from its predictions")
