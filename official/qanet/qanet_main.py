"""QANet on SQuAD 1.1.

    python -m official.qanet.qanet_main --data_path DIR --vectors_file glove.840B.300d.txt \\
        --mode train_and_eval

DIR holds train-v1.1.json and dev-v1.1.json. The defaults are the paper's model, for which it
published EM 73.6 and F1 82.7. `--recipe upstream` is tensorflow/tpu's cut-down one, and
`--recipe small` is sized for a CPU.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import tensorflow as tf
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from official.models.qanet import INPUTS, Features, QANet
from official.qanet import answers, recipes
from official.qanet.data import Data, serving, with_data
from official.qanet.network_settings import Network
from official.qanet.settings import MAIN, QuestionSettings, implied_mode
from official.utils import (
    EstimatorSpec,
    Experiment,
    InputContext,
    ModeKeys,
    Networks,
    Optimizers,
    Recipe,
    WarmStart,
    Weighted,
    group,
    input_of,
    model,
    setting,
)
from official.utils.flags.fields import Beta, Decay, free
from official.utils.training.optimizers import Adam
from official.utils.training.schedules import Schedule


@dataclass(frozen=True, kw_only=True)
class QANetSettings(QuestionSettings):
    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = recipes.BY_NAME

    network = group(Network)
    learning_rate: PositiveFloat = setting(1e-3, "Adam's learning rate after the warm-up.", "lr")
    warmup_steps: NonNegativeInt = setting(1000, "Raise the learning rate over this many steps.")
    warmup: Literal["log", "linear"] = setting(
        "log", "How the learning rate rises: log, as a logarithm of the step, or linear, from 0."
    )
    beta_1: Beta = setting(0.8, "The decay of Adam's running mean of the gradient.")
    beta_2: Beta = setting(0.999, "The decay of Adam's running mean of the squared gradient.")
    epsilon: PositiveFloat = setting(1e-7, "Adam adds this to the denominator of its update.")
    grad_clip_norm: NonNegativeFloat = setting(5.0, "Clip the gradient to this norm, unless 0.")
    l2_reg: NonNegativeFloat = setting(3e-7, "Add this times sum(w^2) / 2 to the loss.")
    ema_decay: Decay | None = 0.9999
    batch_size: PositiveInt = 32
    train_epochs: PositiveInt | PositiveFloat = free(
        30, "Train for this many epochs.", "num_epochs", "te"
    )


def networks(params: QANetSettings) -> Networks:
    return {"qanet": QANet(params.network.config())}


def optimizers(params: QANetSettings) -> Optimizers:
    def rate(step: tf.Tensor) -> tf.Tensor:
        if params.warmup == "linear" and params.warmup_steps:
            share = step / params.warmup_steps
        else:
            share = tf.math.log(step + 2) / np.log(max(1, params.warmup_steps) + 1)
        return params.learning_rate * tf.minimum(share, 1)

    options = {name: getattr(params, name) for name in ("beta_1", "beta_2", "epsilon")}
    return {"qanet": Adam(Schedule(rate), global_clipnorm=params.grad_clip_norm or None, **options)}


@model(
    networks,
    optimizers,
    settings=QANetSettings,
    serving_fn=serving,
    warm_start_fn=partial(WarmStart.whole, main=MAIN),
    data_fn=with_data,
)
def model_fn(
    features: Features, labels: None, mode: ModeKeys, params: QANetSettings, networks: Networks
) -> EstimatorSpec:
    """Finds the answer's span in each passage.

    The labels are the features `start` and `end`: the answer's tokens, or -1 if it is absent.
    """
    network = networks["qanet"]
    tokens = {name: features[name] for name in INPUTS if name in features}
    starts, ends = network(tokens, training=mode == ModeKeys.TRAIN)
    span = answers.best_span(starts, ends, params.max_answer_length)
    if mode == ModeKeys.PREDICT:
        total = tf.reduce_logsumexp(starts, 1) + tf.reduce_logsumexp(ends, 1)
        return EstimatorSpec(mode, span | {"probability": tf.exp(span["score"] - total)})

    start, end = (tf.cast(features[name], tf.int64) for name in ("start", "end"))
    has_answer = tf.cast(start >= 0, tf.float32)
    cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
    loss = cross_entropy(tf.maximum(start, 0), starts) + cross_entropy(tf.maximum(end, 0), ends)
    terms = [loss if mode == ModeKeys.TRAIN else Weighted(loss, has_answer)]
    if params.l2_reg:
        squares = [tf.nn.l2_loss(each) for each in network.trainable_variables]
        terms.append(params.l2_reg * tf.add_n(squares))
    first, last = (tf.cast(span[name], tf.int64) for name in ("start", "end"))
    hits = {"acc_start": tf.equal(first, start), "acc_end": tf.equal(last, end)}
    hits["acc_span"] = hits["acc_start"] & hits["acc_end"]
    metrics = {name: Weighted(hit, has_answer) for name, hit in hits.items()}
    row = {"row": features["row"], "true_start": start} if "row" in features else {}
    return EstimatorSpec(mode, span | row, {"qanet": terms}, metrics)


@input_of(model_fn)
def input_fn(
    is_training: bool,
    params: Any = None,
    context: InputContext | None = None,
    data: Data | None = None,
) -> tf.data.Dataset:
    """Returns batches of the questions that `params` name. `data` saves reading them again."""
    data = data or Data(params)
    data.require_fit_to(model_fn)
    return (data.train if is_training else data.dev).input_fn(context)


def plan(settings: QANetSettings) -> Experiment:
    settings.require_fit_to_mode()
    data = Data(settings, in_model_dir=True)
    trains, reads_dev = not settings.eval_only, settings.mode != "train"
    evaluates = settings.mode in ("eval", "train_and_eval")
    params = data.params.with_derived(num_train_examples=len(data.train)) if trains else data.params
    writes_answers = settings.mode == "predict" or settings.predict_path
    return Experiment.of(
        data.given_to(model_fn),
        input_fn,
        params,
        data,
        trains=trains,
        evaluates=evaluates,
        dataset_name="SQuAD",
        metric="f1",
        eval_examples=len(data.dev.questions) if evaluates else None,
        train_data=data.identity(is_training=True) if trains else None,
        eval_data=data.identity(is_training=False) if reads_dev else None,
        raw_examples=data.raw_examples() if reads_dev else {},
        files=data.run_files(),
        **(answers.outputs(data.dev, settings.predict_path) if writes_answers else {}),
    )


recipe = Recipe(
    QANetSettings,
    plan,
    small=recipes.FOR_CHECK,
    implied=implied_mode,
    model_fn=model_fn,
    text_reader=answers.Reader,
)
qanet_model_fn = model_fn

if __name__ == "__main__":
    recipe.main()
