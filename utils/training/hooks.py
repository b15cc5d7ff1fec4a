"""How other code watches a run. Logging and profiling are hooks, not branches in the loop."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from official.utils.errors import InputError
from official.utils.training.cluster import Cluster
from official.utils.training.contract import ModeKeys, Networks
from official.utils.training.probe import StepView


@dataclass(frozen=True)
class RunInfo:
    model_dir: str
    start_step: int
    networks: Networks
    replicas: int
    cluster: Cluster | None = None


@dataclass(frozen=True)
class Pace:
    """Examples and seconds since training reached a steady state. Evaluation is left out."""

    examples: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Pace") -> "Pace":
        return Pace(self.examples + other.examples, self.seconds + other.seconds)

    def __sub__(self, other: "Pace") -> "Pace":
        return Pace(self.examples - other.examples, self.seconds - other.seconds)

    @property
    def examples_per_sec(self) -> float | None:
        return self.examples / self.seconds if self.examples > 0 and self.seconds > 0 else None


class StepReport:
    """One finished step. Reading more than `step` makes Python wait for the device."""

    def __init__(
        self, step: int, tensors: Mapping[str, tf.Tensor], pace: Callable[[], Pace] = Pace
    ) -> None:
        self.step = step
        self._tensors = tensors
        self._pace = pace

    @functools.cached_property
    def values(self) -> dict[str, float]:
        """The loss, learning rate and metrics of this step's global batch."""
        return {name: float(tensor) for name, tensor in self._tensors.items()}

    @property
    def pace(self) -> Pace:
        return self._pace()


class Hook:
    """The protocol. Inheriting is optional, and so is each member. It runs on the chief only."""

    every_n_steps: int | None = 1
    """`after_step` runs at multiples of this; a call of several steps ends there.

    None runs it whenever a call has ended anyway, which suits a hook that goes by the clock.
    """

    def begin(self, run: RunInfo) -> None:
        """Before the first step."""

    def after_step(self, report: StepReport) -> None:
        """After a step at which this hook is due."""

    def before_evaluation(self, step: int) -> None:
        """Before Estimator.evaluate reads its first batch."""

    def after_evaluation(self, results: Mapping[str, float]) -> None:
        """With what Estimator.evaluate returns."""

    def end(self, report: StepReport | None) -> None:
        """After the last step, if there was one, however training ended."""


class Watcher(Hook):
    """A hook that wraps single steps, as tensor capture and the profiler do."""

    on_every_worker = False
    """In training, as a hook that probes must be."""

    def next_watched(self, step: int) -> int | None:
        """The first global step, from `step` on, at which a step to be watched begins."""
        return None

    @contextmanager
    def watch(self, view: StepView) -> Iterator[None]:
        """Around each of those steps, and around every batch of evaluation and prediction."""
        yield


class Hooks:
    def __init__(self, hooks: Iterable[Any]) -> None:
        self._hooks = list(hooks)
        events = ("begin", "after_step", "before_evaluation", "after_evaluation", "end")
        for hook in self._hooks:
            if not any(hasattr(hook, event) for event in events):
                raise InputError(f"{hook!r} is no hook: it has none of {', '.join(events)}")
        self._stepping = [
            (hook, getattr(hook, "every_n_steps", 1))
            for hook in self._hooks
            if getattr(type(hook), "after_step", None) is not Hook.after_step
            and hasattr(hook, "after_step")
        ]
        self._watchers = [hook for hook in self._hooks if isinstance(hook, Watcher)]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._hooks)

    @property
    def periods(self) -> list[int]:
        return [period for _, period in self._stepping if period]

    def after_step(self, report: StepReport) -> None:
        for hook, period in self._stepping:
            if not period or report.step % period == 0:
                hook.after_step(report)

    def next_watched(self, step: int) -> int | None:
        upcoming = (hook.next_watched(step) for hook in self._watchers)
        return min((each for each in upcoming if each is not None), default=None)

    @contextmanager
    def watch(self, view: StepView) -> Iterator[None]:
        with ExitStack() as stack:
            for hook in self._watchers:
                if view.mode != ModeKeys.TRAIN or hook.next_watched(view.step) == view.step:
                    stack.enter_context(hook.watch(view))
            yield

    def notify(self, event: str, argument: Any) -> None:
        for hook in self._hooks:
            if hasattr(hook, event):
                getattr(hook, event)(argument)
