"""Fits a network's last layer to frozen features, by regression, which needs no learning rate."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from official.utils.data.input_fn import without_autotuner
from official.utils.errors import InputError
from official.utils.training.devices.cluster import compiled
from official.utils.training.inspection.layer_calls import tapped
from official.utils.training.weights.names import layers_of, own_weights

MAX_EXAMPLES = 20_000

Reader = Callable[[Callable[[Any], tf.Tensor], Any], tf.Tensor]
"""Applies a function of the network's input to a batch: at once, or to each window of a text."""


def head_of(network: keras.Model) -> keras.layers.Dense:
    """The network's last layer with weights, which must be dense."""
    weighted = [layer for layer in layers_of(network) if own_weights(layer)]
    last = {id(each): n for n, each in enumerate(network.weights)}
    head = max(weighted, key=lambda layer: max(last[id(each)] for each in own_weights(layer)))
    if not isinstance(head, keras.layers.Dense):
        raise InputError(f"fine-tuning needs a network that ends in a Dense layer, not {head.name}")
    return head


def freeze_body(network: keras.Model) -> None:
    """Leaves only the head trainable, and sets it to zero. Batch norm keeps its statistics too."""
    head = head_of(network)
    if {*map(id, network.trainable_variables)} == {*map(id, head.trainable_variables)}:
        return
    for layer in layers_of(network):
        if not any(inner is head for inner in layers_of(layer)):
            layer.trainable = False
        elif layer is not head:
            for variable in own_weights(layer):
                variable.trainable = False
    for variable in head.trainable_variables:  # a short run would go on unlearning random values
        variable.assign(tf.zeros(variable.shape, variable.dtype))


def sample(labels: np.ndarray, seed: int, count: int = MAX_EXAMPLES) -> np.ndarray:
    """Chooses `count` at random, from each class in turn, so that rare classes stay whole."""
    order = np.random.default_rng(seed).permutation(len(labels))
    classes = np.unique(labels, return_inverse=True, axis=0)[1].ravel()[order]
    by_class = np.argsort(classes, kind="stable")
    turns = np.empty(len(labels), int)
    turns[by_class] = np.arange(len(labels)) - np.searchsorted(classes[by_class], classes[by_class])
    return np.isin(np.arange(len(labels)), order[np.argsort(turns, kind="stable")[:count]])


def features_of(
    network: keras.Model, batches: tf.data.Dataset, count: int, title: str, reader: Reader
) -> tuple[np.ndarray, np.ndarray]:
    """What the head receives for `count` examples, and their labels, behind a progress bar.

    A head that labels tokens gets a row for each token whose label is not negative.
    """
    head = head_of(network)

    def into_head(inputs: Any) -> tf.Tensor:
        with tapped([head]) as calls:
            network(inputs, training=False)
        return tf.cast(calls[-1].inputs, tf.float32)

    traced = compiled(lambda inputs: reader(into_head, inputs))
    forward = traced.get_concrete_function(batches.element_spec[0])
    features, labels = [], []
    with tqdm(desc=title, total=count, unit=" examples", disable=None, leave=False) as bar:
        for inputs, given in without_autotuner(batches.prefetch(1)):
            rows, own = forward(inputs).numpy(), given.numpy()
            kept = own >= 0 if rows.ndim == 3 else slice(None)
            features.append(rows[kept])
            labels.append(own[kept])
            bar.update(len(own))
    return np.concatenate(features), np.concatenate(labels)


def solve(
    features: np.ndarray, labels: np.ndarray, outputs: int, balanced: bool
) -> tuple[np.ndarray, np.ndarray]:
    """A kernel and a bias. `labels` holds a class, a row of 0 and 1, or a float for each example.

    The features are brought to one overall scale, so that one penalty suits every network.
    """
    if not np.isfinite(features).all():
        raise InputError("the network's features are not finite, so no head can be fitted to them")
    centre = features.mean(0)
    scale = float(np.sqrt(np.mean((features - centre) ** 2))) or 1.0
    scaled = (features - centre) / scale
    kernel = np.zeros((features.shape[1], outputs))
    bias = np.full(outputs, -10.0)  # which is left for a class that has no example
    if labels.dtype.kind == "f":
        kernel[:, 0], bias[0] = _ridge(scaled, labels)
    elif labels.ndim == 1:
        seen, slopes, offsets = _logistic(scaled, labels, balanced)
        kernel[:, seen], bias[seen] = slopes.T, offsets
    else:
        for column, own in enumerate(labels.T):
            seen, slopes, offsets = _logistic(scaled, own, balanced)
            sign = 2 * seen - 1
            kernel[:, column], bias[column] = sign @ slopes, sign @ offsets
    kernel /= scale
    return kernel.astype(np.float32), (bias - centre @ kernel).astype(np.float32)


def _logistic(features: np.ndarray, labels: np.ndarray, balanced: bool) -> Iterable[np.ndarray]:
    """The classes that occur, and for each a row of slopes and an offset."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    seen = np.unique(labels)
    if len(seen) == 1:
        return seen, np.zeros((1, features.shape[1])), np.array([10.0])
    model = LogisticRegression(class_weight="balanced" if balanced else None, max_iter=1000)
    model.fit(features, labels)
    halves = np.array([-0.5, 0.5] if len(seen) == 2 else [1.0])  # two classes share one logit
    return seen, halves[:, None] * model.coef_, halves * model.intercept_


def _ridge(features: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, float]:
    """The slopes and the offset, under the penalty that predicts left-out examples best."""
    from sklearn.linear_model import RidgeCV  # slow to import

    model = RidgeCV(np.logspace(0, 5, 11)).fit(features, values)
    return model.coef_, model.intercept_


def log_odds(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The log-odds of the right answer: for each example, or for each of its 0 or 1 labels."""
    if labels.ndim == 2:
        return (2 * labels - 1) * logits
    is_right = np.arange(logits.shape[1]) == labels[:, None]
    return logits[is_right] - np.logaddexp.reduce(np.where(is_right, -np.inf, logits), axis=1)


def loss_of(outputs: np.ndarray, labels: np.ndarray) -> float:
    """The cross-entropy, or for floats the squared error."""
    if labels.dtype.kind == "f":
        return float(np.mean((outputs[:, 0] - labels) ** 2))
    return float(np.logaddexp(0, -log_odds(outputs, labels)).mean())


def temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The divisor of the logits that makes the labels likeliest (Guo et al., arXiv:1706.04599).

    As in Platt scaling, each label is doubted by 1 / (n + 2), so that a few examples which are all
    right do not lead to certainty.
    """
    from scipy.optimize import minimize_scalar  # slow to import

    doubt = 1 / (labels.size + 2)

    def loss(exponent: float) -> float:
        odds = log_odds(logits.astype(np.float64) / np.exp(exponent), labels)
        return float(np.mean(np.logaddexp(0, -odds) + doubt * odds))

    return float(np.exp(minimize_scalar(loss, bounds=(-3, 5), method="bounded").x))


def keeps_labels(plain: np.ndarray, changed: np.ndarray, labels: np.ndarray, outputs: int) -> bool:
    """Whether examples keep their labels under a change, going by their features with and without.

    Heads that are fitted to half of the plain examples score the other half. They must beat
    chance, or they could not tell, and must not do clearly worse on the changed examples.
    """
    hits = np.zeros((3, len(labels)))
    halves = np.random.default_rng(0).permutation(len(labels)) % 2 == 0
    for half in (halves, ~halves) if len(labels) > 1 else ():
        kernel, bias = solve(plain[~half], labels[~half], outputs, balanced=True)
        unrelated = np.random.default_rng(0).permutation(plain[half])
        for row, features in zip(hits, (plain[half], changed[half], unrelated), strict=True):
            logits = features @ kernel + bias
            guesses = logits > 0 if labels.ndim == 2 else logits.argmax(1)
            row[half] = (guesses == labels[half]).reshape(len(logits), -1).mean(1)
    lost = hits[0] - hits[1:]
    change_hurts, beats_chance = lost.sum(1) > 2 * np.sqrt((lost**2).sum(1))  # by a sign test
    return bool(beats_chance and not change_hurts)
