"""BERT's optimizer and its learning-rate schedule."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import keras
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from official.bert.pretrained.weight_names import NETWORK
from official.utils import Optimizers, RunSettings, setting
from official.utils.flags.fields import Beta, Fraction, Group
from official.utils.training import schedules
from official.utils.training.optimizers import AdamWeightDecay, Lamb


@dataclass(frozen=True, kw_only=True)
class Optimization(Group):
    """Adam with weight decay, or LAMB, with a linear warm-up and a linear decay."""

    help_topic: ClassVar[str] = "The optimizer"

    optimizer: Literal["adamw", "lamb"] = setting("adamw", "The optimizer: adamw or lamb.")
    learning_rate: PositiveFloat = setting(
        5e-5, "The peak learning rate. The rate rises to it linearly, and then falls to zero."
    )
    warmup_proportion: Fraction = setting(0.1, "Warm up for this fraction of the run.")
    num_warmup_steps: NonNegativeInt | None = setting(
        None, "Warm up for this many steps, in place of warmup_proportion."
    )
    weight_decay: NonNegativeFloat = setting(
        0.01, "The rate of weight decay, for all weights but biases and layer norms."
    )
    beta_1: Beta = setting(0.9, "The decay of the running mean of the gradient.")
    beta_2: Beta = setting(0.999, "The decay of the running mean of the squared gradient.")
    epsilon: PositiveFloat = setting(1e-6, "Added to the update's denominator, to keep it above 0.")

    def validate(self, settings: RunSettings) -> None:
        settings.require_effect_if_given(
            warmup_proportion=(self.num_warmup_steps is None, "--num_warmup_steps None")
        )

    def warmup_steps(self, total_steps: int) -> int:
        given = self.num_warmup_steps
        return int(total_steps * self.warmup_proportion) if given is None else given

    def build(self, total_steps: int, warmup_start: int = 0) -> keras.Optimizer:
        """The decay runs from step 0, so the rate drops a little as the warm-up ends."""
        peak = self.learning_rate
        decay = schedules.polynomial(peak, 0.0, 0, total_steps, power=1)
        return (Lamb if self.optimizer == "lamb" else AdamWeightDecay)(
            schedules.with_warmup(decay, peak, self.warmup_steps(total_steps), warmup_start),
            decay_rate=self.weight_decay,
            beta_1=self.beta_1,
            beta_2=self.beta_2,
            epsilon=self.epsilon,
            global_clipnorm=1.0,
        )


def optimizers(params: RunSettings) -> Optimizers:
    """The optimizer for fine-tuning, from the settings' `optimization` group."""
    return {NETWORK: params.optimization.build(params.total_steps)}
