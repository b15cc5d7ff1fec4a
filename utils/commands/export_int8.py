"""Converts an image classifier to int8 for LiteRT, and measures it beside the float32 file."""

import logging
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from official.utils.data.input_fn import InputContext, wanted, without_autotuner
from official.utils.errors import InputError
from official.utils.export import formats, litert
from official.utils.run.experiment import Experiment
from official.utils.run.finished import FinishedModel
from official.utils.run.recipe import Recipe
from official.utils.training.model_input import require_same_preprocessing

_log = logging.getLogger(__name__)

CALIBRATION_IMAGES = 256


def convert(
    model: FinishedModel,
    recipe: Recipe[Any],
    data_dir: str | None,
    about: Mapping[str, Any],
    as_float: bytes,
) -> tuple[bytes, dict[str, Any]]:
    """Returns the file, and what its description gets: the size, latency and accuracy of both.

    Training images give the ranges that the run has not learned. `about` describes the float file.
    """
    experiment = _data_of(model, recipe, data_dir)
    train, evaluation = experiment.train_input_fn, experiment.eval_input_fn
    if train is None:
        raise InputError("int8 needs training images to calibrate on; give --data_dir")
    batches = train(**wanted(train, context=InputContext()))
    require_same_preprocessing(batches, model.model_fn, model.params)
    examples = without_autotuner(batches.unbatch().take(CALIBRATION_IMAGES))
    calibration = np.array([image for image, _ in examples], np.float32)
    whole = formats.with_probabilities(model.serving.for_int8(model.network), about)
    contents = {"int8": litert.convert(whole, calibration), "float32": as_float}

    assert experiment.model_fn.serving_fn
    if list(experiment.model_fn.serving_fn(experiment.params).label_names) != about["labels"]:
        _log.warning("the images have other classes than the model, so accuracy is not measured")
        evaluation = None
    runners = [litert.Runner(content) for content in contents.values()]
    measured: dict[str, Any] = {}
    for kind, runner, latency in zip(contents, runners, litert.latencies_ms(runners), strict=True):
        score = runner.evaluate(without_autotuner(evaluation())) if evaluation else {}
        measured[kind] = score | {"bytes": len(contents[kind]), "latency_ms": latency}
        _log.info(
            "%s: %s bytes, %.3f ms for an image on one thread%s",
            *(kind, f"{len(contents[kind]):,}", latency),
            f", accuracy {score['accuracy']:.4f}" if score else "",
        )
    if measured["int8"]["latency_ms"] > measured["float32"]["latency_ms"]:
        _log.warning(
            "int8 is smaller but slower than float32 on this processor; measure both on the device "
            "that will run them"
        )
    described = {"input": about["input"] | {"dtype": "int8"}, "data": str(experiment.eval_data)}
    return contents["int8"], described | measured


def _data_of(model: FinishedModel, recipe: Recipe[Any], data_dir: str | None) -> Experiment:
    """The run's images, preprocessed as it had them. In a batch of one, mixup blends nothing."""
    if not (model.run or data_dir):
        raise InputError("int8 needs images to calibrate on; give --data_dir")
    names = {"data_dir", "labels_file", *recipe.settings.input_settings}
    given = {name: value for name, value in model.params.as_dict().items() if name in names}
    given |= {"data_dir": data_dir, "use_synthetic_data": False} if data_dir else {}
    with tempfile.TemporaryDirectory() as empty:
        # The run's folder has the record of any images that it held out.
        place = model.run.path if model.run else empty
        settings = recipe.settings.create(given).with_derived(model_dir=place, batch_size=1)
        experiment = recipe.plan(settings)
    if settings.use_synthetic_data:
        _log.warning("the data is synthetic: only the sizes and latencies mean anything")
    return experiment
