"""Pretrains BERT to fill in masked words and to tell whether one segment follows another.

    python -m official.bert.run_pretraining --input_file 'train-*.tfrecord' \\
        --eval_file held-out.tfrecord --bert_config_file bert_config.json --vocab_file vocab.txt \\
        --do_train --learning_rate 1e-4 --output_dir runs/pretraining

create_pretraining_data writes the records. With --init_checkpoint, it goes on from that model.
"""

import logging
from functools import partial

import tensorflow as tf

from official.bert import export, mlperf_rules, pretrained, pretraining_data, reports, sources
from official.bert.optimization import optimizers
from official.bert.pretrained import Basis
from official.bert.pretraining_data import INPUTS, PretrainingData
from official.bert.pretraining_settings import PretrainingSettings, implied_for_pretraining
from official.bert.settings import SMALL
from official.bert.weight_names import NETWORK
from official.models.bert import BertConfig, BertPretrainer, Features
from official.utils import (
    DataIdentity,
    EstimatorSpec,
    Experiment,
    InputError,
    ModeKeys,
    Networks,
    Recipe,
    Serving,
    Weighted,
    files,
    model,
)
from official.utils.training.model_fn import ModelFn
from official.utils.training.trained_run import TrainedRun

_log = logging.getLogger("official.bert.run_pretraining")

_TRAINING_BATCHES_EVALUATED = 100


def networks(params: PretrainingSettings) -> Networks:
    return {NETWORK: BertPretrainer(pretrained.config_of(params))}


def serving(params: PretrainingSettings, basis: Basis | None = None) -> Serving:
    return export.serving(basis or Basis.of(params), "BertForPreTraining", inputs=INPUTS)


@model(
    networks,
    optimizers,
    settings=PretrainingSettings,
    serving_fn=serving,
    warm_start_fn=pretrained.warm_start,
)
def pretraining_model_fn(
    features: Features,
    labels: None,
    mode: ModeKeys,
    params: PretrainingSettings,
    networks: Networks,
) -> EstimatorSpec:
    """Predicts masked tokens and whether two segments follow. The labels are among the features."""
    inputs = {name: features[name] for name in INPUTS}
    word_logits, pair_logits = networks[NETWORK](inputs, training=mode == ModeKeys.TRAIN)
    words = tf.argmax(word_logits, -1)  # int64, since a GPU compares int32 on the host
    predictions = {
        "masked_lm_ids": tf.cast(words, tf.int32),
        "next_sentence_probabilities": tf.nn.softmax(pair_logits),
    }
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions)

    cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
    hidden_words, weights = (
        tf.cast(features["masked_lm_ids"], tf.int64),
        features["masked_lm_weights"],
    )
    is_random = tf.reshape(tf.cast(features["next_sentence_labels"], tf.int64), [-1])
    losses = {
        "masked_lm_loss": Weighted(cross_entropy(hidden_words, word_logits), weights),
        "next_sentence_loss": cross_entropy(is_random, pair_logits),
    }
    accuracies = {
        "masked_lm_accuracy": Weighted(words == hidden_words, weights),
        "next_sentence_accuracy": tf.argmax(pair_logits, -1) == is_random,
    }
    return EstimatorSpec(mode, predictions, {NETWORK: list(losses.values())}, losses | accuracies)


def model_fn_builder(
    bert_config: BertConfig,
    init_checkpoint: files.PathLike | None,
    learning_rate: float,
    num_train_steps: int | None,
    num_warmup_steps: int | None,
    use_tpu: bool = False,
    use_one_hot_embeddings: bool = False,
) -> ModelFn:
    """Returns a model_fn, from google-research/bert's arguments. The last two change nothing."""
    return pretraining_model_fn.with_defaults(
        **pretrained.builder_defaults(
            bert_config, init_checkpoint, learning_rate, num_train_steps, num_warmup_steps
        )
    )


def _require_plain_bert(basis: Basis, settings: PretrainingSettings) -> None:
    if (variant := basis.config.variant) != "bert":
        raise InputError(f"pretraining has BERT's objective and records, and not {variant}'s")
    if settings.init_checkpoint and not TrainedRun.resumed_by(settings):
        source = sources.locate(settings.init_checkpoint)
        path = source.find(source.config_name)
        if path and files.read_json(path).get("tie_word_embeddings") is False:
            raise InputError(f"{path}: tie_word_embeddings is false, and pretraining ties them")


def plan(settings: PretrainingSettings) -> Experiment:
    params, basis = settings, Basis.of(settings, resuming=True)
    _require_plain_bert(basis, settings)

    def load(patterns: tuple[str, ...], synthetic_documents: int) -> PretrainingData:
        if params.use_synthetic_data:
            return pretraining_data.make_synthetic(basis.config, params, synthetic_documents)
        if not patterns:
            raise InputError("give input_file")
        data = pretraining_data.load(patterns, basis.config, params)
        _log.info("%s: %d records", ", ".join(patterns), data.records.size)
        return data

    def identify(data: PretrainingData | None, patterns: tuple[str, ...]) -> DataIdentity | None:
        origin = params.data_origin(", ".join(patterns))
        return DataIdentity.of(origin, data.records.size, data.records.digest) if data else None

    train = None if params.eval_only else load(params.input_file, 256)
    dev = load(params.eval_file or params.input_file, 8) if params.do_eval else None
    if dev and params.input_file and not params.eval_file:
        _log.warning("evaluating on input_file; give eval_file for a held-out score")
        steps = params.max_eval_steps or _TRAINING_BATCHES_EVALUATED
        params = params.with_derived(max_eval_steps=steps)
    if train:
        params = params.replace(num_train_examples=train.records.size)
    return Experiment(
        model_fn=pretraining_model_fn.with_data(serving_fn=partial(serving, basis=basis)),
        params=params,
        train_input_fn=partial(train.batches, True, params.batch_size) if train else None,
        eval_input_fn=partial(dev.batches, False, params.eval_batch_size) if dev else None,
        dataset_name="pretraining records",
        metric="masked_lm_accuracy",
        eval_examples=dev.records.size if dev else None,
        train_data=identify(train, params.input_file),
        eval_data=identify(dev, params.eval_file or params.input_file),
        raw_examples={k: v for k, v in dev.first(3).items() if k in INPUTS} if dev else None,
        mlperf=mlperf_rules.benchmark(params),
        files=basis.to_files(),
        outputs=lambda end: (
            reports.eval_results(end.evaluation, end.data) if end.evaluation else {}
        ),
        output_names=[reports.EVAL_RESULTS],
    )


recipe = Recipe(PretrainingSettings, plan, small=SMALL, implied=implied_for_pretraining)

if __name__ == "__main__":
    recipe.main()
