"""Which images the ImageNet recipe trains on, and which it evaluates."""

import json
import logging
import os
from dataclasses import fields

import numpy as np

from official.resnet.classifier.settings import ResNetSettings
from official.resnet.imagenet.image_settings import NUM_IMAGES
from official.utils import InputError
from official.utils.data import split_names
from official.utils.data.datasets import sources
from official.utils.data.datasets.image_lists import Columns
from official.utils.data.images import encoded, labels
from official.utils.data.images.encoded import EncodedSplit
from official.utils.errors import NoSuchData
from official.utils.training import transfer
from official.utils.training.earlier_runs import EarlierRuns

_log = logging.getLogger(__name__)

SYNTHETIC_EVAL_IMAGES = 20


def splits(
    settings: ResNetSettings, earlier: EarlierRuns
) -> tuple[EncodedSplit | None, EncodedSplit, dict[str, str]]:
    """The training images (None for eval_only), the validation images, and any hold-out's file."""
    try:
        validation = checked_split(settings, is_training=False)
    except NoSuchData:
        if settings.validation_labels:
            raise InputError(f"validation_labels needs a val/ in {settings.data_dir}") from None
        is_training_split = sources.training_folder(settings.data_dir or "")
        if settings.eval_only and is_training_split and not earlier.sides:
            raise  # since the weights may have trained on all of it
        return _held_out(checked_split(settings, is_training=True), settings, earlier)
    if settings.eval_only:
        return None, validation, {}
    if _is_kept_for_testing(validation, settings) or earlier.overrules_validation_split():
        return _held_out(checked_split(settings, is_training=True), settings, earlier)
    if settings.validation_fraction:
        raise InputError(f"validation_fraction has no effect beside {validation.origin}")
    return checked_split(settings, is_training=True), validation, {}


def for_input_fn(settings: ResNetSettings, is_training: bool) -> EncodedSplit:
    """The split that a main would use, with the classes of the model or of the training data.

    Only `validation_fraction` divides a `train/`, since a caller may never evaluate.
    """
    settings = settings.settled(eval_only=settings.eval_only and not is_training)
    data_dir, earlier = settings.data_dir or "", EarlierRuns(settings, "class_ids")
    class_ids = tuple(earlier.trained_classes()) if settings.eval_only else settings.class_ids
    if not settings.validation_fraction and (settings.dataset or sources.has_splits(data_dir)):
        split = checked_split(settings, is_training=is_training)
        class_ids = class_ids or sources.training_classes(data_dir)
    else:
        train, validation, _ = splits(settings, earlier)
        split = train if is_training and train else validation
        class_ids = class_ids or with_label_sets(train or validation, settings).class_ids
    if settings.multi_label:
        return with_label_sets(split, settings, class_ids)
    return labels.with_classes(split, class_ids, "the training data") if class_ids else split


def checked_split(settings: ResNetSettings, *, is_training: bool) -> EncodedSplit:
    """One split as the data has it, with every image known to decode."""
    if settings.use_synthetic_data:
        count = settings.num_label_classes
        class_ids = labels.numbered(count) if count else labels.UNNAMED_IMAGENET
        size = NUM_IMAGES["train"] if is_training else SYNTHETIC_EVAL_IMAGES
        return encoded.synthetic(size, class_ids)
    split = sources.open_split(
        *(settings.data_dir, settings.dataset, is_training),
        *(_columns(settings), settings.validation_labels),
    )
    return split.checked(skip_unreadable=settings.skip_unreadable_images)


def labelled_test(settings: ResNetSettings, validation: EncodedSplit) -> EncodedSplit | None:
    """The test images, with the classes of `validation`, if they are a third split with labels.

    Training needs none of them, so a fault in them does not stop it.
    """
    data_dir, class_ids = (
        None if settings.use_synthetic_data else settings.data_dir,
        validation.class_ids,
    )
    try:
        test = sources.open_test(data_dir, settings.dataset, _columns(settings))
        if test is None or test.origin == validation.origin:
            return None
        test = test.checked(skip_unreadable=settings.skip_unreadable_images)
        if settings.multi_label:
            return with_label_sets(test, settings, class_ids)
        return labels.with_classes(test, class_ids, "the training data")
    except InputError as error:
        _log.warning("the test split is left out: %s", error)
        return None


def _is_kept_for_testing(split: EncodedSplit, settings: ResNetSettings) -> bool:
    """A test split may serve for validation, but not in the recipe that chooses weights by it."""
    name = os.path.basename(split.origin) if split.origin != settings.data_dir else ""
    return settings.recipe == transfer.NAME and split_names.split_of(name) == "test"


def _columns(settings: ResNetSettings) -> Columns:
    names = {each.name for each in fields(Columns)} & settings.describe().keys()
    is_known = "multi_label" in settings.given or bool(settings.class_ids)
    return Columns(**settings.values_of(names), is_task_known=is_known)


def with_label_sets(
    split: EncodedSplit, settings: ResNetSettings, class_ids: tuple[str, ...] = ()
) -> EncodedSplit:
    """For `multi_label`, gives each image a row of 0 and 1, over `class_ids` or its own labels."""
    if not settings.multi_label:
        return split
    if settings.use_synthetic_data:
        raise InputError("multi_label needs real data")
    if not all(each.startswith("[") for each in split.class_ids):
        raise InputError(f"multi_label needs a table of paths and labels; {split.origin} is none")
    occurring = sorted({label for each in split.class_ids for label in json.loads(each)})
    numbers = {name: number for number, name in enumerate(class_ids or occurring)}
    if unknown := [each for each in occurring if each not in numbers]:
        raise InputError(f"{split.origin} has the label {unknown[0]!r}, which training lacks")
    sets = [np.fromiter(map(numbers.get, json.loads(each)), np.int32) for each in split.class_ids]
    return split.with_label_sets(tuple(numbers), sets)


def _held_out(
    whole: EncodedSplit, settings: ResNetSettings, earlier: EarlierRuns
) -> tuple[EncodedSplit | None, EncodedSplit, dict[str, str]]:
    assert whole.labels is not None and whole.hashes is not None and whole.looks is not None
    groups = [whole.class_ids[label] for label in whole.labels]
    are_classes, keys = not settings.multi_label, (whole.hashes, whole.looks)
    division = earlier.hold_out(whole.origin, *keys, groups, whole.class_ids, are_classes)
    held = division.is_held_out
    validation = whole if held.all() else whole.part(held, f"{whole.origin}, held out")
    if settings.eval_only:
        return None, validation, {}
    return whole.part(~held), validation, division.to_files()
