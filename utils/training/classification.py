"""The loss, predictions and metrics that all classifiers share, and those of regression."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official.utils.training.contract import EstimatorSpec, ModeKeys, Weighted


def classifier_spec(
    mode: ModeKeys,
    logits: tf.Tensor,
    labels: tf.Tensor | None,
    *,
    network: str,
    regularizers: Sequence[tf.Tensor] = (),
    label_smoothing: float = 0.0,
    class_weights: Sequence[float] | None = None,
) -> EstimatorSpec:
    """Builds a classifier's EstimatorSpec: predictions, cross-entropy loss and accuracies.

    `labels` holds a class number, or a distribution over the classes, for each example.
    `label_smoothing` and `class_weights` apply in training only.
    """
    logits = tf.cast(logits, tf.float32)
    classes = tf.argmax(logits, axis=-1)
    predictions = {"classes": classes, "probabilities": tf.nn.softmax(logits)}
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions, logits=logits)

    num_classes = logits.shape[-1]
    labels = tf.convert_to_tensor(labels)
    if labels.shape.rank == 2 and labels.shape[1] == num_classes:
        targets, labels = tf.cast(labels, tf.float32), tf.argmax(labels, axis=-1)
    else:
        labels = tf.reshape(tf.cast(labels, tf.int64), [-1])  # a GPU reshapes int32 on the host
        # A label that is no class must not pass as a row of zeros, whose loss is zero.
        targets = tf.one_hot(labels, num_classes)
        targets /= tf.reduce_sum(targets, axis=-1, keepdims=True)
    is_weighted = mode == ModeKeys.TRAIN and class_weights is not None
    weights = tf.reduce_sum(targets * class_weights, axis=-1) if is_weighted else None
    if mode == ModeKeys.TRAIN:
        targets = (1 - label_smoothing) * targets + label_smoothing / num_classes
    cross_entropy = tf.nn.softmax_cross_entropy_with_logits(targets, logits)
    metrics = {"accuracy": tf.equal(classes, labels), "cross_entropy": cross_entropy}
    if num_classes > 5:
        # in_top_k would count every tie as a hit, and so score constant logits 100%.
        top = tf.cast(tf.math.top_k(logits, 5).indices, tf.int64)
        metrics["accuracy_top_5"] = tf.reduce_any(tf.equal(top, labels[:, None]), axis=-1)
    losses = {network: [cross_entropy * weights if is_weighted else cross_entropy, *regularizers]}
    if mode == ModeKeys.TRAIN:
        return EstimatorSpec(mode, predictions, losses, metrics, logits=logits)
    records = {"label": labels, "guess": classes, "loss": cross_entropy}
    records["probability"] = tf.reduce_max(predictions["probabilities"], axis=-1)
    return EstimatorSpec(mode, predictions, losses, metrics, records=records, logits=logits)


def multi_label_spec(
    mode: ModeKeys,
    logits: tf.Tensor,
    labels: tf.Tensor | None,
    *,
    network: str,
    regularizers: Sequence[tf.Tensor] = (),
    label_smoothing: float = 0.0,
) -> EstimatorSpec:
    """Like `classifier_spec`, for any number of labels. `labels` are rows of 0 and 1.

    The loss is the mean binary cross-entropy. `accuracy` counts the examples that are wholly right.
    """
    logits = tf.cast(logits, tf.float32)
    predictions = {"present": logits > 0, "probabilities": tf.sigmoid(logits)}
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions, logits=logits)
    targets = tf.cast(labels, tf.float32)
    truth, guess = (tf.cast(each, tf.float32) for each in (targets > 0.5, logits > 0))
    if mode == ModeKeys.TRAIN:
        targets = (1 - label_smoothing) * targets + label_smoothing / 2
    loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), axis=-1)
    hits, either = tf.reduce_sum(truth * guess, axis=-1), tf.reduce_sum(truth + guess, axis=-1)
    f1 = Weighted(f1_score(hits, either), either)  # this mean is the F1 of all labels pooled
    metrics = {"accuracy": tf.equal(2 * hits, either), "f1": f1, "cross_entropy": loss}
    records = {"label": tf.cast(truth, tf.int8), "guess": tf.cast(guess, tf.int8), "loss": loss}
    losses = {network: [loss, *regularizers]}
    return EstimatorSpec(mode, predictions, losses, metrics, records=records, logits=logits)


def regression_spec(
    mode: ModeKeys, outputs: tf.Tensor, labels: tf.Tensor | None, *, network: str
) -> EstimatorSpec:
    """For a network with one output, which is a number. The loss is the squared error."""
    values = tf.cast(outputs, tf.float32)[:, 0]
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, {"values": values})
    targets = tf.reshape(tf.cast(labels, tf.float32), [-1])
    loss, metrics = tf.square(values - targets), {"mae": tf.abs(values - targets)}
    records = {"label": targets, "guess": values, "loss": loss}
    return EstimatorSpec(mode, {"values": values}, {network: loss}, metrics, records=records)


def f1_score(hits: Any, guesses_and_labels: Any) -> tf.Tensor:
    """Twice the right guesses, over the number of guesses plus that of labels. 0 without any."""
    return tf.math.divide_no_nan(2 * hits, guesses_and_labels)


def wilson_interval(accuracy: float, examples: int) -> list[float]:
    """The 95% interval of an accuracy that was measured on this many examples."""
    pull = 1.959964**2 / examples
    half = (pull * accuracy * (1 - accuracy) + pull**2 / 4) ** 0.5
    return [min(1.0, max(0.0, (accuracy + pull / 2 + x) / (1 + pull))) for x in (-half, half)]


class ClassCounts(NamedTuple):
    """For each class, the number of its right guesses, of all its guesses, and of its labels."""

    hits: np.ndarray
    guesses: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, guesses: np.ndarray, num_classes: int) -> "ClassCounts":
        """Counts class numbers, or rows of 0 and 1 where an example may have several labels."""
        if labels.ndim == 2:
            return cls(*(each.sum(0) for each in (labels * guesses, guesses, labels)))
        chosen = (labels[labels == guesses], guesses, labels)
        return cls(*(np.bincount(each, minlength=num_classes) for each in chosen))

    def pooled(self) -> "ClassCounts":
        """The counts of all classes together, as if they were one."""
        return ClassCounts(*(each.sum(keepdims=True) for each in self))

    def scores(self) -> dict[str, np.ndarray]:
        """Each class's precision, recall and F1. A score is NaN where it would divide by zero."""
        hits, guesses, labels = (each.astype(np.float64) for each in self)
        f1 = np.where(guesses + labels, f1_score(hits, guesses + labels), np.nan)
        with np.errstate(invalid="ignore"):
            return {"precision": hits / guesses, "recall": hits / labels, "f1": f1}

    def matthews(self) -> float:
        """Matthews' correlation, for one class to an example. 0 if either side is constant."""
        hits, guesses, labels = (each / self.labels.sum() for each in self)
        spread = (1 - guesses @ guesses) * (1 - labels @ labels)
        return float((hits.sum() - guesses @ labels) / spread**0.5) if spread else 0.0

    def mean_f1(self, only: int | None = None) -> float:
        """The mean F1 of the classes that occur or are guessed, or the F1 of the class `only`."""
        f1 = self.scores()["f1"][slice(None) if only is None else [only]]
        return 0.0 if np.isnan(f1).all() else float(np.nanmean(f1))
