"""The @model decorator, which ties a model_fn to the builders of its networks and optimizers."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from official.utils.errors import InputError
from official.utils.flags.settings import Settings
from official.utils.training.contract import EstimatorSpec, ModeKeys, Networks, Optimizers, Serving

if TYPE_CHECKING:
    from official.utils.training.warm_start import WarmStart

WarmStartFn = Callable[[Any], "WarmStart | None"]
Function = Callable[[Any, Any, ModeKeys, Any, Networks], EstimatorSpec]
ScoreFn = Callable[[dict[str, np.ndarray], Any, Any], Mapping[str, float]]

POLICIES = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


def model(
    networks_fn: Callable[[Any], Networks],
    optimizers_fn: Callable[[Any], Optimizers],
    *,
    settings: type[Settings] | None = None,
    serving_fn: Callable[[Any], Serving] | None = None,
    score_fn: ScoreFn | None = None,
    warm_start_fn: WarmStartFn | None = None,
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
    """
    return lambda function: ModelFn(
        function, networks_fn, optimizers_fn, settings, serving_fn, score_fn, warm_start_fn
    )


class ModelFn:
    """A model_fn with its builders. Its methods take params as settings or as overrides."""

    def __init__(
        self,
        function: Function,
        networks_fn: Callable[[Any], Networks],
        optimizers_fn: Callable[[Any], Optimizers],
        settings: type[Settings] | None,
        serving_fn: Callable[[Any], Serving] | None,
        score_fn: ScoreFn | None,
        warm_start_fn: WarmStartFn | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._networks_fn = networks_fn
        self._optimizers_fn = optimizers_fn
        self.settings = settings
        self.serving_fn = serving_fn
        self.score_fn = score_fn
        self.warm_start_fn = warm_start_fn or (lambda params: None)
        self._defaults: dict[str, Any] = {}

    def __call__(
        self,
        features: Any,
        labels: Any,
        mode: ModeKeys | str,
        params: Any = None,
        networks: Networks | None = None,
    ) -> EstimatorSpec:
        """Without `networks`, builds fresh ones. Either way the spec holds them."""
        params, mode = self.resolve(params), ModeKeys(mode)
        optimizers: Optimizers = {}
        if networks is None:
            networks = self.networks_fn(params)
            if warm_start := self.warm_start_fn(params):
                warm_start.load_into(networks)
            optimizers = self.optimizers_fn(params) if mode == ModeKeys.TRAIN else {}
        spec = self._function(features, labels, mode, params, networks)
        if not isinstance(spec, EstimatorSpec):
            raise InputError(f"a model_fn must return an EstimatorSpec; got {type(spec).__name__}")
        return dataclasses.replace(spec, networks=networks, optimizers=optimizers)

    def resolve(self, params: Any) -> Any:
        """`params` as this model's functions receive it."""
        params = {} if params is None else params
        if self.settings is not None and isinstance(params, Mapping):
            return self.settings.create(self._defaults | self.settings.canonical(params))
        return params

    def networks_fn(self, params: Any = None) -> Networks:
        """Fresh networks, in the precision that params ask for."""
        params = self.resolve(params)
        with precision(getattr(params, "dtype", "fp32")):
            return self._networks_fn(params)

    def optimizers_fn(self, params: Any = None) -> Optimizers:
        return self._optimizers_fn(self.resolve(params))

    def wrap(self, function: Function) -> "ModelFn":
        """Decorates another function with this one's builders, settings, serving and scores."""
        wrapper = copy.copy(self)
        functools.update_wrapper(wrapper, function, updated=())
        wrapper._function = function
        return wrapper

    def with_networks(self, networks_fn: Callable[[Any], Networks]) -> "ModelFn":
        """The same function, over other networks."""
        other = copy.copy(self)
        other._networks_fn = networks_fn
        return other

    def with_optimizers(self, optimizers_fn: Callable[[Any], Optimizers]) -> "ModelFn":
        """The same model, trained by other optimizers."""
        other = copy.copy(self)
        other._optimizers_fn = optimizers_fn
        return other

    def with_defaults(self, **defaults: Any) -> "ModelFn":
        """The same model, for which a dict given as params overrides these settings."""
        other = copy.copy(self)
        other._defaults = self.settings.canonical(defaults) if self.settings else {}
        return other

    def with_data(
        self, *, serving_fn: Callable[[Any], Serving] | None = None, score_fn: ScoreFn | None = None
    ) -> "ModelFn":
        """The same model, with functions that need what only a `plan` has read."""
        other = copy.copy(self)
        other.serving_fn, other.score_fn = serving_fn or self.serving_fn, score_fn or self.score_fn
        return other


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
