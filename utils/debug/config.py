"""Configures which tensors are saved, at which steps, and whether whole or reduced."""

import enum
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from official.utils.errors import InputError
from official.utils.flags.settings import suggestion


class modes(enum.StrEnum):
    """The phases of a run. Each counts its own steps from 0."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"
    GLOBAL = "global"
    """Counts the steps of the other three together."""


class CollectionKeys(enum.StrEnum):
    """The built-in collections of tensors. A tensor's name begins with its collection's name."""

    LOSSES = "losses"
    METRICS = "metrics"
    WEIGHTS = "weights"
    BIASES = "biases"
    GRADIENTS = "gradients"
    OPTIMIZER_VARIABLES = "optimizer_variables"
    INPUTS = "inputs"
    OUTPUTS = "outputs"
    LAYERS = "layers"
    DEFAULT = "default"
    """Holds the tensors that `include_regex` matches, and those given to `save_tensor`."""
    ALL = "all"


@dataclass(frozen=True)
class SaveConfig:
    """Chooses the steps at which tensors are saved.

    They are `save_steps`, and the multiples of `save_interval` from `start_step` up to but
    excluding `end_step`. The interval defaults to 500, or to none if there are `save_steps`. Each
    mode counts its own steps, from 0, and may have a config of its own.
    """

    mode_save_configs: Mapping[modes, "SaveConfig"] | None = None
    save_interval: int | None = None
    start_step: int = 0
    end_step: int | None = None
    save_steps: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.mode_save_configs or {}, Mapping):
            raise InputError("give SaveConfig's numbers by name, as in save_interval=100")
        least = [("save_interval", self.save_interval, 1), ("start_step", self.start_step, 0)]
        least += [("end_step", self.end_step, 1)]
        least += [("save_steps", step, 0) for step in self.save_steps or ()]
        for name, value, lowest in least:
            if value is not None and not (isinstance(value, int | np.integer) and value >= lowest):
                raise InputError(f"{name} must be a whole number from {lowest} up; got {value!r}")

    def next_step(self, mode: modes, step: int) -> int | None:
        """Returns the first step to save at or after `step`, or None if there is none."""
        if own := (self.mode_save_configs or {}).get(mode):
            return own.next_step(mode, step)
        steps = [each for each in self.save_steps or () if each >= step]
        if interval := self.save_interval or (None if self.save_steps else 500):
            multiple = -(-max(step, self.start_step or 0) // interval) * interval
            steps += [multiple] if self.end_step is None or multiple < self.end_step else []
        return min(steps, default=None)


REDUCTIONS: dict[str, Callable[[np.ndarray], Any]] = {
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "std": np.std,
    "variance": np.var,
    "sum": np.sum,
    "prod": np.prod,
    "l1": lambda values: np.sum(np.abs(values)),
    "l2": np.linalg.norm,
}


def reduce(values: np.ndarray, name: str) -> np.ndarray:
    """Applies a reduction: a key of REDUCTIONS, after "abs_" if it is of the absolute values."""
    plain, wide = require_reduction(name), values.astype(np.float64)
    with np.errstate(all="ignore"):
        return np.asarray(REDUCTIONS[plain](wide if plain == name else np.abs(wide)))


def require_reduction(name: str) -> str:
    if (plain := name.removeprefix("abs_")) not in REDUCTIONS:
        raise unknown("reduction", name, REDUCTIONS)
    return plain


@dataclass(frozen=True)
class ReductionConfig:
    """Chooses statistics, such as the mean, to save instead of a tensor. Scalars are kept whole."""

    reductions: Sequence[str] = ()
    abs_reductions: Sequence[str] = ()
    norms: Sequence[str] = ()
    abs_norms: Sequence[str] = ()
    save_raw_tensor: bool = False

    def __post_init__(self) -> None:
        for name in self.names:
            require_reduction(name)

    @property
    def names(self) -> list[str]:
        absolute = [*(self.abs_reductions or ()), *(self.abs_norms or ())]
        return [*(self.reductions or ()), *(self.norms or ()), *(f"abs_{n}" for n in absolute)]


@dataclass
class Collection:
    """A group of tensors that are saved alike. A config left as None is taken from the hook."""

    name: str
    save_config: SaveConfig | None = None
    reduction_config: ReductionConfig | None = None
    patterns: list[re.Pattern[str]] = field(default_factory=list)

    def include(self, regex: str | Iterable[str]) -> None:
        """Adds to the collection every tensor whose name matches one of these patterns."""
        self.patterns += compile_patterns(regex)

    def holds(self, tensor: str) -> bool:
        if self.name in (CollectionKeys.ALL, tensor.partition("/")[0]):
            return True
        return any(pattern.search(tensor) for pattern in self.patterns)


def compile_patterns(regex: str | Iterable[str]) -> list[re.Pattern[str]]:
    try:
        return [re.compile(each) for each in ([regex] if isinstance(regex, str) else regex)]
    except re.error as error:
        raise InputError(f"{error.pattern!r} is not a regular expression: {error}") from None


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Returns the error for a name that is not among `known`, with a hint of what was meant."""
    known = list(map(str, known))
    hint = suggestion(name, known) or f"; the known ones are {', '.join(known)}"
    return InputError(f"unknown {kind} {name!r}{hint}")
