"""Defines learning-rate schedules as functions of the step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """Lets a Keras optimizer use a plain function of the step, which it gets as a float."""

    def __init__(self, function: Callable[[tf.Tensor], tf.Tensor]) -> None:
        self._function = function

    def __call__(self, step: Any) -> tf.Tensor:
        return tf.cast(self._function(tf.cast(step, tf.float64)), tf.float32)


def piecewise(boundaries: Sequence[int], rates: Sequence[float]) -> Schedule:
    """Returns a schedule of rates[i] through step boundaries[i], and the last rate after that."""
    if len(rates) != len(boundaries) + 1:
        raise ValueError(f"{len(boundaries)} boundaries need {len(boundaries) + 1} rates")

    def rate(step: tf.Tensor) -> tf.Tensor:
        passed = tf.cast(step > tf.constant(boundaries, tf.float64), tf.int32)
        return tf.gather(tf.constant(rates, tf.float64), tf.reduce_sum(passed))

    return Schedule(rate)


def cosine(peak: float, total_steps: int, alpha: float) -> Schedule:
    """Returns a schedule that falls along half a cosine wave from `peak` to `alpha * peak`."""

    def rate(step: tf.Tensor) -> tf.Tensor:
        wave = (1 + tf.cos(math.pi * tf.minimum(step / total_steps, 1))) / 2
        return peak * (alpha + (1 - alpha) * wave)

    return Schedule(rate)


def polynomial(peak: float, end: float, start_step: int, end_step: int, power: float) -> Schedule:
    """Returns a polynomial decay from `peak` at `start_step` to `end` at `end_step`."""

    def rate(step: tf.Tensor) -> tf.Tensor:
        left = tf.clip_by_value((end_step - step) / max(1, end_step - start_step), 0, 1)
        return end + (peak - end) * left**power

    return Schedule(rate)


def with_warmup(
    decay: Callable[[tf.Tensor], Any], peak: float, steps: int, start: int = 0
) -> Schedule:
    """Rises from zero to `peak` for `steps` from `start` on, and then follows `decay`.

    `decay` is a schedule, or a plain function of the step.
    """
    schedule = decay if isinstance(decay, Schedule) else Schedule(decay)
    if not steps:
        return schedule
    return Schedule(
        lambda step: tf.where(
            step - start < steps, tf.cast(peak * (step - start) / steps, tf.float32), schedule(step)
        )
    )
