"""The transfer recipe, for any classifier: first its head alone, and then every layer.

The fitted head is the run's step 0. With `keep_best`, the driver evaluates that step too and
exports the best evaluation, so training every layer cannot make the model worse.
"""

import logging
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from official.utils.errors import InputError
from official.utils.flags.fields import Group, setting
from official.utils.flags.run_settings import RunSettings
from official.utils.training import head_fitting
from official.utils.training.contract import Networks
from official.utils.training.weights.checkpoints import Values
from official.utils.training.weights.names import named_weights

_log = logging.getLogger(__name__)

NAME = "transfer"
RECIPE = {"fit_head": True, "keep_best": True, "calibrate": True}
"""What each main's `--recipe transfer` has, beside its optimizer."""
OF_A_LONGER_RUN = {
    *("train_epochs", "max_train_steps", "patience", "stop_threshold", "epochs_between_evals"),
    "steps_per_eval",
}
"""With one of these settings, `fine_tune` goes on training the head that it has fitted."""
_MIRRORED_EXAMPLES = 500

Examples = Callable[[int], tuple[tf.data.Dataset, int]]
"""Gives batches of (inputs, labels) for about so many examples at most, and says how many."""


@dataclass(frozen=True, kw_only=True)
class Transfer(Group):
    """What a main does to a classifier's last layer, outside the training steps."""

    help_topic: ClassVar[str] = "Fine-tuning"
    main_only: ClassVar[tuple[str, ...]] = ("fit_head", "calibrate")

    fit_head: bool = setting(
        False,
        "Before the first step, fit the last layer to the frozen network's features. The transfer "
        "recipe does so, as does fine_tune unless you give a learning rate or an optimizer.",
    )
    calibrate: bool = setting(
        False, "Scale the exported last layer so that its probabilities fit the evaluation data."
    )

    def validate(self, settings: RunSettings) -> None:
        if settings.recipe == NAME and settings.fine_tune:
            raise InputError("--recipe transfer trains every layer, and fine_tune only the last")
        settings.require_effect(calibrate=(settings.keep_best, "keep_best"))


def with_length(params: Any) -> Any:
    """Gives the recipe from 25 epochs for a hundred examples down to 3 for ten thousand.

    It evaluates only at the end, since among many candidates a lucky one would win.
    """
    if params.recipe != NAME or params.eval_only or params.given & {"train_epochs", "train_steps"}:
        return params
    epochs = min(25, max(3, round(300 / math.sqrt(params.num_train_examples))))
    cadence = {} if params.given & OF_A_LONGER_RUN else {"epochs_between_evals": epochs}
    return params.with_derived(train_epochs=epochs, **cadence)


def learning_rate(network: keras.Model, examples: int) -> float:
    """A peak rate for Adam, whose steps have that size whatever the weights' own.

    It is in proportion to the kernels' typical size over their number, and lower for under 400
    examples. That gives BERT-Base its usual 5e-5, and ten times more to much smaller networks.
    """
    kernels = [each.numpy() for each in network.trainable_variables if each.name == "kernel"][:-1]
    if not kernels:
        return 1e-4
    size = np.median([np.sqrt(np.mean(each**2)) for each in kernels])
    return float(f"{0.06 * size / max(8, len(kernels)) * min(1, math.sqrt(examples / 400)):.2g}")


@dataclass(frozen=True, kw_only=True)
class Stages:
    """Fits and calibrates the head of one network. Only the chief calls its methods."""

    params: RunSettings
    network: str
    """The network's name."""
    training: Examples
    """The training examples, as evaluation would see them."""
    held_out: Examples
    balanced: bool = False
    """Whether each class counts alike in the fit."""
    reader: head_fitting.Reader = operator.call
    mirrored: Callable[[tf.Tensor], tf.Tensor] | None = None
    """Mirrors a batch of inputs, for a model that has the setting `mirror`."""

    def fitted_head(self, networks: Networks) -> Values:
        """The head's weights, by name."""
        network = networks[self.network]
        head = head_fitting.head_of(network)
        if not head.use_bias:
            raise InputError(f"fit_head needs a bias in the layer {head.name}; give --nofit_head")
        batches, count = self.training(head_fitting.MAX_EXAMPLES)
        total = self.params.num_train_examples or count
        _log.info(
            "%s the last layer to the frozen features of %s training examples",
            "Fitting" if self.params.fine_tune else "Stage 1 of 2: fitting",
            f"{count} of the {total}" if count < total else count,
        )
        features, labels = head_fitting.features_of(
            network, batches, count, "Features", self.reader
        )
        kernel, bias = head_fitting.solve(features, labels, head.units, self.balanced)
        loss = head_fitting.loss_of(features @ kernel + bias, labels)
        _log.info("Fitted the last layer, with a training loss of %.3g", loss)
        return dict(zip(self._head_names(networks), (kernel, bias), strict=True))

    def measured_settings(self, networks: Networks) -> dict[str, Any]:
        """The recipe's learning rate, and whether to mirror, unless the user has decided those."""
        params, network, found = self.params, networks[self.network], {}
        if params.recipe != NAME:
            return {}
        rate = params.names()["learning_rate"]
        if rate not in params.given and params.optimizer == "adamw":
            found[rate] = learning_rate(network, params.num_train_examples or 1)
        if (mirrored := self.mirrored) and "mirror" not in params.given:
            batches, count = self.training(_MIRRORED_EXAMPLES)
            (plain, labels), (changed, _) = (
                head_fitting.features_of(network, each, count, "Trying mirror images", self.reader)
                for each in (batches, batches.map(lambda inputs, own: (mirrored(inputs), own)))
            )
            outputs = head_fitting.head_of(network).units
            found["mirror"] = keeps = head_fitting.keeps_labels(plain, changed, labels, outputs)
            _log.info(
                "Training uses mirror images, since a trial head does as well on them; --nomirror "
                "overrides that"
                if keeps
                else "Training uses no mirror images, since a trial head could not show that they "
                "keep their labels; --mirror overrides that"
            )
        return found

    def calibrated(self, networks: Networks, snapshot: Values) -> Values:
        """A snapshot of these networks, with a temperature folded into the head's weights."""
        network = networks[self.network]
        batches, count = self.held_out(head_fitting.MAX_EXAMPLES)
        if batches.element_spec[1].dtype.is_floating:  # a number has no probability
            return snapshot
        features, labels = head_fitting.features_of(
            network, batches, count, "Calibrating", self.reader
        )
        kernel, *bias = (each.numpy() for each in head_fitting.head_of(network).weights)
        temperature = head_fitting.temperature(features @ kernel + sum(bias), labels)
        names = self._head_names(networks)
        scaled = {f"{kind}/{name}" for kind in ("networks", "averages") for name in names}
        return snapshot | {name: snapshot[name] / temperature for name in scaled & snapshot.keys()}

    def _head_names(self, networks: Networks) -> list[str]:
        names = {id(variable): name for name, variable in named_weights(networks).items()}
        return [names[id(each)] for each in head_fitting.head_of(networks[self.network]).weights]
