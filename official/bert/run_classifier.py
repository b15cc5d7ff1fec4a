"""Fine-tunes BERT to classify a text, or a pair of texts.

    python -m official.bert.run_classifier --task_name mrpc --data_dir GLUE/MRPC \\
        --init_checkpoint google-bert/bert-base-uncased --learning_rate 2e-5 \\
        --do_train --do_eval --do_predict --output_dir runs/mrpc

With `--task_name custom`, data_dir holds your own train, dev and test files.
"""

import itertools
import logging
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from official.bert import classifier_data, export, pretrained, reports
from official.bert.classifier_data import Split, TaskData
from official.bert.classifier_features import (
    InputFeatures,
    convert_examples_to_features,
    file_based_convert_examples_to_features,
    file_based_input_fn_builder,
)
from official.bert.classifier_settings import ClassifierSettings, implied_for_classifier
from official.bert.custom_task import CustomProcessor
from official.bert.optimization import optimizers
from official.bert.pretrained import Basis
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
from official.models.bert import BertClassifier, BertConfig, Features
from official.utils import (
    DataIdentity,
    EstimatorSpec,
    Experiment,
    ModeKeys,
    Networks,
    Outcome,
    Recipe,
    Serving,
    files,
    model,
)
from official.utils.data import tables
from official.utils.training.classification import classifier_spec, f1_and_matthews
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
    return {NETWORK: BertClassifier(pretrained.config_of(params), len(params.label_names))}


def serving(params: ClassifierSettings, basis: Basis | None = None) -> Serving:
    basis = basis or Basis.of(params)
    return export.serving(basis, "BertForSequenceClassification", params.label_names)


def scores(
    rows: dict[str, np.ndarray], labels: Any, params: ClassifierSettings
) -> dict[str, float]:
    """Of MNLI's two dev sets, the matched one has the plain names."""
    is_main = rows.get("dev_set", np.zeros_like(rows["classes"])) == 0
    classes, truths = rows["classes"], rows["label_ids"]
    f1, matthews = f1_and_matthews(truths[is_main], classes[is_main], params.positive_class)
    found = {"accuracy": np.mean((classes == truths)[is_main]), "f1": f1, "matthews": matthews}
    if is_main.all():
        return found
    return found | {
        "mismatched_accuracy": np.mean((classes == truths)[~is_main]),
        **dict.fromkeys(("loss", "cross_entropy"), rows["cross_entropy"][is_main].mean()),
    }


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
    """Classifies token sequences. The labels may also come as the feature `label_ids`."""
    labels = features.get("label_ids") if labels is None else labels
    tokens = {name: features[name] for name in export.TOKEN_INPUTS}
    logits = networks[NETWORK](tokens, training=mode == ModeKeys.TRAIN)
    spec = classifier_spec(mode, logits, labels, network=NETWORK)
    if mode != ModeKeys.EVAL:
        return spec
    for_scores = {
        "cross_entropy": spec.metrics["cross_entropy"],
        "label_ids": tf.reshape(labels, [-1]),
    }
    for_scores |= {"dev_set": features["dev_set"]} if "dev_set" in features else {}
    return EstimatorSpec(mode, {**spec.predictions, **for_scores}, spec.losses, spec.metrics)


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
    for test, (shares_file, labels_file) in zip(data.tests, _TEST_FILES, strict=False):
        rows = list(outcome.predict(test.input_fn(False, params.predict_batch_size, params)))
        named = [
            (example.guid, params.label_names[row["classes"]], row["probabilities"].max())
            for example, row in zip(test.examples, rows, strict=True)
        ]
        texts[shares_file] = tables.to_tsv(row["probabilities"] for row in rows)
        texts[labels_file] = tables.to_tsv([("id", "label", "probability"), *named])
        _log.info("%s: %d rows scored", labels_file, len(rows))
    return texts


def _identify(split: Split | None, params: ClassifierSettings) -> DataIdentity | None:
    if split is None:
        return None
    rows, origin = split.sequences, params.data_origin(params.data_dir)
    return DataIdentity.of(origin, len(rows), rows.ids, rows.lengths, split.columns)


def plan(settings: ClassifierSettings) -> Experiment:
    basis = Basis.of(settings, resuming=True)
    data = classifier_data.load(settings, basis.require_tokenizer())
    train, dev, processor = data.train, data.dev, data.processor
    params = settings.replace(
        label_names=processor.labels,
        has_text_pairs=getattr(processor, "is_pair", None),
        num_train_examples=len(train.examples) if train else settings.num_train_examples,
    )
    if dev and params.positive_class is not None:
        _log.info("F1 is that of the label %s", params.label_names[params.positive_class])
    return Experiment(
        model_fn=classifier_model_fn.with_data(serving_fn=partial(serving, basis=basis)),
        params=params,
        train_input_fn=train.input_fn(True, params.batch_size, params) if train else None,
        eval_input_fn=dev.input_fn(False, params.eval_batch_size, params) if dev else None,
        dataset_name=processor.name,
        metric=params.metric or processor.metric,
        eval_examples=len(dev.examples) if dev else None,
        train_data=_identify(train, params),
        eval_data=_identify(dev, params),
        raw_examples=dev.sequences.first(3, params) if dev else None,
        files=basis.to_files(),
        outputs=partial(outputs, data, params),
        output_names=[reports.EVAL_RESULTS, *itertools.chain(*_TEST_FILES[: len(data.tests)])],
    )


recipe = Recipe(ClassifierSettings, plan, small=SMALL, implied=implied_for_classifier)

if __name__ == "__main__":
    recipe.main()
