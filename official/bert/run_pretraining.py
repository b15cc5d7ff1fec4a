"""Pretrains BERT to fill in masked words and to tell whether one segment follows another.

    python -m official.bert.run_pretraining --input_file 'train-*.tfrecord' \\
        --eval_file held-out.tfrecord --bert_config_file bert_config.json --vocab_file vocab.txt \\
        --do_train --learning_rate 1e-4 --output_dir runs/pretraining

create_pretraining_data writes the records. With --init_checkpoint, it goes on from that model.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import tensorflow as tf
from pydantic import NonPositiveInt, PositiveInt

from official.bert import reports, upstream
from official.bert.optimization import Optimization
from official.bert.pretrained import initial_model
from official.bert.pretrained.initial_model import ConfigAndTokenizer, warm_start
from official.bert.pretrained.weight_names import NETWORK
from official.bert.pretraining import inputs, mlperf_rules
from official.bert.records import Records
from official.bert.serving import export
from official.bert.serving.raw_text import Reader
from official.bert.settings import SMALL, BertSettings, implied
from official.models.bert import BertPretrainer, Features
from official.models.bert.networks import TOKEN_INPUTS, token_inputs
from official.utils import (
    EstimatorSpec,
    Experiment,
    InputContext,
    ModeKeys,
    Networks,
    Optimizers,
    Recipe,
    Serving,
    Weighted,
    input_of,
    model,
    setting,
)
from official.utils.flags.fields import Path, group

INPUTS = (*TOKEN_INPUTS, "masked_lm_positions")


@dataclass(frozen=True, kw_only=True)
class PretrainingSettings(BertSettings):
    help_topic: ClassVar[str] = Optimization.help_topic
    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"mlperf": mlperf_rules.RECIPE}
    data_paths: ClassVar[tuple[str, ...]] = ("input_file", "eval_file")

    record_files = group(inputs.RecordFiles, max_predictions_per_seq=20)
    optimization = group(Optimization, learning_rate=5e-5, warmup_proportion=0.1, weight_decay=0.01)
    start_warmup_step: NonPositiveInt = setting(
        0, "Count the warm-up from this step, so that a negative one starts training part-way up."
    )
    batch_size: PositiveInt = 32
    train_steps: PositiveInt | None = 100_000
    model_dir: Path = "runs/bert_pretraining"

    def implied(self, *, in_model_dir: bool) -> Mapping[str, Any]:
        """Under MLPerf's recipe, the batch size brings the reference's hyperparameters."""
        trains_mlperf = self.recipe == "mlperf" and not self.eval_only
        tuned = mlperf_rules.at_reference_point(self) if trains_mlperf else {}
        held_out = self.record_files.implied(self)
        return {**tuned, **held_out, **super().implied(in_model_dir=in_model_dir)}

    @property
    def steps_between_evals(self) -> int:
        """At least 1,000 by default, so that a small text's epochs do not each cost a save."""
        is_asked = self.steps_per_eval or self.epochs_between_evals != 1
        return max(super().steps_between_evals, 1 if is_asked else 1000)


def networks(params: PretrainingSettings) -> Networks:
    return {NETWORK: BertPretrainer(initial_model.config_of(params))}


def optimizers(params: PretrainingSettings) -> Optimizers:
    return {NETWORK: params.optimization.build(params.total_steps, params.start_warmup_step)}


def serving(params: PretrainingSettings, bert: ConfigAndTokenizer | None = None) -> Serving:
    bert = bert or ConfigAndTokenizer.of(params)
    return export.serving(bert, "BertForPreTraining", inputs=INPUTS)


@model(
    networks, optimizers, settings=PretrainingSettings, serving_fn=serving, warm_start_fn=warm_start
)
def model_fn(
    features: Features, labels: None, mode: ModeKeys, params: BertSettings, networks: Networks
) -> EstimatorSpec:
    """Predicts masked tokens and whether two segments follow. The labels are among the features."""
    tokens = token_inputs(features) | {"masked_lm_positions": features["masked_lm_positions"]}
    word_logits, pair_logits = networks[NETWORK](tokens, training=mode == ModeKeys.TRAIN)
    words = tf.argmax(word_logits, -1)  # int64, since a GPU compares int32 on the host
    predictions = {
        "masked_lm_ids": tf.cast(words, tf.int32),
        "next_sentence_probabilities": tf.nn.softmax(pair_logits),
    }
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions)

    cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
    true_words = tf.cast(features["masked_lm_ids"], tf.int64)
    weights = features["masked_lm_weights"]
    is_random = tf.reshape(tf.cast(features["next_sentence_labels"], tf.int64), [-1])
    losses = {
        "masked_lm_loss": Weighted(cross_entropy(true_words, word_logits), weights),
        "next_sentence_loss": cross_entropy(is_random, pair_logits),
    }
    accuracies = {
        "masked_lm_accuracy": Weighted(words == true_words, weights),
        "next_sentence_accuracy": tf.argmax(pair_logits, -1) == is_random,
    }
    return EstimatorSpec(mode, predictions, {NETWORK: list(losses.values())}, losses | accuracies)


@input_of(model_fn)
def input_fn(
    is_training: bool,
    batch_size: int,
    context: InputContext | None = None,
    params: Any = None,
    data: Mapping[bool, Records] | None = None,
) -> tf.data.Dataset:
    """Batches input_file endlessly, or eval_file once. `data` has open files, by `is_training`."""
    records = data[is_training] if data else inputs.load(is_training, params)
    batches = records.batches(is_training, batch_size, context)
    return batches.map(lambda features: inputs.trimmed(features, params))


def plan(params: PretrainingSettings) -> Experiment:
    bert = ConfigAndTokenizer.of(params, resuming=True)
    initial_model.require_pretrainable(params)
    train = None if params.eval_only else inputs.load(True, params)
    dev = inputs.load(False, params) if params.do_eval else None
    params = inputs.with_sizes(params, train, dev)
    data: Any = {True: train, False: dev}
    first = next(iter(input_fn(False, 3, params=params, data=data))) if dev else None
    return Experiment.of(
        model_fn.with_data(serving_fn=partial(serving, bert=bert)),
        input_fn,
        params,
        data,
        trains=bool(train),
        evaluates=bool(dev),
        dataset_name="pretraining records",
        metric="masked_lm_accuracy",
        **inputs.identities(params, train, dev),
        raw_examples={name: first[name].numpy() for name in INPUTS} if first else None,
        mlperf=mlperf_rules.benchmark(params),
        files=bert.to_files(),
        outputs=reports.of_outcome,
        output_names=[reports.EVAL_RESULTS],
    )


def implied_in_main(params: PretrainingSettings) -> Mapping[str, Any]:
    """A named recipe trains, unless it is only asked to evaluate. eval_file implies do_eval."""
    do_train = params.do_train or bool(params.recipe and not (params.do_eval or params.eval_only))
    values = {**implied(params.replace(do_train=do_train)), "do_train": do_train}
    return values | ({"do_eval": True} if params.eval_file else {})


recipe = Recipe(PretrainingSettings, plan, SMALL, implied_in_main, model_fn, Reader)
pretraining_model_fn = model_fn
model_fn_builder = upstream.builder_of(model_fn)

if __name__ == "__main__":
    recipe.main()
