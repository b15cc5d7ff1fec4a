"""The @model decorator, which ties a model_fn to the builders of its networks and optimizers."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from absl import flags

from official.utils.data.serving import Serving
from official.utils.errors import InputError
from official.utils.flags import resolution
from official.utils.flags.settings import Settings
from official.utils.training.contract import EstimatorSpec, ModeKeys, Networks, Optimizers
from official.utils.training.step.onednn_fusions import avoiding_missing_fusions
from official.utils.training.weights.warm_start import WarmStart

WarmStartFn = Callable[[Any], WarmStart | None]
Function = Callable[[Any, Any, ModeKeys, Any, Networks], EstimatorSpec]
ScoreFn = Callable[[dict[str, np.ndarray], Any, Any], Mapping[str, float]]
DataFn = Callable[["ModelFn", Any], tuple["ModelFn", Any]]

_SOURCE = "pretrained_model_checkpoint_path"
_OTHER_WEIGHTS = (".h5", ".hdf5", ".keras", ".npz", ".npy", ".safetensors", ".pt", ".pth", ".bin")
POLICIES = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


def model(
    networks_fn: Callable[[Any], Networks],
    optimizers_fn: Callable[[Any], Optimizers],
    *,
    settings: type[Settings] | None = None,
    serving_fn: Callable[[Any], Serving] | None = None,
    score_fn: ScoreFn | None = None,
    warm_start_fn: WarmStartFn | None = None,
    data_fn: DataFn | None = None,
) -> Callable[[Function], "ModelFn"]:
    """Decorates `function(features, labels, mode, params, networks) -> EstimatorSpec`.

    Args:
        networks_fn: from params to built Keras layers or models, by name.
        optimizers_fn: from params to optimizers, by the name of the network that each trains.
        settings: the class of params. A dict given as params then overrides its defaults.
        serving_fn: from params to the exported model's input. Without it, that is the features.
        score_fn: from the whole evaluation set's predictions and labels, and params, to scores
            that are no mean over examples, such as F1.
        warm_start_fn: from params to the initial weights that they name, if any.
        data_fn: for a model that depends on the data that params name, as on its vocabulary. From
            the model and params to both, completed. An Estimator calls it once.
    """
    return lambda function: ModelFn(
        function, networks_fn, optimizers_fn, settings, serving_fn, score_fn, warm_start_fn, data_fn
    )


class ModelFn:
    """A model_fn with the builders of its networks and optimizers, as `@model` returns it.

    Its methods take `params` as a settings object, a dict of overrides, or parsed absl flags.
    """

    takes_sample_weights = False
    """Whether an input may yield (features, labels, sample weights)."""
    must_equal_fit = False
    """Whether a loss that would depend on the number of replicas is refused, and not only named."""
    replaced_settings: tuple[str, ...] = ()
    """The settings whose choice the user's own code makes instead."""

    def __init__(
        self,
        function: Function,
        networks_fn: Callable[[Any], Networks],
        optimizers_fn: Callable[[Any], Optimizers],
        settings: type[Settings] | None,
        serving_fn: Callable[[Any], Serving] | None,
        score_fn: ScoreFn | None,
        warm_start_fn: WarmStartFn | None = None,
        data_fn: DataFn | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._networks_fn = networks_fn
        self._optimizers_fn = optimizers_fn
        self.settings = settings
        self.serving_fn = serving_fn
        self.score_fn = score_fn
        self.warm_start_fn = warm_start_fn or (lambda params: None)
        self.data_fn: DataFn = data_fn or _unchanged
        self.adjust_networks: Callable[[Networks, Any], Networks] = lambda built, params: built
        """Does what params ask of any networks, also of those that `with_networks` gives."""
        self._defaults: dict[str, Any] = {}
        self._last_resolved: tuple[Any, Any] = None, None

    @property
    def parts(self) -> tuple[Callable[..., Any], ...]:
        """The decorated function, the builder of its networks, and that of its optimizers."""
        return self._function, self._networks_fn, self._optimizers_fn

    def __call__(
        self,
        features: Any,
        labels: Any,
        mode: ModeKeys | str,
        params: Any = None,
        networks: Networks | None = None,
    ) -> EstimatorSpec:
        """Calls the function on `networks`, or on fresh ones. The returned spec holds them.

        Pretrained weights get a new head only in training, or if `params` have eval_only=False.
        """
        mode = ModeKeys(mode)
        optimizers: Optimizers = {}
        if networks is None:
            keep_head = mode != ModeKeys.TRAIN and self.given_in(params).get("eval_only", True)
            params, networks = self._fresh_networks(params, keep_head)
            optimizers = self.optimizers_fn(params) if mode == ModeKeys.TRAIN else {}
        else:
            params = self._resolved_once(params)
        with avoiding_missing_fusions():
            spec = self._function(features, labels, mode, params, networks)
        if not isinstance(spec, EstimatorSpec):
            raise InputError(f"a model_fn must return an EstimatorSpec; got {type(spec).__name__}")
        return dataclasses.replace(spec, networks=networks, optimizers=optimizers)

    def _fresh_networks(self, given: Any, keep_head: bool) -> tuple[Any, Networks]:
        params = self.resolve(given)
        keep_head = keep_head and bool(self.given_in(params).get(_SOURCE))
        if keep_head and hasattr(params, "eval_only"):
            params = self.with_defaults(eval_only=True).resolve(given)
        completed, params = self.data_fn(self, params)
        networks = completed.networks_fn(params)
        if start := self.initial_weights(params):
            start = dataclasses.replace(start, reset_head=False) if keep_head else start
            start.load_into(networks)
        return params, networks

    def resolve(self, params: Any, run_in: Mapping[str, Any] | None = None) -> Any:
        """Returns `params` as this model's functions receive it.

        An Estimator gives `run_in`: its `model_dir`, and other settings that override `params`.
        """
        params = {} if params is None else params
        cls = type(params) if isinstance(params, Settings) else self.settings
        if cls is None or not isinstance(params, Settings | Mapping | flags.FlagValues):
            return params
        defaults = {k: v for k, v in self._defaults.items() if k in cls.describe()}
        # These would be refused beside a rival or by an Estimator, though `params` never gave them.
        yielding = {"train_epochs", "warmup_proportion", *getattr(cls, "main_only", ())}
        unless_given = {name: defaults.pop(name) for name in yielding & defaults.keys()}
        return resolution.resolve(
            *(cls, defaults, params, run_in or {}),
            in_model_dir=bool(run_in),
            unless_given=unless_given,
        )

    def _resolved_once(self, params: Any) -> Any:
        """Spares a loop of calls on the same networks from reading a pretrained model each time."""
        is_open = not params.is_resolved if isinstance(params, Settings) else self.settings
        if not (is_open and isinstance(params, Settings | Mapping)):
            return self.resolve(params)
        if self._last_resolved[0] != (key := (type(params), repr(self.given_in(params)))):
            self._last_resolved = key, self.resolve(params)
        return self._last_resolved[1]

    def given_in(self, params: Any) -> dict[str, Any]:
        """The values that `with_defaults` and `params` give, under the settings' own names."""
        cls = type(params) if isinstance(params, Settings) else self.settings
        if cls and isinstance(params, Settings | Mapping | flags.FlagValues):
            return self._defaults | resolution.given_in(cls, params)
        return self._defaults | (dict(params) if isinstance(params, Mapping) else {})

    def initial_weights(self, params: Any) -> WarmStart | None:
        """What `warm_start_fn` names, or else `pretrained_model_checkpoint_path` in `params`."""
        if found := self.warm_start_fn(params):
            return found
        values = params.as_dict() if isinstance(params, Settings) else params
        path = isinstance(values, Mapping) and values.get(_SOURCE)
        # In a plain dict, a file of another kind is for the model's own builder to load.
        if not path or (values is params and os.path.splitext(path)[1] in _OTHER_WEIGHTS):
            return None
        return WarmStart(os.fspath(path), reset_head=not values.get("eval_only"))

    def networks_fn(self, params: Any = None) -> Networks:
        """Builds fresh networks, in the precision that `params` ask for."""
        params = self.resolve(params)
        with precision(getattr(params, "dtype", "fp32")):
            return self.adjust_networks(self._networks_fn(params), params)

    def optimizers_fn(self, params: Any = None) -> Optimizers:
        """Builds fresh optimizers."""
        return self._optimizers_fn(self.resolve(params))

    def input_spec(self, networks: Networks) -> Any:
        """The specs of the features, if the networks tell them. An export falls back on these."""

    def reset_metrics(self, networks: Networks) -> None:
        """Starts an evaluation, for a model whose metrics have state, as Keras's do."""

    def rows_for_metrics(self, spec: EstimatorSpec, batch: Any) -> Any:
        """The tensors of a replica's batch that those metrics need."""
        return ()

    def update_metrics(self, networks: Networks, given: Any) -> None:
        """Takes those tensors for a whole batch, without padding, inside the evaluation step."""

    def metric_results(self, networks: Networks) -> dict[str, Any]:
        """Their values at the end of an evaluation. Every worker calls it."""
        return {}

    def wrap(self, function: Function) -> "ModelFn":
        """Decorates another function with this one's builders, settings, serving and scores."""
        wrapper = copy.copy(self)
        functools.update_wrapper(wrapper, function, updated=())
        wrapper._function = function
        return wrapper

    def with_networks(self, networks_fn: Callable[[Any], Networks]) -> "ModelFn":
        """Returns a copy that builds its networks with `networks_fn`."""
        other = copy.copy(self)
        other._networks_fn = networks_fn
        return other

    def with_optimizers(self, optimizers_fn: Callable[[Any], Optimizers]) -> "ModelFn":
        """Returns a copy that builds its optimizers with `optimizers_fn`."""
        other = copy.copy(self)
        other._optimizers_fn, other.replaced_settings = optimizers_fn, ("optimizer",)
        return other

    def with_defaults(self, **defaults: Any) -> "ModelFn":
        """Returns a copy that has these settings too, unless `params` give others."""
        other = copy.copy(self)
        other._defaults = (
            self._defaults | self.settings.canonical(defaults) if self.settings else {}
        )
        return other

    def with_data(
        self, *, serving_fn: Callable[[Any], Serving] | None = None, score_fn: ScoreFn | None = None
    ) -> "ModelFn":
        """Returns a copy with a `serving_fn` or `score_fn` that is bound to the data.

        The copy is complete, and so does not call its `data_fn`.
        """
        other = copy.copy(self)
        other.data_fn = _unchanged
        other.serving_fn, other.score_fn = serving_fn or self.serving_fn, score_fn or self.score_fn
        return other


def _unchanged(model_fn: ModelFn, params: Any) -> tuple[ModelFn, Any]:
    return model_fn, params


def require_decorated(model_fn: object) -> ModelFn:
    if not isinstance(model_fn, ModelFn):
        raise InputError("decorate the model_fn with @model(networks_fn, optimizers_fn)")
    return model_fn


@contextmanager
def precision(dtype: str) -> Iterator[None]:
    """Layers that are created inside use mixed precision. fp32 leaves the policy as it is."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(before if dtype == "fp32" else POLICIES[dtype])
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)
