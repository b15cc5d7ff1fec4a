"""Fine-tunes BERT to find a question's answer in a passage: SQuAD 1.1 and 2.0.

    python -m official.bert.run_squad --init_checkpoint google-bert/bert-base-uncased \\
        --train_file train-v1.1.json --predict_file dev-v1.1.json --do_train --do_predict \\
        --train_batch_size 12 --learning_rate 3e-5 --num_train_epochs 2 --output_dir runs/squad

If predict_file has answers, the run reports exact match and F1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar

import tensorflow as tf
from pydantic import Field, PositiveFloat, PositiveInt

from official.bert import upstream
from official.bert.optimization import Optimization, optimizers
from official.bert.pretrained import initial_model
from official.bert.pretrained.initial_model import ConfigAndTokenizer, warm_start
from official.bert.pretrained.variants import TESTED
from official.bert.pretrained.weight_names import NETWORK
from official.bert.reports import EVAL_RESULTS
from official.bert.serving import export, text_signature, tokenized
from official.bert.serving.raw_text import SquadReader
from official.bert.settings import SMALL, BertSettings, Prediction, implied
from official.bert.squad import answering, reading
from official.bert.squad.windowing import Windowing, Windows
from official.models.bert import BertSpanLabeler, Features
from official.models.bert.networks import token_inputs
from official.models.transformer import MASKED
from official.utils import (
    EstimatorSpec,
    Experiment,
    InputContext,
    ModeKeys,
    Networks,
    Recipe,
    Serving,
    input_of,
    model,
)
from official.utils.files import PathLike
from official.utils.flags.fields import Path, free, group


@dataclass(frozen=True, kw_only=True)
class SquadSettings(BertSettings):
    actions: ClassVar[tuple[str, ...]] = (*BertSettings.actions, "do_predict")
    data_paths: ClassVar[tuple[str, ...]] = ("data_dir", "train_file", "predict_file")

    question_files = group(reading.QuestionFiles)
    windowing = group(Windowing, doc_stride=128, max_query_length=64)
    answers = group(answering.Answering, n_best_size=20, max_answer_length=30)
    optimization = group(Optimization, learning_rate=5e-5, warmup_proportion=0.1, weight_decay=0.01)
    prediction = group(Prediction)
    max_seq_length: Annotated[int, Field(ge=5)] = 384
    batch_size: PositiveInt = 32
    train_epochs: PositiveInt | PositiveFloat = 3
    num_train_examples: PositiveInt | None = 87_599
    data_dir: Path | None = free(None, "A folder with SQuAD's train and dev files.")
    model_dir: Path = "runs/bert_squad"


def networks(params: SquadSettings) -> Networks:
    return {NETWORK: BertSpanLabeler(initial_model.config_of(params))}


def serving(
    params: SquadSettings, bert: ConfigAndTokenizer | None = None, texts: Sequence[str] = ()
) -> Serving:
    """The export's signature for strings is compared with the tokenizer on `texts`."""
    bert = bert or ConfigAndTokenizer.of(params)
    strings = partial(text_signature.signatures, bert.tokenizer, params, True, texts)
    length = params.max_seq_length
    plain = export.serving(
        bert, "BertForQuestionAnswering", max_length=length, other_inputs=strings
    )
    return replace(plain, tokenized=partial(tokenized.question_answering, bert, params))


@model(networks, optimizers, settings=SquadSettings, serving_fn=serving, warm_start_fn=warm_start)
def model_fn(
    features: Features, labels: None, mode: ModeKeys, params: SquadSettings, networks: Networks
) -> EstimatorSpec:
    """Scores each token as the answer's start and as its end. The labels are among the features."""
    starts, ends = networks[NETWORK](token_inputs(features), training=mode == ModeKeys.TRAIN)
    padding = [[0, 0], [0, tf.maximum(0, params.max_seq_length - tf.shape(starts)[1])]]
    predictions = {  # of one length, whatever the batch's bucket
        "start_logits": tf.pad(starts, padding, constant_values=MASKED),
        "end_logits": tf.pad(ends, padding, constant_values=MASKED),
    }
    passed_on = ["unique_ids"] if mode == ModeKeys.PREDICT else ["window"]
    predictions |= {name: features[name] for name in passed_on if name in features}
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions)
    start_loss = tf.nn.sparse_softmax_cross_entropy_with_logits(features["start_positions"], starts)
    end_loss = tf.nn.sparse_softmax_cross_entropy_with_logits(features["end_positions"], ends)
    return EstimatorSpec(mode, predictions, {NETWORK: (start_loss + end_loss) / 2})


@input_of(model_fn)
def input_fn(
    is_training: bool,
    data_dir: PathLike | None,
    batch_size: int,
    context: InputContext | None = None,
    params: Any = None,
    data: Mapping[bool, Windows] | None = None,
) -> tf.data.Dataset:
    """Batches train_file endlessly, or predict_file once. `data` has windows, by `is_training`."""
    params = params.with_derived(data_dir=data_dir or params.data_dir)
    windows = data[is_training] if data else reading.load(is_training, params)
    return windows.batches(is_training, batch_size, params, context)


def plan(params: SquadSettings) -> Experiment:
    bert = ConfigAndTokenizer.of(params, resuming=True)
    has_dev = params.do_eval or params.do_predict or params.predict_file
    train = None if params.eval_only else reading.load(True, params, bert)
    dev = reading.load(False, params, bert) if has_dev else None
    scored = dev if dev and dev.questions[0].is_labelled else None
    if train:  # the original counts an epoch in questions, and so ends before its last windows
        params = params.with_derived(num_train_examples=len(train.sequences))
    data: Any = {True: train, False: dev}
    to_predict = partial(input_fn, False, None, params.predict_batch_size, params=params, data=data)
    some = dev.questions[: text_signature.TEXTS_COMPARED] if dev else ()
    texts = sorted({text for each in some for text in (each.text, each.passage)})
    with_scores = model_fn.with_data(
        serving_fn=partial(serving, bert=bert, texts=texts),
        score_fn=partial(answering.scores, scored) if scored else None,
    )
    return Experiment.of(
        with_scores,
        input_fn,
        params,
        data,
        trains=bool(train),
        evaluates=bool(scored),
        dataset_name="SQuAD",
        metric="f1",
        eval_examples=len(scored.questions) if scored else None,
        train_data=reading.identify(train, params.train_file, params),
        eval_data=reading.identify(scored, params.predict_file, params),
        raw_examples=scored.sequences.first(3, params) if scored else None,
        files=bert.to_files(),
        outputs=partial(answering.outputs, dev, to_predict, params),
        output_names=[EVAL_RESULTS, *answering.prediction_files(params)],
    )


recipe = Recipe(
    SquadSettings,
    plan,
    small=SMALL | {"max_query_length": 8, "doc_stride": 8},
    implied=implied,
    model_fn=model_fn,
    text_reader=SquadReader,
    choices={"--init_checkpoint": TESTED},
)
squad_model_fn = model_fn
model_fn_builder = upstream.builder_of(model_fn)
convert_examples_to_features = upstream.convert_squad_examples

if __name__ == "__main__":
    recipe.main()
