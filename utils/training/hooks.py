"""Defines the hooks through which other code, such as logging and profiling, watches a run."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from official.utils.errors import InputError
from official.utils.training.contract import ModeKeys, Networks
from official.utils.training.devices.cluster import Cluster
from official.utils.training.inspection.probe import StepView


@dataclass(frozen=True)
class RunInfo:
    """What a hook is told about a run when it begins."""

    model_dir: str
    start_step: int
    networks: Networks
    replicas: int
    cluster: Cluster | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Every setting by its name, or an Estimator's `params` if they are a dict."""


@dataclass(frozen=True)
class Pace:
    """The examples and seconds of training so far, without start-up and evaluation."""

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
    """The results of a finished step. Reading more than `step` makes Python wait for the device."""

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
    """Receives calls during a run, on the chief only. Inheriting and each member are optional."""

    every_n_steps: int | None = 1
    """`after_step` runs at multiples of this, which cuts a loop of `iterations_per_loop` short.

    With None, it runs whenever such a loop ends anyway. That suits a hook that acts on a timer.
    """

    def begin(self, run: RunInfo) -> None:
        """Called before the first step."""

    def after_step(self, report: StepReport) -> bool | None:
        """Called after each step at which `every_n_steps` makes it due. True stops the run."""

    def before_evaluation(self, step: int) -> None:
        """Called before Estimator.evaluate reads its first batch."""

    def after_evaluation(self, results: Mapping[str, float]) -> bool | None:
        """Called with the results that Estimator.evaluate returns. True stops the run."""

    def end(self, report: StepReport | None) -> None:
        """Called however training ends, with the last step's report, or None if no step ran."""

    def after_run(self, result: Mapping[str, Any]) -> None:
        """Called last, with the content of result.json, or the part that an Estimator knows."""

    def after_error(self, error: BaseException) -> None:
        """Called when the run raises, which may be before `begin` or after `after_run`."""


EVENTS = tuple(name for name, each in vars(Hook).items() if inspect.isfunction(each))


def is_hook(candidate: Any) -> bool:
    names = (*EVENTS, "watch") if isinstance(candidate, Watcher) else EVENTS
    return not isinstance(candidate, type) and any(_defines(candidate, each) for each in names)


def _defines(hook: Any, name: str) -> bool:
    """Whether it has this method, other than the empty one that it may inherit."""
    method = getattr(hook, name, None)
    return bool(method) and getattr(method, "__func__", method) is not getattr(Watcher, name)


class Watcher(Hook):
    """A hook that wraps single steps, as tensor capture and the profiler do."""

    on_every_worker = False
    """Whether it runs on every worker in training. A hook that calls `view.probe` needs this."""

    def next_watched(self, step: int) -> int | None:
        """Returns the next global step, from `step` on, at which a watched step begins, or None."""
        return None

    @contextmanager
    def watch(self, view: StepView) -> Iterator[None]:
        """Wraps each watched training step, and every batch of evaluation and prediction."""
        yield


class Hooks:
    """Passes each event of a run on to the hooks that have a method for it."""

    def __init__(self, hooks: Iterable[Any]) -> None:
        self._hooks = list(hooks)
        for hook in self._hooks:
            if not is_hook(hook):
                raise InputError(
                    f"{hook!r} is not a hook, since it defines none of {', '.join(EVENTS)}"
                )
        self.stopped_by: str | None = None
        """The name of the class of the first hook that has asked to stop the run."""
        self._stepping = [
            (hook, getattr(hook, "every_n_steps", 1))
            for hook in self._hooks
            if _defines(hook, "after_step")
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
                self._heed(hook, hook.after_step(report))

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
                # Each hook gets its own copy of the results, so that none can change the run's.
                own = copy.deepcopy(argument) if isinstance(argument, Mapping) else argument
                answer = getattr(hook, event)(own)
                if event == "after_evaluation":
                    self._heed(hook, answer)

    @contextmanager
    def told_of_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.notify("after_error", error)
            raise

    def _heed(self, hook: Any, answer: Any) -> None:
        """Only a boolean counts, and not a number that a call such as `write` has returned."""
        if tf.is_tensor(answer) or isinstance(answer, np.ndarray):
            answer = np.squeeze(answer)[()]
        if answer is True or answer is np.True_:
            self.stopped_by = self.stopped_by or type(hook).__name__
