"""The optimizer and the learning-rate schedule that a ResNet's settings describe."""

from official.resnet.settings import ResNetSettings
from official.utils import Optimizers
from official.utils.training import schedules
from official.utils.training.optimizers import Lars, Momentum

NETWORK = "resnet"
POLYNOMIAL_POWER = 2


def optimizers(params: ResNetSettings) -> Optimizers:
    if params.enable_lars:
        return {NETWORK: Lars(schedule(params), params.momentum, params.weight_decay)}
    return {NETWORK: Momentum(schedule(params), params.momentum, params.nesterov)}


def schedule(params: ResNetSettings, peak: float | None = None) -> schedules.Schedule:
    peak, total, warmup = peak or peak_rate(params), params.total_steps, warmup_steps(params)
    if params.schedule_name == "cosine":
        decay = schedules.cosine(peak, total, params.cos_alpha)
    elif params.schedule_name == "polynomial":
        decay = schedules.polynomial(
            peak, params.end_learning_rate, warmup, params.decay_end_step or total, POLYNOMIAL_POWER
        )
    elif params.schedule_name == "linear":
        decay = schedules.polynomial(peak, 0.0, warmup, total, 1)
    else:
        boundaries = [int(round(point * total, 6)) for point in params.decay_points]
        decay = schedules.piecewise(boundaries, [peak / 10**n for n in range(len(boundaries) + 1)])
    return schedules.with_warmup(decay, peak, warmup)


def peak_rate(params: ResNetSettings) -> float:
    if params.learn_rate:
        return params.learn_rate
    if not params.enable_lars:
        return (params.base_learning_rate or params.default_base_rate) * params.batch_size / 256
    # The rates of the MLPerf v0.5 reference.
    rates = ((8192, 5.0), (16384, 10.0), (32768, 25.0))
    return next((rate for limit, rate in rates if params.batch_size < limit), 32.0)


def warmup_steps(params: ResNetSettings) -> int:
    """Five epochs in ninety, or fourteen for LARS's largest batches, scaled to the run."""
    if params.warmup_epochs is not None:
        return round(params.warmup_epochs * params.steps_per_epoch)
    by_default = params.enable_lars or params.warms_up_by_default
    if not (by_default if params.warm_up is None else params.warm_up):
        return 0
    epochs = 14 if params.enable_lars and params.batch_size >= 32768 else 5
    return round(params.total_steps * epochs / 90)
