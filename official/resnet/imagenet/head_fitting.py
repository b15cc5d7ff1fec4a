"""Fits a frozen network's last layer by logistic regression, which needs no learning rate."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from official.resnet.imagenet.loading import Data
from official.resnet.networks import NETWORK, head_of
from official.utils import InputError, Networks, RunSettings
from official.utils.data.input_fn import InputFn
from official.utils.training.inspection.layer_calls import tapped
from official.utils.training.weights.checkpoints import Values
from official.utils.training.weights.names import named_weights

_log = logging.getLogger(__name__)

MAX_IMAGES = 20_000


def sample(labels: np.ndarray, seed: int) -> np.ndarray:
    """Chooses MAX_IMAGES at random, from each class in turn, so that rare classes stay whole."""
    order = np.random.default_rng(seed).permutation(len(labels))
    classes = np.unique(labels, return_inverse=True, axis=0)[1].ravel()[order]
    by_class = np.argsort(classes, kind="stable")
    turns = np.empty(len(labels), int)
    turns[by_class] = np.arange(len(labels)) - np.searchsorted(classes[by_class], classes[by_class])
    return np.isin(np.arange(len(labels)), order[np.argsort(turns, kind="stable")[:MAX_IMAGES]])


def fitted_head(input_fn: InputFn, data: Data, params: RunSettings, networks: Networks) -> Values:
    """The head's weights, by name, fitted to evaluation's view of the training images."""
    train = data.train or data.validation
    if train.labels is None:  # synthetic data, of which a batch does as well as all
        train = replace(train, numbers=train.numbers[: params.batch_size])
    elif len(train) > MAX_IMAGES:
        train = train.part(sample(train.labels, params.seed))
        _log.info("The head is fitted to %d images; --train_epochs goes on with all", len(train))
    data, count = replace(data, validation=train), len(train)
    batches = input_fn(False, params.data_dir, params.eval_batch, params=params, data=data)
    network = networks[NETWORK]
    head = head_of(network)

    @tf.function(input_signature=[batches.element_spec[0]], autograph=False)
    def features_of(images: tf.Tensor) -> tf.Tensor:
        with tapped([head]) as calls:
            network(images, training=False)
        return tf.cast(calls[-1].inputs, tf.float32)

    features, labels = [], []
    with tqdm(desc="Features", total=count, unit=" images", disable=None, leave=False) as bar:
        for images, own in batches.prefetch(1):
            features.append(features_of(images).numpy())
            labels.append(own.numpy())
            bar.update(len(labels[-1]))
    balanced = params.class_balance != "none"
    solved = solve(np.concatenate(features), np.concatenate(labels), head.units, balanced)
    _log.info("Fitted the last layer to the features of %d images", count)
    names = {id(variable): name for name, variable in named_weights(networks).items()}
    if not head.use_bias:
        raise InputError(f"fit_head needs a bias in the layer {head.name}; give --nofit_head")
    return {names[id(each)]: value for each, value in zip(head.weights, solved, strict=True)}


def solve(
    features: np.ndarray, labels: np.ndarray, outputs: int, balanced: bool
) -> tuple[np.ndarray, np.ndarray]:
    """A kernel and a bias. `labels` holds a class, or a row of 0 and 1, for each example.

    The features are brought to one overall scale, so that one penalty suits every network.
    """
    if not np.isfinite(features).all():
        raise InputError("the network's features are not finite, so no head can be fitted to them")
    centre = features.mean(0)
    scale = float(np.sqrt(np.mean((features - centre) ** 2))) or 1.0
    scaled = (features - centre) / scale
    kernel = np.zeros((features.shape[1], outputs))
    bias = np.full(outputs, -10.0)  # which is left for a class that has no example
    for column, own in enumerate(labels.T if labels.ndim == 2 else [labels]):
        seen, slopes, offsets = _regression(scaled, own, balanced)
        if labels.ndim == 1:
            kernel[:, seen], bias[seen] = slopes.T, offsets
        else:
            sign = 2 * seen - 1
            kernel[:, column], bias[column] = sign @ slopes, sign @ offsets
    kernel /= scale
    return kernel.astype(np.float32), (bias - centre @ kernel).astype(np.float32)


def _regression(features: np.ndarray, labels: np.ndarray, balanced: bool) -> Iterable[np.ndarray]:
    """The classes that occur, and for each a row of slopes and an offset."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    seen = np.unique(labels)
    if len(seen) == 1:
        return seen, np.zeros((1, features.shape[1])), np.array([10.0])
    model = LogisticRegression(class_weight="balanced" if balanced else None, max_iter=1000)
    model.fit(features, labels)
    halves = np.array([-0.5, 0.5] if len(seen) == 2 else [1.0])  # two classes share one logit
    return seen, halves[:, None] * model.coef_, halves * model.intercept_
