"""Fine-tunes BERT to give a text or a pair of texts a class, labels or a number, or to tag words.

    python -m official.bert.run_classifier --task_name mrpc --data_dir GLUE/MRPC \\
        --init_checkpoint google-bert/bert-base-uncased --learning_rate 2e-5 \\
        --do_train --do_eval --do_predict --output_dir runs/mrpc

With `--task_name custom`, data_dir is your own table, or holds train, dev and test files.
"""

import itertools
import json
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from official.bert import (
    classifier_data,
    export,
    pretrained,
    reports,
    tagging,
    text_signature,
    variants,
)
from official.bert.classifier_data import Split, TaskData
from official.bert.classifier_features import (
    InputFeatures,
    convert_examples_to_features,
    file_based_convert_examples_to_features,
    file_based_input_fn_builder,
)
from official.bert.classifier_heads import HEADS
from official.bert.classifier_settings import ClassifierSettings, implied_for_classifier
from official.bert.custom_task import CustomProcessor
from official.bert.optimization import optimizers
from official.bert.pretrained import ConfigAndTokenizer
from official.bert.raw_text import ClassifierReader
from official.bert.settings import SMALL
from official.bert.tasks import (
    ColaProcessor,
    DataProcessor,
    InputExample,
    MnliProcessor,
    MrpcProcessor,
    Sst2Processor,
    XnliProcessor,
)
from official.bert.weight_names import NETWORK
from official.models.bert import BertClassifier, BertConfig, BertTagger, Features
from official.utils import (
    Classes,
    DataIdentity,
    EstimatorSpec,
    Experiment,
    InputError,
    ModeKeys,
    Networks,
    Outcome,
    Recipe,
    Serving,
    files,
    model,
)
from official.utils.data import tables
from official.utils.logs import per_class
from official.utils.training.model_fn import ModelFn

__all__ = [
    "ClassifierSettings",
    "ColaProcessor",
    "CustomProcessor",
    "DataProcessor",
    "InputExample",
    "InputFeatures",
    "MnliProcessor",
    "MrpcProcessor",
    "Sst2Processor",
    "XnliProcessor",
    "classifier_model_fn",
    "convert_examples_to_features",
    "file_based_convert_examples_to_features",
    "file_based_input_fn_builder",
    "model_fn_builder",
    "recipe",
]

_log = logging.getLogger("official.bert.run_classifier")

_TEST_FILES = [
    (f"test_results{each}.tsv", f"predictions{each}.tsv") for each in ("", "_mismatched")
]


def networks(params: ClassifierSettings) -> Networks:
    kind = BertTagger if params.problem_type == "tagging" else BertClassifier
    outputs = 1 if params.problem_type == "regression" else len(params.label_names)
    return {NETWORK: kind(pretrained.config_of(params), outputs)}


def serving(
    params: ClassifierSettings, basis: ConfigAndTokenizer | None = None, texts: Sequence[str] = ()
) -> Serving:
    """`texts` are those on which a signature for strings is compared with the tokenizer."""
    basis, problem_type = basis or ConfigAndTokenizer.of(params), params.problem_type
    strings = partial(text_signature.signatures, basis.tokenizer, params, params.takes_pairs, texts)
    return export.serving(
        basis,
        HEADS[problem_type].architecture,
        params.label_names[: 1 if problem_type == "regression" else None],
        problem_type=problem_type,
        max_length=params.max_seq_length,
        other_inputs=strings,
    )


def scores(
    rows: dict[str, np.ndarray], labels: Any, params: ClassifierSettings
) -> dict[str, float]:
    return HEADS[params.problem_type].scores(rows, params)


@model(
    networks,
    optimizers,
    settings=ClassifierSettings,
    serving_fn=serving,
    score_fn=scores,
    warm_start_fn=pretrained.warm_start,
)
def classifier_model_fn(
    features: Features,
    labels: tf.Tensor | None,
    mode: ModeKeys,
    params: ClassifierSettings,
    networks: Networks,
) -> EstimatorSpec:
    """Classifies token sequences, or does what `params.problem_type` says.

    The labels may also come as the feature `label_ids`.
    """
    labels = features.get("label_ids") if labels is None else labels
    tokens = {name: features[name] for name in export.TOKEN_INPUTS}
    logits = networks[NETWORK](tokens, training=mode == ModeKeys.TRAIN)
    return HEADS[params.problem_type].spec(mode, logits, labels, features, params)


def model_fn_builder(
    bert_config: BertConfig,
    num_labels: int,
    init_checkpoint: files.PathLike | None,
    learning_rate: float,
    num_train_steps: int | None,
    num_warmup_steps: int | None,
    use_tpu: bool = False,
    use_one_hot_embeddings: bool = False,
) -> ModelFn:
    """Returns a model_fn, from google-research/bert's arguments. The last two change nothing."""
    return classifier_model_fn.with_defaults(
        label_names=[str(number) for number in range(num_labels)],
        **pretrained.builder_defaults(
            bert_config, init_checkpoint, learning_rate, num_train_steps, num_warmup_steps
        ),
    )


def outputs(data: TaskData, params: ClassifierSettings, outcome: Outcome) -> dict[str, str]:
    texts: dict[str, str] = {}
    if data.dev and (evaluation := outcome.evaluation):
        renamed = {name.removeprefix("eval_"): value for name, value in evaluation.items()}
        texts |= reports.eval_results(
            {f"eval_{name}": value for name, value in renamed.items() if name != "global_step"}
            | {name: evaluation[name] for name in ("global_step", "loss")}
            | {"rows_read": len(data.dev.examples), "rows_truncated": data.dev.truncated},
            outcome.data,
        )
        if params.problem_type == "tagging":
            rows = outcome.predictions or _predict(data.dev, params, outcome)
            comparison = tagging.Comparison(rows, params.label_names)
            texts |= comparison.to_files(data.dev.examples, outcome.data)
    for test, (shares_file, labels_file) in zip(data.tests, _TEST_FILES, strict=False):
        shares, named = _answers(_predict(test, params, outcome), params)
        ids = (example.guid for example in test.examples)
        lines = [(guid, *answer) for guid, answer in zip(ids, named, strict=True)]
        texts |= {shares_file: tables.to_tsv(shares)} if len(shares) else {}
        texts[labels_file] = tables.to_tsv([("id", "label", "probability"), *lines])
        _log.info("%s: %d rows scored", labels_file, len(lines))
    return texts


def _predict(split: Split, params: ClassifierSettings, outcome: Outcome) -> dict[str, np.ndarray]:
    rows = list(outcome.predict(split.input_fn(False, params.predict_batch_size, params)))
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _answers(rows: dict[str, np.ndarray], params: ClassifierSettings) -> tuple[Any, list[Any]]:
    """The rows of test_results.tsv, and each example's label and probability. Several are JSON."""
    names = np.array(params.label_names, object)

    def listed(labels: np.ndarray, shares: np.ndarray) -> tuple[str, str]:
        rounded = shares.astype(float).round(6).tolist()
        return json.dumps(names[labels].tolist(), ensure_ascii=False), json.dumps(rounded)

    if params.problem_type == "regression":
        return rows["values"][:, None], [(value, "") for value in rows["values"]]
    if params.problem_type == "tagging":
        sentences = tagging.by_sentence(rows, "probabilities").values()
        return (), [listed(shares.argmax(-1), shares.max(-1)) for (shares,) in sentences]
    shares = rows["probabilities"]
    if params.problem_type == "multi_label":
        return shares, [
            listed(on, own[on]) for on, own in zip(rows["present"], shares, strict=True)
        ]
    return shares, list(zip(names[rows["classes"]], shares.max(-1), strict=True))


def _identify(
    split: Split | None, params: ClassifierSettings, part: str = ""
) -> DataIdentity | None:
    if split is None:
        return None
    rows, origin = split.sequences, params.data_origin(params.data_dir) + part
    return DataIdentity.of(origin, len(rows), rows.ids, rows.lengths, split.columns)


def plan(settings: ClassifierSettings) -> Experiment:
    basis = ConfigAndTokenizer.of(settings, resuming=True)
    data = classifier_data.load(settings, basis.require_tokenizer())
    train, dev, processor = data.train, data.dev, data.processor
    params = settings.with_derived(
        label_names=processor.labels,
        problem_type=processor.problem_type,
        has_text_pairs=getattr(processor, "is_pair", None),
        num_train_examples=len(train.sequences) if train else settings.num_train_examples,
    )
    metrics, is_tagging = HEADS[params.problem_type].metrics, params.problem_type == "tagging"
    if params.metric not in (None, *metrics):
        raise InputError(f"metric must be one of {', '.join(metrics)} for {params.problem_type}")
    some = dev.examples[: text_signature.TEXTS_COMPARED] if dev else ()
    texts = [text for each in some for text in (each.text_a, each.text_b) if text]
    names = () if params.problem_type == "regression" else params.label_names
    if dev and params.problem_type == "classification" and params.positive_class is not None:
        _log.info("F1 is that of the label %s", params.label_names[params.positive_class])
    return Experiment(
        model_fn=classifier_model_fn.with_data(
            serving_fn=partial(serving, basis=basis, texts=texts)
        ),
        params=params,
        train_input_fn=train.input_fn(True, params.batch_size, params) if train else None,
        eval_input_fn=dev.input_fn(False, params.eval_batch_size, params) if dev else None,
        dataset_name=processor.name,
        metric=params.metric or (processor.metric if params.task_name == "cola" else metrics[0]),
        eval_examples=len(dev.examples) if dev else None,
        train_data=_identify(train, params),
        eval_data=_identify(dev, params, ", held out" * bool(data.files)),
        raw_examples=dev.sequences.first(3, params) if dev else None,
        files={**basis.to_files(), **data.files},
        classes=Classes(names, dev.text) if dev and not is_tagging else None,
        outputs=partial(outputs, data, params),
        output_names=[
            reports.EVAL_RESULTS,
            *[per_class.TABLE, per_class.DETAILS] * is_tagging,
            *itertools.chain(*_TEST_FILES[: len(data.tests)]),
        ],
    )


recipe = Recipe(
    ClassifierSettings,
    plan,
    small=SMALL,
    implied=implied_for_classifier,
    model_fn=classifier_model_fn,
    text_reader=ClassifierReader,
    choices={"--init_checkpoint": variants.TESTED},
)

if __name__ == "__main__":
    recipe.main()
