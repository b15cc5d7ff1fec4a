"""The loss, predictions and metrics that all classifiers share."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from official.utils.training.contract import EstimatorSpec, ModeKeys


def classifier_spec(
    mode: ModeKeys,
    logits: tf.Tensor,
    labels: tf.Tensor | None,
    *,
    network: str,
    regularizers: Sequence[tf.Tensor] = (),
    label_smoothing: float = 0.0,
) -> EstimatorSpec:
    """Builds a classifier's EstimatorSpec: predictions, cross-entropy loss and accuracies.

    `labels` holds a class number, or a distribution over the classes, for each example.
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
    if mode == ModeKeys.TRAIN:
        targets = (1 - label_smoothing) * targets + label_smoothing / num_classes
    cross_entropy = tf.nn.softmax_cross_entropy_with_logits(targets, logits)
    metrics = {"accuracy": tf.equal(classes, labels), "cross_entropy": cross_entropy}
    if num_classes > 5:
        # in_top_k would count every tie as a hit, and so score constant logits 100%.
        top = tf.cast(tf.math.top_k(logits, 5).indices, tf.int64)
        metrics["accuracy_top_5"] = tf.reduce_any(tf.equal(top, labels[:, None]), axis=-1)
    return EstimatorSpec(mode, predictions, {network: [cross_entropy, *regularizers]}, metrics)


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
