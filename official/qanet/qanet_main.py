"""QANet on SQuAD 1.1.

    python -m official.qanet.qanet_main --data_path DIR --vectors_file glove.840B.300d.txt \\
        --mode train_and_eval

DIR holds train-v1.1.json and dev-v1.1.json. The defaults are the paper's model, for which it
published EM 73.6 and F1 82.7. `--recipe upstream` is tensorflow/tpu's cut-down one, and
`--recipe small` is sized for a CPU.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from official.models.qanet import Features, QANet
from official.qanet import sources
from official.qanet.examples import Examples
from official.qanet.raw_text import Reader
from official.qanet.settings import QANetSettings, implied
from official.qanet.vocabulary import Vocabulary
from official.utils import (
    DataIdentity,
    EstimatorSpec,
    Experiment,
    InputError,
    ModeKeys,
    Networks,
    Optimizers,
    Outcome,
    Recipe,
    Serving,
    WarmStart,
    Weighted,
    files,
    model,
)
from official.utils.data import squad
from official.utils.training.optimizers import Adam
from official.utils.training.schedules import Schedule

NETWORK = "qanet"
PREDICTIONS = "predictions.json"


def networks(params: QANetSettings, vectors: np.ndarray | None = None) -> Networks:
    network = QANet(params.network)
    if vectors is not None:
        network.set_word_vectors(vectors)
    return {NETWORK: network}


def optimizers(params: QANetSettings) -> Optimizers:
    def rate(step: tf.Tensor) -> tf.Tensor:
        if params.warmup == "linear" and params.warmup_steps:
            share = step / params.warmup_steps
        else:
            share = tf.math.log(step + 2) / np.log(max(1, params.warmup_steps) + 1)
        return params.learning_rate * tf.minimum(share, 1)

    options = {name: getattr(params, name) for name in ("beta_1", "beta_2", "epsilon")}
    return {NETWORK: Adam(Schedule(rate), global_clipnorm=params.grad_clip_norm or None, **options)}


def serving(params: QANetSettings, vocabulary: Vocabulary | None = None) -> Serving:
    shapes: dict[str, list[int | None]] = {"words": [None, None]}
    if params.char_dim:
        shapes["chars"] = [None, None, params.max_word_length]
    inputs = {
        f"{part}_{kind}": tf.TensorSpec(shape, tf.int32)
        for part in ("context", "question")
        for kind, shape in shapes.items()
    }
    beside = {"vocab.txt": vocabulary.as_text()} if vocabulary else {}
    return Serving(inputs, extra_files=lambda networks: beside)


def best_span(starts: tf.Tensor, ends: tf.Tensor, longest: int) -> dict[str, tf.Tensor]:
    """The span of at most `longest` tokens whose two logits have the highest sum."""
    padded = tf.pad(ends, [[0, 0], [0, longest - 1]], constant_values=-np.inf)
    lasts = tf.range(tf.shape(ends)[1])[:, None] + tf.range(longest)
    scores = tf.reshape(
        starts[..., None] + tf.gather(padded, lasts, axis=1), [tf.shape(ends)[0], -1]
    )
    best = tf.argmax(scores, 1)  # int64, since a GPU leaves arithmetic on int32 to the host
    first = best // longest
    start, end = (tf.cast(each, tf.int32) for each in (first, first + best % longest))
    return {"start": start, "end": end, "score": tf.reduce_max(scores, 1)}


def warm_start(params: QANetSettings) -> WarmStart | None:
    """Loads another run whole. Word vectors cannot be loaded here, without the data's words."""

    def refuse() -> Any:
        raise InputError(
            "vectors_file is read together with the data. Use recipe.run, or give the Estimator "
            "the model_fn and the params of recipe.plan(settings)"
        )

    if source := params.pretrained_model_checkpoint_path:
        return WarmStart(source, reset_head=False)
    return WarmStart(params.vectors_file, read=refuse) if params.vectors_file else None


@model(networks, optimizers, settings=QANetSettings, serving_fn=serving, warm_start_fn=warm_start)
def qanet_model_fn(
    features: Features, labels: None, mode: ModeKeys, params: QANetSettings, networks: Networks
) -> EstimatorSpec:
    """Finds the answer's span in each passage.

    The labels are the features `start` and `end`: the answer's tokens, or -1 if it is absent.
    """
    network = networks[NETWORK]
    starts, ends = network(features, training=mode == ModeKeys.TRAIN)
    span = best_span(starts, ends, params.max_answer_length)
    if mode == ModeKeys.PREDICT:
        total = tf.reduce_logsumexp(starts, 1) + tf.reduce_logsumexp(ends, 1)
        return EstimatorSpec(mode, span | {"probability": tf.exp(span["score"] - total)})

    start, end = (tf.cast(features[name], tf.int64) for name in ("start", "end"))
    has_answer = tf.cast(start >= 0, tf.float32)
    cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
    loss = cross_entropy(tf.maximum(start, 0), starts) + cross_entropy(tf.maximum(end, 0), ends)
    terms = [loss if mode == ModeKeys.TRAIN else Weighted(loss, has_answer)]
    if params.l2_reg:
        terms.append(
            params.l2_reg * tf.add_n([tf.nn.l2_loss(v) for v in network.trainable_variables])
        )
    first, last = (tf.cast(span[name], tf.int64) for name in ("start", "end"))
    hits = {"acc_start": tf.equal(first, start), "acc_end": tf.equal(last, end)}
    hits["acc_span"] = hits["acc_start"] & hits["acc_end"]
    metrics = {name: Weighted(hit, has_answer) for name, hit in hits.items()}
    row = {"row": features["row"]} if "row" in features else {}
    return EstimatorSpec(mode, span | row, {NETWORK: terms}, metrics)


def scores(dev: Examples, spans: Mapping[str, np.ndarray], *_: Any) -> dict[str, float]:
    """`em` is tensorflow/tpu's name for `exact_match`."""
    texts = dev.answers(spans)
    found = squad.score_questions([each for each in dev.questions if each.id in texts], texts)
    return found | {"em": found["exact_match"], "eval_examples": len(texts)}


def predictions(dev: Examples, outcome: Outcome) -> dict[str, str]:
    """The text of predictions.json. It takes the evaluation's spans if they are of every row."""
    spans = outcome.predictions
    if spans is None or len(spans["row"]) < len(dev):
        rows = list(outcome.predict(dev.input_fn))
        spans = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        spans["row"] = np.arange(len(rows))
    answers = dev.answers(spans)
    return {PREDICTIONS: files.to_json(answers, indent=2) + "\n"}


def plan(settings: QANetSettings) -> Experiment:
    settings.require_fit_to_mode()
    if settings.predict_path:
        sources.require_room_for_answers(settings.predict_path)
    seen = [] if settings.eval_only else sources.questions(settings, is_training=True)
    unseen = [] if settings.mode == "train" else sources.questions(settings, is_training=False)
    vocabulary, params = sources.vocabulary(settings, seen, unseen)
    train = Examples(seen, vocabulary, params, is_training=True) if seen else None
    dev = Examples(unseen, vocabulary, params, is_training=False) if unseen else None
    params = params.replace(num_train_examples=len(train)) if train else params
    scored = dev if params.mode != "predict" else None
    answered = dev if params.mode == "predict" or params.predict_path else None
    first = next(iter(dev.input_fn())) if dev else {}
    model_fn = qanet_model_fn.with_networks(partial(networks, vectors=vocabulary.vectors))
    if not params.pretrained_model_checkpoint_path:
        model_fn.warm_start_fn = lambda params: None  # the networks are built with their vectors
    return Experiment(
        model_fn=model_fn.with_data(
            serving_fn=partial(serving, vocabulary=vocabulary),
            score_fn=partial(scores, scored) if scored else None,
        ),
        params=params,
        train_input_fn=train.input_fn if train else None,
        eval_input_fn=scored.input_fn if scored else None,
        dataset_name="SQuAD",
        metric="f1",
        eval_examples=len(scored.questions) if scored else None,
        train_data=DataIdentity.of_questions(
            params.data_origin(params.train_file or params.data_dir), seen
        ),
        eval_data=DataIdentity.of_questions(
            params.data_origin(params.predict_file or params.data_dir), unseen
        ),
        raw_examples={name: first[name].numpy() for name in serving(params).inputs if dev},
        files={
            sources.VOCABULARY_FILE: vocabulary.as_text(),
            "config.json": files.to_json(params.as_config(), indent=2) + "\n",
        },
        outputs=partial(predictions, answered) if answered else lambda outcome: {},
        output_names=[PREDICTIONS] if answered else [],
        copies={PREDICTIONS: params.predict_path} if params.predict_path else {},
    )


recipe = Recipe(
    QANetSettings,
    plan,
    implied=implied,
    model_fn=qanet_model_fn,
    text_reader=Reader,
    small={
        "use_synthetic_data": True,
        "mode": "train_and_eval",
        "word_dim": 8,
        "char_dim": 4,
        "highway_layers": 1,
        "hidden_size": 8,
        "num_heads": 2,
        "embedding_convs": 0,
        "model_blocks": 1,
        "model_convs": 1,
        "model_passes": 2,
        "layer_dropout": 0.0,
        "stochastic_depth": 0.0,
        "max_length": 16,
        "batch_size": 8,
        "warmup_steps": 0,
    },
)

if __name__ == "__main__":
    recipe.main()
