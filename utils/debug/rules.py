"""Defines rules that find a fault in a trace, and name its tensor, its step and its likely cause.

Steps here are training steps. A rule is any object with `needs`, `cause` and `check`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from official.utils.debug.config import modes, unknown
from official.utils.debug.trial import Tensor, Trial, Unavailable

TRAIN = modes.TRAIN
_RATES_OF_SEVERAL_NETWORKS = "^metrics/.+_learning_rate$"


class Fault(NamedTuple):
    tensor: str
    step: int
    symptom: str


class Rule(Protocol):
    needs: ClassVar[tuple[str, ...]]
    """The names of the collections that the rule reads."""
    cause: ClassVar[str]

    def check(self, trial: Trial, steps: Sequence[int]) -> Iterable[Fault]:
        """Returns the faults at the last of `steps`. Raises Unavailable if it cannot judge."""


@dataclass(frozen=True)
class VanishingGradient:
    """Fires when a weight matrix's mean absolute gradient is under `threshold`.

    A loss under 1 scales the threshold. Vectors are left out, since a bias before a normalisation
    rightly has no gradient.
    """

    threshold: float = 1e-7
    needs: ClassVar[tuple[str, ...]] = ("gradients",)
    cause: ClassVar[str] = (
        "saturated or dead activations after it, initial weights that are too small, or a deep "
        "stack without normalisation or shortcuts"
    )

    def check(self, trial: Trial, steps: Sequence[int]) -> Iterator[Fault]:
        step = steps[-1]
        loss = abs(float(trial.tensor("losses/loss").value(step, TRAIN)))
        for tensor in _matrices(trial, step, "gradients"):
            size = tensor.reduction_value(step, "mean", TRAIN, abs=True)
            # A layer that starts at zero blocks the first step's gradients, and no later ones.
            if size < self.threshold * min(1.0, loss) and (size or step):
                yield Fault(tensor.name, step, f"has a mean absolute value of {size:.2g}")


@dataclass(frozen=True)
class ExplodingTensor:
    """Fires when a tensor is not finite, or a loss, gradient or weight exceeds `threshold`."""

    threshold: float = 1e8
    only_nan: bool = False
    needs: ClassVar[tuple[str, ...]] = ("losses",)
    cause: ClassVar[str] = (
        "too high a learning rate, input that is not scaled or not finite, or a logarithm or a "
        "division at zero"
    )

    def check(self, trial: Trial, steps: Sequence[int]) -> Iterator[Fault]:
        step = steps[-1]
        # In the order of computation, so that the first fault reported is the earliest.
        for kind in ("inputs", "weights", "biases", "layers", "outputs", "losses", "gradients"):
            bounded = kind in ("weights", "biases", "losses", "gradients") and not self.only_nan
            for tensor in _tensors(trial, step, kind, required=False):
                info = tensor.info(step, TRAIN)
                if info["whole"]:
                    values = tensor.value(step, TRAIN)
                else:
                    figures = [each for each in info["reductions"] if "prod" not in each]
                    values = np.array([tensor.reduction_value(step, n, TRAIN) for n in figures])
                if values.dtype.kind != "f" or not values.size:
                    continue
                size = float(np.max(np.abs(values) if bounded else values))  # masks may be -inf
                if np.isnan(size) or (not self.only_nan and size == np.inf):
                    if not info["scaled"]:  # Under loss scaling, overflows are routine.
                        yield Fault(tensor.name, step, f"holds {size}")
                elif bounded and size > self.threshold:
                    yield Fault(tensor.name, step, f"reaches {size:.2g}")


@dataclass(frozen=True)
class LossNotDecreasing:
    """Fires when the loss is above half of its first value, and has stopped falling.

    That is, a line through the last two thirds of the saved losses falls by under `diff_percent`.
    """

    num_steps: int = 10
    """The number of saved steps needed before the rule judges."""
    min_steps: int = 30
    diff_percent: float = 1.0
    needs: ClassVar[tuple[str, ...]] = ("losses",)
    cause: ClassVar[str] = (
        "a learning rate that is far too high or too low, or labels that do not belong to their "
        "features"
    )

    def check(self, trial: Trial, steps: Sequence[int]) -> Iterator[Fault]:
        if len(steps) < self.num_steps or steps[-1] - steps[0] < self.min_steps:
            raise Unavailable(f"needs {self.num_steps} saved losses over {self.min_steps} steps")
        if trial.tensor_names(step=steps[-1], mode=TRAIN, regex=_RATES_OF_SEVERAL_NETWORKS):
            raise Unavailable("losses that compete, as a GAN's do, need not fall")
        loss, recent = trial.tensor("losses/loss"), steps[len(steps) // 3 :]
        recent = recent[:: -(-len(recent) // 50)]  # which bounds the cost in a long run
        first = float(loss.value(steps[0], TRAIN))
        values = np.array([loss.value(step, TRAIN) for step in recent], np.float64)
        if first > 0 and np.isfinite(values).all() and (level := values.mean()) > first / 2:
            fall = -np.polyfit(recent, values, 1)[0] * (recent[-1] - recent[0])
            if fall < level * self.diff_percent / 100:
                symptom = f"began at {first:.3g}, and is near {level:.3g} from step {recent[0]} on"
                yield Fault(loss.name, steps[-1], symptom)


@dataclass(frozen=True)
class Overfit:
    """Fires when the evaluation loss stays well above its best while the training loss falls.

    It must stay there for `patience` evaluations in a row. Well above means by `ratio_threshold`
    times the larger of the best loss and half of the first training loss.
    """

    ratio_threshold: float = 0.1
    patience: int = 2
    needs: ClassVar[tuple[str, ...]] = ("losses",)
    cause: ClassVar[str] = (
        "the model is memorising its training set; stop earlier (--patience), or add data, "
        "augmentation or regularisation"
    )

    def check(self, trial: Trial, steps: Sequence[int]) -> Iterator[Fault]:
        usable = [e for e in trial.evaluations() if None not in (e.get("loss"), e["train_loss"])]
        if len(usable) <= self.patience:
            raise Unavailable(f"needs {self.patience + 1} evaluations during training")
        first = abs(float(trial.tensor("losses/loss").value(steps[0], TRAIN)))
        for end in range(self.patience + 1, len(usable) + 1):
            best = min(usable[: end - self.patience], key=lambda each: each["loss"])
            margin = self.ratio_threshold * max(abs(best["loss"]), first / 2)
            if all(
                each["loss"] > best["loss"] + margin
                and each["train_loss"] < min(best["train_loss"], best["loss"])
                for each in usable[end - self.patience : end]
            ):
                last = usable[end - 1]
                yield Fault(
                    "losses/loss",
                    last["global_step"],
                    f"is {last['loss']:.3g} in evaluation, up from {best['loss']:.3g} at step "
                    f"{best['global_step']}, but {last['train_loss']:.3g} in training",
                )
                return


@dataclass(frozen=True)
class DeadRelu:
    """Fires when most units of a ReLU layer give only zeros in `num_steps` saves in a row.

    `threshold_layer` is the fraction of the units that must be dead.
    """

    threshold_layer: float = 0.9
    num_steps: int = 2
    needs: ClassVar[tuple[str, ...]] = ("layers",)
    cause: ClassVar[str] = (
        "a learning rate that was too high, a large negative bias, or input that is not centred"
    )

    def check(self, trial: Trial, steps: Sequence[int]) -> Iterator[Fault]:
        for tensor in _tensors(trial, steps[-1], "layers"):
            if (axis := tensor.info(steps[-1], TRAIN)["relu_axis"]) is not None:
                outputs = (tensor.value(s, TRAIN) for s in _last(tensor, steps, self.num_steps))
                active = [np.moveaxis(each, axis, 0) != 0 for each in outputs]
                if len({len(each) for each in active}) > 1:
                    continue  # the number of units varies from step to step
                dead = ~np.any([each.reshape(len(each), -1).any(1) for each in active], 0)
                if dead.mean() >= self.threshold_layer:
                    symptom = f"has {dead.sum()} of {len(dead)} units that give only zeros"
                    yield Fault(tensor.name, steps[-1], symptom)


@dataclass(frozen=True)
class UnchangedTensor:
    """Fires when a trainable variable has the same value in `num_steps` saves in a row."""

    num_steps: int = 3
    needs: ClassVar[tuple[str, ...]] = ("weights",)
    cause: ClassVar[str] = (
        "no gradient reaches it, no optimizer owns it, or the learning rate is next to zero"
    )

    def check(self, trial: Trial, steps: Sequence[int]) -> Iterator[Fault]:
        for tensor in _tensors(trial, steps[-1], "weights"):
            span = _last(tensor, steps, self.num_steps)
            last = tensor.value(span[-1], TRAIN)
            same = all(np.array_equal(tensor.value(step, TRAIN), last) for step in span[:-1])
            if same and _rate_is_near_its_peak(trial, steps):
                yield Fault(tensor.name, span[-1], f"has not changed since step {span[0]}")


@dataclass(frozen=True)
class WeightUpdateRatio:
    """Fires when a weight matrix moves by too large or too small a fraction of its norm per step.

    Over n steps, the change is divided by the root of n, as for a random walk.
    """

    small_threshold: float = 1e-7
    large_threshold: float = 1.0
    needs: ClassVar[tuple[str, ...]] = ("weights",)
    cause: ClassVar[str] = "the learning rate is too high or too low for the size of this weight"

    def check(self, trial: Trial, steps: Sequence[int]) -> Iterator[Fault]:
        for tensor in _matrices(trial, steps[-1], "weights"):
            before, step = _last(tensor, steps, 2)
            old, new = (tensor.value(each, TRAIN).astype(np.float64) for each in (before, step))
            if not (np.isfinite(old).all() and np.isfinite(new).all() and old.any()):
                continue
            ratio = np.linalg.norm(new - old) / np.linalg.norm(old) / np.sqrt(step - before)
            if ratio > self.large_threshold or (
                ratio < self.small_threshold and _rate_is_near_its_peak(trial, steps)
            ):
                yield Fault(tensor.name, step, f"moves by {ratio:.2g} of its norm in a step")


def name_of(rule: object) -> str:
    """Returns a rule's class name in snake case: "dead_relu" for DeadRelu."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", type(rule).__name__).lower()


RULES: dict[str, Rule] = {
    name_of(rule): rule
    for rule in (
        VanishingGradient(),
        ExplodingTensor(),
        LossNotDecreasing(),
        Overfit(),
        DeadRelu(),
        UnchangedTensor(),
        WeightUpdateRatio(),
    )
}


def resolve(rules: Iterable[Rule | str]) -> list[Rule]:
    """Turns rule names into rules with default thresholds. "all" stands for every built-in rule."""
    found: list[Rule] = []
    for rule in [rules] if isinstance(rules, str) else rules:
        if not isinstance(rule, str):
            found.append(rule)
        elif rule == "all" or rule in RULES:
            found += RULES.values() if rule == "all" else [RULES[rule]]
        else:
            raise unknown("rule", rule, RULES)
    return found


def _tensors(trial: Trial, step: int, kind: str, *, required: bool = True) -> list[Tensor]:
    names = trial.tensor_names(step=step, mode=TRAIN, collection=kind)
    if required and not names:
        raise Unavailable(f"needs the collection {kind}")
    return [Tensor(trial, name) for name in names]


def _matrices(trial: Trial, step: int, kind: str) -> list[Tensor]:
    return [each for each in _tensors(trial, step, kind) if len(each.shape(step, TRAIN)) > 1]


def _last(tensor: Tensor, steps: Sequence[int], count: int) -> list[int]:
    own = [step for step in tensor.steps(TRAIN) if step <= steps[-1]]
    if len(own) < count:
        raise Unavailable(f"needs {count} saved steps")
    return own[-count:]


def _rate_is_near_its_peak(trial: Trial, steps: Sequence[int]) -> bool:
    """Whether the run is outside a warm-up and the end of a decay, where weights hardly move."""
    for name in trial.tensor_names(step=steps[-1], mode=TRAIN, regex="^metrics/.*learning_rate$"):
        saved = trial.tensor(name).values(TRAIN)
        rates = [float(rate) for step, rate in saved.items() if step <= steps[-1]]
        if rates[-1] < max(rates) / 10 or rates[-1] > min(rates[-2:]):
            return False
    return True
