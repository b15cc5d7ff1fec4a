"""What a recipe hands to the driver."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from official.utils.data.identity import DataIdentity
from official.utils.data.input_fn import InputFn, wanted
from official.utils.data.overlap import Overlap
from official.utils.flags.run_settings import RunSettings
from official.utils.logs.per_class import Classes
from official.utils.mlperf.log import Benchmark
from official.utils.training.contract import Networks
from official.utils.training.model_fn import ModelFn
from official.utils.training.transfer import Stages
from official.utils.training.weights.warm_start import WarmStart


@dataclass(frozen=True)
class Outcome:
    """The model at an evaluation, or the one that a run ends with and exports."""

    evaluation: Mapping[str, Any] | None
    predict: Callable[[InputFn], Iterator[dict[str, np.ndarray]]]
    """Runs that model on an input, as `Estimator.predict` does."""
    predictions: Mapping[str, np.ndarray] | None = None
    """What the `score_fn` got in that evaluation, if this process has just made it."""
    data: DataIdentity | None = None
    """The data that the evaluation is about."""
    networks: Networks = field(default_factory=dict)
    """The networks, with the weights of that evaluation, for sampling in a loop of your own."""


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """A model with its settings and its data, ready for the driver to run."""

    model_fn: ModelFn
    params: RunSettings
    """The settings, completed with what the data says, such as num_train_examples."""
    train_input_fn: InputFn | None
    """If its dataset ends before the run does, it is called again. None is for eval_only."""
    eval_input_fn: InputFn | None
    """With None, the run is not evaluated."""
    eval_sets: Mapping[str, InputFn] = field(default_factory=dict)
    """Further data that each evaluation scores, as NAME/METRIC. It takes part in no choice."""
    dataset_name: str
    metric: str | None = "accuracy"
    """The score that stop_threshold, patience and the best checkpoint go by, if any can."""
    higher_is_better: bool = True
    warm_start: WarmStart | None = None
    """The initial weights. By default they are those of `ModelFn.initial_weights`."""
    eval_examples: int | None = None
    """The size of the evaluation set, which `check` compares with what was counted."""
    train_data: DataIdentity | None = None
    """A fingerprint of the training data. Without one, only its size is compared on resuming."""
    eval_data: DataIdentity | None = None
    """A fingerprint of the evaluation data. Without one, its size and `raw_examples` serve."""
    accuracy_examples: int | None = None
    """If only the first evaluation examples count towards `accuracy`, how many they are."""
    overlap: Overlap | None = None
    """For a classifier: the evaluation examples that repeat training examples, if that is known."""
    raw_examples: Any = None
    """The first evaluation examples as a client would send them, which `check` sends."""
    mlperf: Benchmark | None = None
    """The MLPerf benchmark that this is. Without one, the log is named after the dataset."""
    files: Mapping[str, str] = field(default_factory=dict)
    """What the run folder needs beside its settings, by relative path: a vocabulary, say."""
    outputs: Callable[[Outcome], Mapping[str, str]] = lambda outcome: {}
    """Files for the run folder, by name, that are made at the end: predictions, say."""
    output_names: Collection[str] = ()
    """Their names, so that a user's file is found in their way before training starts."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """By an output's name, a path outside the run folder that gets it too."""
    pictures: Mapping[str, Callable[[Outcome], np.ndarray]] = field(default_factory=dict)
    """By NAME, a uint8 image that each evaluation saves as NAME_STEP.png and for TensorBoard."""
    texts: Mapping[str, Callable[[Outcome], Any]] = field(default_factory=dict)
    """By NAME, a string, list or tensor that each evaluation prints and saves as NAME_STEP.txt."""
    classes: Classes | None = None
    """For a model with `classifier_spec`: the run then writes its results for each class."""
    stages: Stages | None = None
    """For a classifier whose settings have the group `Transfer`: what acts on those."""
    test_input_fn: InputFn | None = None
    """Labelled data that takes part in no choice. It is scored once, when training has ended."""
    test_data: DataIdentity | None = None

    def with_settings(self, **values: Any) -> "Experiment":
        """A copy with settings that were measured on the data. Its training input follows them."""
        params, input_fn = self.params.with_derived(**values), self.train_input_fn
        return replace(
            self, params=params, train_input_fn=input_fn and partial(input_fn, params=params)
        )

    @property
    def fits_head(self) -> bool:
        """Whether the run starts by fitting the last layer to frozen features."""
        return bool(self.stages and self.params.fit_head)

    @property
    def has_two_stages(self) -> bool:
        """Whether it then trains every layer."""
        return self.fits_head and not self.params.fine_tune

    @classmethod
    def of(
        cls,
        model_fn: ModelFn,
        input_fn: InputFn,
        params: RunSettings,
        data: Any = None,
        *,
        trains: bool = True,
        evaluates: bool = True,
        **fields: Any,
    ) -> "Experiment":
        """The experiment that calls a main's own `input_fn`, as `bound_input` describes.

        Args:
            model_fn: the main's model_fn.
            input_fn: the main's input_fn.
            params: the settings, completed with what the data says.
            data: what `plan` has read, so that `input_fn` need not read it again.
            trains: whether there is training data.
            evaluates: whether there is evaluation data.
            fields: the experiment's other fields.
        """
        return cls(
            model_fn=model_fn,
            params=params,
            train_input_fn=bound_input(input_fn, True, params, data) if trains else None,
            eval_input_fn=bound_input(input_fn, False, params, data) if evaluates else None,
            **fields,
        )


def bound_input(
    input_fn: InputFn, is_training: bool, params: RunSettings, data: Any = None
) -> InputFn:
    """Gives `input_fn` each of the arguments below for which it has a parameter."""
    arguments = wanted(
        input_fn,
        is_training=is_training,
        data_dir=params.data_dir,
        batch_size=params.batch_size if is_training else params.eval_batch,
        num_epochs=None if is_training else 1,
        params=params,
        **({} if data is None else {"data": data}),
    )
    return partial(input_fn, **arguments)
