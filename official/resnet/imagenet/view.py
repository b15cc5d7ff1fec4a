"""Chooses how a run sees a user's own images: their framing, and the depth of 16-bit files."""

import logging
from typing import Any

import numpy as np

from official.resnet.classifier.settings import ResNetSettings
from official.resnet.imagenet.loading import Data
from official.utils.data.images import labels
from official.utils.data.images.encoded import EncodedSplit
from official.utils.data.images.pictures import FULL_DEPTH
from official.utils.training.weights.trained_run import TrainedRun

_log = logging.getLogger(__name__)

LONG_RATIO, LONG_SHARE = 1.6, 0.25
"""The usual centre crop keeps under half of a long image. So many of those call for `whole`."""
WHOLE_CROP_AREA = (0.8, 1.0)


def view_from_data(settings: ResNetSettings, data: Data) -> dict[str, Any]:
    """The settings that follow from the images, of those that the user has left open.

    A resumed run keeps its view, and so does one whose weights were trained on the same classes.
    """
    found: dict[str, Any] = {}
    images, resumed = data.train or data.validation, TrainedRun.resumed_by(settings)
    source = TrainedRun.find(settings.pruned_dir or settings.pretrained_model_checkpoint_path)
    is_same_task = source and source.settings.get("class_ids") == list(images.class_ids)
    if not (resumed or is_same_task or (source and settings.eval_only)):
        found = _bit_depth(settings, images) | _framing(settings, data)
    is_whole = found.get("framing", settings.framing) == "whole"
    if is_whole and not resumed and "crop_area" not in settings.given:
        found["crop_area"] = WHOLE_CROP_AREA
    for split in filter(None, (data.train, data.validation)):
        split.warn_of_bit_depth(found.get("bit_depth", settings.bit_depth))
    return found


def _bit_depth(settings: ResNetSettings, images: EncodedSplit) -> dict[str, Any]:
    """Sensors have an even number of bits, and a dark set of images may not use the highest."""
    if "bit_depth" in settings.given or images.bits_used is None or not images.bits_used.any():
        return {}
    used = int(images.bits_used.max())
    if (depth := max(8, used + used % 2)) < FULL_DEPTH:
        _log.info("The 16-bit files hold %d-bit data, so %d is read as white", depth, 2**depth - 1)
    return {"bit_depth": depth}


def _framing(settings: ResNetSettings, data: Data) -> dict[str, Any]:
    is_chosen = settings.given & {"framing", "crop_fraction"} or settings.mlperf_log
    ratios = data.train.aspect_ratios if data.train else None
    if is_chosen or ratios is None or labels.are_imagenets(data.validation.class_ids):
        return {}
    if (share := np.mean(ratios > LONG_RATIO)) < LONG_SHARE:
        return {}
    _log.info("%.0f%% of the images are long, so all are resized whole, not cropped", 100 * share)
    return {"framing": "whole"}
