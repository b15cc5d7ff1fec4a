"""The loss, predictions and metrics that all classifiers share, and those of regression."""

from collections.abc import Sequence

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
        return EstimatorSpec(mode, predictions)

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
        return EstimatorSpec(mode, predictions, losses, metrics)
    records = {"label": labels, "guess": classes, "loss": cross_entropy}
    records["probability"] = tf.reduce_max(predictions["probabilities"], axis=-1)
    return EstimatorSpec(mode, predictions, losses, metrics, records=records)


def multi_label_spec(
    mode: ModeKeys,
    logits: tf.Tensor,
    labels: tf.Tensor | None,
    *,
    network: str,
    regularizers: Sequence[tf.Tensor] = (),
    label_smoothing: float = 0.0,
) -> EstimatorSpec:
    """The same where an example has any number of labels, and `labels` a row of 0 and 1 for it.

    The loss is the mean binary cross-entropy. `accuracy` counts the examples that are wholly right.
    """
    logits = tf.cast(logits, tf.float32)
    predictions = {"present": logits > 0, "probabilities": tf.sigmoid(logits)}
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions)
    targets = tf.cast(labels, tf.float32)
    truth, guess = (tf.cast(each, tf.float32) for each in (targets > 0.5, logits > 0))
    if mode == ModeKeys.TRAIN:
        targets = (1 - label_smoothing) * targets + label_smoothing / 2
    loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), axis=-1)
    # F1 over all labels is a ratio of two sums: twice the hits, over the labels and the guesses.
    hits, either = tf.reduce_sum(truth * guess, axis=-1), tf.reduce_sum(truth + guess, axis=-1)
    f1 = Weighted(tf.math.divide_no_nan(2 * hits, either), either)
    metrics = {"accuracy": tf.equal(2 * hits, either), "f1": f1, "cross_entropy": loss}
    records = {"label": tf.cast(truth, tf.int8), "guess": tf.cast(guess, tf.int8), "loss": loss}
    losses = {network: [loss, *regularizers]}
    return EstimatorSpec(mode, predictions, losses, metrics, records=records)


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


def f1_and_matthews(
    labels: np.ndarray, classes: np.ndarray, positive: int | None
) -> tuple[float, float]:
    """Returns the F1 score and the Matthews correlation of the predicted `classes`.

    F1 is that of the class `positive`, or if that is None, the mean over the classes that occur.
    """
    from sklearn import metrics  # slow to import

    among = None if positive is None else [positive]
    f1 = metrics.f1_score(labels, classes, labels=among, average="macro", zero_division=0.0)
    is_constant = len({*labels, *classes}) == 1  # for which scikit-learn warns
    return float(f1), 0.0 if is_constant else float(metrics.matthews_corrcoef(labels, classes))
