"""Shows how good generated images are: as a grid, and by a classifier's features."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.gan import inputs, real_images
from official.gan.settings import GanSettings
from official.utils import InputError, Outcome, files, shipped_weights
from official.utils.commands import run_exports
from official.utils.data.images import transforms
from official.utils.errors import first_line
from official.utils.export.named_tensors import INPUT_NAME
from official.utils.export.saved_model import FEATURE_SIGNATURE
from official.utils.training.model_fn import ModelFn
from official.utils.training.weights.trained_run import TrainedRun

_log = logging.getLogger(__name__)

INCEPTION = "inception_v3"
COVERED = 0.4
"""A class is covered if its share of the samples is at least this times its real share."""
GRID_ROWS, GRID_COLUMNS = 10, 8
_CLASSIFIERS = (
    *("official.mnist.mnist_main", "official.resnet.digits_main"),
    *("official.resnet.cifar10_main", "official.resnet.imagenet_main"),
)
_IMAGES_AT_ONCE = 100
_MOST_CLASSES_SHOWN = 20


def grid(params: GanSettings, outcome: Outcome) -> np.ndarray:
    """Returns one image of many samples, which come from the same noise each time."""
    noise = {"random_noise": inputs.fixed_noise(GRID_ROWS * GRID_COLUMNS, params.noise_dim)}
    rows = outcome.predict(lambda: tf.data.Dataset.from_tensors(noise))
    samples = np.array([row["generated_images"] for row in rows])
    return np.vstack([np.hstack(list(row)) for row in np.split(samples, GRID_ROWS)])


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the Frechet distance of Gaussians fitted to two arrays, each [count, features].

    With covariances A'A and B'B, the trace of the root of their product is the sum of the singular
    values of AB'. Unlike a matrix root, that stays real and finite when they are singular.
    """
    sets = [np.asarray(each, np.float64) for each in (first, second)]
    count, size = min(map(len, sets)), sets[0].shape[1]
    if count < 2:
        raise InputError(f"a Frechet distance needs two examples in each set; one has {count}")
    if count <= size:
        _log.warning("%d samples are too few for %d features: the distance is biased", count, size)
    if not all(np.isfinite(each).all() for each in sets):
        return float("nan")
    a, b = (np.linalg.qr(each - each.mean(0), "r") / np.sqrt(len(each) - 1) for each in sets)
    shift = sets[0].mean(0) - sets[1].mean(0)
    overlap = np.linalg.norm(a @ b.T, "nuc")
    return max(0.0, float(shift @ shift + np.sum(a**2) + np.sum(b**2) - 2 * overlap))


@dataclass(frozen=True)
class Extractor:
    name: str
    function: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
    """Maps a batch of uint8 images to their features and their predicted classes."""
    is_inception: bool = False

    def __call__(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        batches = np.split(images, range(_IMAGES_AT_ONCE, len(images), _IMAGES_AT_ONCE))
        features, classes = zip(*(self.function(tf.constant(b)) for b in batches), strict=True)
        return np.concatenate(features), np.concatenate(classes)


def load_extractor(source: str, channels: int) -> Extractor:
    """Loads a feature extractor: "inception_v3", or an image classifier's run folder or export."""
    if source == INCEPTION and not files.exists(source):
        return _inception()
    if run := TrainedRun.find(source):
        run.refuse_other_mains("feature_model:", *_CLASSIFIERS)
    with files.as_input_error("feature_model", InputError):
        model = run_exports.load(source)
    signature = model.signatures.get(FEATURE_SIGNATURE)
    if signature is None or not {FEATURE_SIGNATURE, "classes"} <= set(signature.structured_outputs):
        raise InputError(
            f"feature_model: the export of {source} gives no features. If it is an image "
            "classifier, rerun it with --eval_only, which exports it again"
        )
    _, height, width, wanted = signature.structured_input_signature[1][INPUT_NAME].shape
    if channels > wanted:
        raise InputError(f"feature_model: {source} takes grey images, and these are in colour")

    def function(images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        images = transforms.resize(images, (height, width)) if height else images
        inputs = {INPUT_NAME: tf.repeat(images, wanted // channels, axis=-1)}
        outputs = model.signatures[FEATURE_SIGNATURE](**inputs)
        return outputs[FEATURE_SIGNATURE], outputs["classes"]

    return Extractor(f"the classifier {shipped_weights.name_of(source)}", function)


def _inception() -> Extractor:
    try:
        network = keras.applications.InceptionV3(weights="imagenet")
    except Exception as error:  # Keras turns a failed download into a bare Exception
        raise InputError(
            f"feature_model: InceptionV3 cannot be downloaded ({first_line(error)}); give the run "
            "folder of a classifier instead"
        ) from None
    both = keras.Model(network.input, [network.layers[-1].input, network.output])

    @tf.function(autograph=False, reduce_retracing=True)
    def function(images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        images = tf.image.resize(images, network.input.shape[1:3]) / 127.5 - 1
        features, probabilities = both(tf.repeat(images, 3 // images.shape[-1], axis=-1))
        return features, tf.argmax(probabilities, -1)

    return Extractor("Keras's InceptionV3", function, is_inception=True)


class Judge:
    """A score_fn that compares the prediction `generated_images` with real images."""

    def __init__(self, extractor: Extractor, real: np.ndarray) -> None:
        if len(real) < 2:
            raise InputError("feature_model needs two real images or more to compare with")
        self._extractor = extractor
        self._real = functools.cache(lambda: extractor(real))

    @classmethod
    def of(cls, feature_model: str, real: np.ndarray) -> "Judge":
        return cls(load_extractor(feature_model, real.shape[-1]), real)

    def __call__(self, rows: dict[str, np.ndarray], labels: Any, params: Any) -> dict[str, float]:
        extractor = self._extractor
        features, classes = extractor(rows["generated_images"])
        real, real_classes = self._real()
        distance = frechet_distance(features, real)
        present, real_counts = np.unique(real_classes, return_counts=True)
        shares = np.array([np.mean(classes == each) for each in present])
        _log.info(
            "%s %#.4g, of %d samples against %d real images, in the %d features of %s",
            *("FID" if extractor.is_inception else "Frechet distance", distance),
            *(len(features), len(real), real.shape[1], extractor.name),
        )
        if len(present) <= _MOST_CLASSES_SHOWN:
            pairs = zip(present, shares, strict=True)
            _log.info("Samples by class: %s", ", ".join(f"{c}: {s:.1%}" for c, s in pairs))
        return {
            "frechet_distance": distance,
            "class_coverage": float(np.mean(shares >= COVERED * real_counts / len(real))),
            "rarest_class_share": float(shares.min()),
        } | ({"fid": distance} if extractor.is_inception else {})


def with_scores(model_fn: ModelFn, params: GanSettings) -> tuple[ModelFn, GanSettings]:
    """Gives an Estimator the scores of `feature_model`, which it loads at its first evaluation."""
    if not (source := params.feature_model):
        return model_fn, params
    judge = functools.cache(lambda: Judge.of(source, real_images.load(params).test))
    return model_fn.with_data(score_fn=lambda *arguments: judge()(*arguments)), params
