"""BERT's optimizer and its learning-rate schedule."""

from official.bert.settings import BertSettings
from official.bert.weight_names import NETWORK
from official.utils import Optimizers
from official.utils.training import schedules
from official.utils.training.optimizers import AdamWeightDecay, Lamb


def optimizers(params: BertSettings) -> Optimizers:
    """The decay runs from step 0, so the rate falls a little as the warm-up ends."""
    peak = params.learning_rate
    decay = schedules.polynomial(peak, 0.0, 0, params.total_steps, power=1)
    optimizer = (Lamb if params.optimizer == "lamb" else AdamWeightDecay)(
        schedules.with_warmup(decay, peak, params.warmup_steps, params.warmup_start),
        decay_rate=params.weight_decay,
        beta_1=params.beta_1,
        beta_2=params.beta_2,
        epsilon=params.epsilon,
        global_clipnorm=1.0,
    )
    return {NETWORK: optimizer}
