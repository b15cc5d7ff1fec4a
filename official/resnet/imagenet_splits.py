"""Which images the ImageNet recipe trains on, and which it evaluates."""

import json
import logging

import numpy as np

from official.resnet.imagenet_settings import NUM_IMAGES
from official.resnet.settings import ResNetSettings
from official.utils import InputError, run_record
from official.utils.data import encoded, holdout, labels, sources
from official.utils.data.encoded import EncodedSplit
from official.utils.data.image_lists import Columns
from official.utils.errors import NoSuchData
from official.utils.training.trained_run import TrainedRun

_log = logging.getLogger(__name__)

SYNTHETIC_EVAL_IMAGES = 20


def splits(settings: ResNetSettings) -> tuple[EncodedSplit, EncodedSplit, dict[str, str]]:
    """The training and the validation images, and the record of a split that was made here."""
    try:
        validation = checked_split(settings, is_training=False)
    except NoSuchData:
        if settings.validation_labels:
            raise InputError(f"validation_labels needs a val/ in {settings.data_dir}") from None
        return _divided(checked_split(settings, is_training=True), settings)
    if settings.validation_fraction:
        raise InputError(f"validation_fraction has no effect beside {validation.origin}")
    return checked_split(settings, is_training=True), validation, {}


def evaluation_split(settings: ResNetSettings) -> EncodedSplit:
    """The validation images. Of data with no split, those that the weights have not trained on."""
    try:
        return checked_split(settings, is_training=False)
    except NoSuchData:
        earlier = _earlier_sides(settings)
        if sources.training_folder(settings.data_dir or "") and not earlier:
            raise
    whole = checked_split(settings, is_training=True)
    is_unseen = holdout.unseen(_keys(whole), earlier).is_held_out
    if not is_unseen.any():
        raise InputError(f"the run has trained on every image of {whole.origin}")
    return whole if is_unseen.all() else whole.part(is_unseen, f"{whole.origin}, held out")


def for_input_fn(settings: ResNetSettings, is_training: bool) -> EncodedSplit:
    """The split that a main would use, with the classes of `settings` or of the training data.

    Only `validation_fraction` divides a `train/`, since a caller may never evaluate.
    """
    settings, data_dir = settings.settled(use_synthetic_data=False), settings.data_dir or ""
    if not settings.validation_fraction and (settings.dataset or sources.has_splits(data_dir)):
        split = checked_split(settings, is_training=is_training)
        class_ids = settings.class_ids or sources.training_classes(data_dir)
    else:
        train, validation, _ = splits(settings)
        split = train if is_training else validation
        class_ids = settings.class_ids or with_label_sets(train, settings).class_ids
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
    columns = Columns(
        settings.path_column, settings.label_column, settings.multi_label, settings.label_delimiter
    )
    split = sources.open_split(
        settings.data_dir, settings.dataset, is_training, columns, settings.validation_labels
    )
    return split.checked(skip_unreadable=settings.skip_unreadable_images)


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
    sets = [json.loads(each) for each in split.class_ids]
    occurring = sorted({label for each in sets for label in each})
    if unknown := [each for each in occurring if class_ids and each not in class_ids]:
        raise InputError(f"{split.origin} has the label {unknown[0]!r}, which training lacks")
    class_ids = class_ids or tuple(occurring)
    return split.relabelled(class_ids, ([name in own for name in class_ids] for own in sets))


def _divided(
    whole: EncodedSplit, settings: ResNetSettings
) -> tuple[EncodedSplit, EncodedSplit, dict[str, str]]:
    assert whole.labels is not None
    division = holdout.divide(
        _keys(whole),
        [whole.class_ids[label] for label in whole.labels],
        settings.validation_fraction or holdout.FRACTION,
        settings.split_seed,
        _earlier_sides(settings),
        from_every_group=not settings.multi_label,
    )
    for source in _source_runs(settings):
        theirs = run_record.settings_of(source).get("class_ids", ())
        holdout.warn_if_unrecorded(source, theirs, whole.class_ids)
    held = division.is_held_out
    if held.all() or not held.any():
        raise InputError(f"{whole.origin} has too few different images to hold some out")
    _log.info("%s has no validation data, so %d images are held out", whole.origin, held.sum())
    return whole.part(~held), whole.part(held, f"{whole.origin}, held out"), division.to_files()


def _keys(split: EncodedSplit) -> np.ndarray:
    assert split.hashes is not None
    return split.hashes


def _earlier_sides(settings: ResNetSettings) -> holdout.Sides:
    is_resumed = bool(TrainedRun.resumed_by(settings))
    return holdout.recorded(settings.model_dir if is_resumed else None, *_source_runs(settings))


def _source_runs(settings: ResNetSettings) -> list[str]:
    """The run folders that the weights or the teacher come from."""
    paths = (settings.pretrained_model_checkpoint_path, settings.pruned_dir, settings.teacher_dir)
    return [folder for path in paths if path and (folder := run_record.folder_of(path))]
