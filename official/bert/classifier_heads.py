"""What differs between the kinds of problem that run_classifier solves: the loss and the scores."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official.bert import tagging
from official.bert.classifier_settings import ClassifierSettings
from official.bert.weight_names import NETWORK
from official.models.bert import Features
from official.utils import EstimatorSpec, ModeKeys, Weighted
from official.utils.training import classification

Rows = Mapping[str, np.ndarray]


class Head(NamedTuple):
    spec: Callable[[ModeKeys, tf.Tensor, Any, Features, ClassifierSettings], EstimatorSpec]
    """From the mode, the network's outputs, the labels, the features and params."""
    scores: Callable[[Rows, ClassifierSettings], dict[str, float]]
    """From the predictions of a whole evaluation, which have its `label_ids` too."""
    metrics: tuple[str, ...]
    """The scores that a run can go by. The first is its default."""
    architecture: str = "BertForSequenceClassification"


def _on_whole_texts(spec_fn: Callable[..., EstimatorSpec]) -> Callable[..., EstimatorSpec]:
    def spec(mode: ModeKeys, logits: tf.Tensor, labels: Any, features: Features, _: Any) -> Any:
        plain = spec_fn(mode, logits, labels, network=NETWORK)
        if mode != ModeKeys.EVAL:
            return plain
        for_scores = {"label_ids": plain.records["label"], "cross_entropy": plain.records["loss"]}
        for_scores |= {"dev_set": features["dev_set"]} if "dev_set" in features else {}
        return replace(plain, predictions={**plain.predictions, **for_scores})

    return spec


def _tagging_spec(
    mode: ModeKeys, logits: tf.Tensor, labels: Any, features: Features, params: ClassifierSettings
) -> EstimatorSpec:
    """Predictions have one length, whatever the batch's bucket."""

    def padded(values: tf.Tensor, filler: int = 0) -> tf.Tensor:
        missing = tf.maximum(0, params.max_seq_length - tf.shape(logits)[1])
        return tf.pad(
            values, [[0, 0], [0, missing], [0, 0]][: values.shape.rank], "CONSTANT", filler
        )

    classes = tf.argmax(logits, axis=-1)
    predictions = {"classes": padded(classes)}
    predictions |= {name: features[name] for name in ("sentence", "row") if name in features}
    if labels is not None:
        labels = tf.cast(labels, tf.int64)
        predictions["label_ids"] = padded(labels, tagging.NO_TAG)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions | {"probabilities": padded(tf.nn.softmax(logits))})
    is_word = tf.cast(labels != tagging.NO_TAG, tf.float32)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(labels, 0), logits)
    accuracy = Weighted(tf.equal(classes, labels), is_word)
    return EstimatorSpec(
        mode, predictions, {NETWORK: Weighted(losses, is_word)}, {"accuracy": accuracy}
    )


def _class_scores(rows: Rows, params: ClassifierSettings) -> dict[str, float]:
    """Of MNLI's two dev sets, the matched one has the plain names."""
    is_main = rows.get("dev_set", np.zeros_like(rows["classes"])) == 0
    classes, truths = rows["classes"], rows["label_ids"]
    f1, matthews = classification.f1_and_matthews(
        truths[is_main], classes[is_main], params.positive_class
    )
    found = {"accuracy": np.mean((classes == truths)[is_main]), "f1": f1, "matthews": matthews}
    if is_main.all():
        return found
    return found | {
        "mismatched_accuracy": np.mean((classes == truths)[~is_main]),
        **dict.fromkeys(("loss", "cross_entropy"), rows["cross_entropy"][is_main].mean()),
    }


def _regression_scores(rows: Rows, params: ClassifierSettings) -> dict[str, float]:
    """A correlation with values that are all equal counts as zero."""
    from scipy import stats  # slow to import

    values, truths = (rows[name].astype(np.float64) for name in ("values", "label_ids"))
    is_constant = not (np.ptp(values) and np.ptp(truths))
    return {
        "pearson": 0.0 if is_constant else stats.pearsonr(values, truths).statistic,
        "spearman": 0.0 if is_constant else stats.spearmanr(values, truths).statistic,
        "rmse": np.sqrt(np.mean((values - truths) ** 2)),
    }


def _multi_label_scores(rows: Rows, params: ClassifierSettings) -> dict[str, float]:
    """The mean F1 of the labels that occur or are guessed. The spec's `f1` pools them all."""
    guesses, truths = rows["present"], rows["label_ids"] > 0
    hits, either = (guesses & truths).sum(0), guesses.sum(0) + truths.sum(0)
    return {"macro_f1": np.sum(2 * hits / np.maximum(either, 1)) / max(1, np.count_nonzero(either))}


HEADS = {
    "classification": Head(
        _on_whole_texts(classification.classifier_spec),
        _class_scores,
        ("accuracy", "f1", "matthews"),
    ),
    "regression": Head(
        _on_whole_texts(classification.regression_spec), _regression_scores, ("pearson", "spearman")
    ),
    "multi_label": Head(
        _on_whole_texts(classification.multi_label_spec),
        _multi_label_scores,
        ("f1", "macro_f1", "accuracy"),
    ),
    "tagging": Head(
        _tagging_spec,
        lambda rows, params: tagging.Comparison(rows, params.label_names).scores(),
        ("f1", "accuracy"),
        "BertForTokenClassification",
    ),
}
"""By `problem_type`."""
