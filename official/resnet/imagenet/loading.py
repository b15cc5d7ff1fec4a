"""The ImageNet recipe's data, with labels that mean what the network's outputs mean."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from official.resnet.classifier import hub
from official.resnet.classifier.settings import ResNetSettings
from official.resnet.imagenet.splits import labelled_test, splits, with_label_sets
from official.utils import InputError, files, hub_files
from official.utils.data import summary
from official.utils.data.images import encoded, labels
from official.utils.data.images.encoded import EncodedSplit, some_of
from official.utils.training.earlier_runs import EarlierRuns
from official.utils.training.weights import old_checkpoints

_log = logging.getLogger(__name__)

_SYNSET_LISTS = ("synset_words.txt", "LOC_synset_mapping.txt")


@dataclass(frozen=True)
class Data:
    train: EncodedSplit | None
    """None for eval_only."""
    validation: EncodedSplit
    label_names: tuple[str, ...]
    files: Mapping[str, str] = field(default_factory=dict)
    """For the run folder: which images were held out, if the data had no split."""
    test: EncodedSplit | None = None
    """A third split with labels, if the data has one. None for eval_only."""


def load(settings: ResNetSettings) -> Data:
    """Opens the splits, and labels their images with the numbers of the network's outputs."""
    earlier = EarlierRuns(settings, "class_ids")
    train, validation, record = splits(settings, earlier)
    train = train and with_label_sets(train, settings)
    known = train.class_ids if train else tuple(earlier.trained_classes())
    validation = with_label_sets(validation, settings, known)
    classes = earlier.choose_classes(
        lambda: _training_classes(train, settings) if train else validation.class_ids,
        partial(_classes_of_weights, validation.class_ids),
    )
    if train is None:
        return _for_evaluation(settings, validation, classes)
    classes = _named(classes, settings.labels_file, validation)
    if not settings.multi_label:
        train, validation = (
            labels.with_classes(split, [*classes], train.origin) for split in (train, validation)
        )
    if train.labels is not None:
        _log_summary(train, [*classes.values()])
    sizes = len(train), len(validation), len(classes)
    _log.info("%d training and %d validation images of %d classes", *sizes)
    return Data(
        train, validation, (*classes.values(),), record, labelled_test(settings, validation)
    )


def _log_summary(train: EncodedSplit, names: list[str]) -> None:
    assert train.labels is not None
    first, sets = train.labels[0], train.label_sets
    label = [names[each] for each in sets[first]] if sets else names[first]
    summary.log(
        train.origin,
        "multi-label image classification" if sets else "image classification",
        train.columns,
        dict(zip(names, train.class_counts().tolist(), strict=True)),
        (train.describe(train.numbers[0]), label),
    )


def _training_classes(train: EncodedSplit, settings: ResNetSettings) -> tuple[str, ...]:
    class_ids = train.class_ids
    if train.background_is_empty and settings.num_label_classes == len(class_ids) - 1:
        class_ids = class_ids[1:]
    if settings.num_label_classes not in (None, len(class_ids)):
        raise InputError(
            f"num_label_classes is {settings.num_label_classes}, "
            f"but {train.origin} has {len(class_ids)} classes"
        )
    if len(class_ids) < 2:
        raise InputError(f"{train.origin} has only one class")
    return class_ids


def _classes_of_weights(data_ids: tuple[str, ...], source: str) -> dict[str, str]:
    """The classes of a model on the hub, or of a tensorflow/models checkpoint for ImageNet."""
    if hub_files.is_hub_model(source):
        names = hub.label_names(source)
        by_name = set(data_ids) <= set(names) and len(set(names)) == len(names)
        return dict(zip(names if by_name else labels.numbered(len(names)), names, strict=True))
    old = old_checkpoints.find(source)
    bias = old_checkpoints.shapes(old).get("resnet_model/dense/bias") if old else None
    if bias == [len(labels.UNNAMED_IMAGENET)] and labels.BACKGROUND not in data_ids:
        return {class_id: class_id for class_id in labels.UNNAMED_IMAGENET}
    return {}


def _for_evaluation(settings: ResNetSettings, images: EncodedSplit, head: dict[str, str]) -> Data:
    """Matches the images' classes to those of the trained head."""
    path = settings.labels_file
    if labels.are_numbered(head) and not path:
        path = _synset_list_beside(settings.data_dir)
    classes = _named(head, path, images)
    if settings.use_synthetic_data:
        images = encoded.synthetic(len(images), (*classes,))
    elif labels.are_numbered(classes) and not labels.are_imagenets(images.class_ids):
        raise InputError(
            f"the weights do not say which output is class {images.class_ids[-1]!r}; give "
            "--labels_file, with a line for each output that starts with its class's folder name"
        )
    if not settings.multi_label:
        images = labels.with_classes(images, [*classes], settings.labels_file or "the trained head")
    if settings.class_ids:  # a run keeps its own ids and names, whatever matched the data to it
        return Data(None, replace(images, class_ids=settings.class_ids), settings.label_names)
    return Data(None, images, (*classes.values(),))


def _named(classes: dict[str, str], path: str | None, validation: EncodedSplit) -> dict[str, str]:
    """Applies a labels file: by position to classes that are only numbered, or else by id."""
    if not path:
        return classes
    listed = labels.read_labels_file(path, known={*classes, *validation.class_ids})
    by_what = _by_position if labels.are_numbered(classes) else _by_id
    named = by_what(classes, listed, path)
    has_no_ids = labels.are_numbered(classes) and labels.are_numbered(validation.class_ids)
    if has_no_ids and not labels.are_imagenets(named):  # the data could not be matched to its ids
        named = dict(zip(classes, named.values(), strict=True))
    shared = [name for name, count in Counter(named.values()).items() if count > 1]
    if shared and not labels.are_imagenets(named):  # which has two cranes
        _log.warning(
            "%s: the classes %s have one name, %r, so predictions will not tell them apart",
            *(path, some_of([each for each in named if named[each] == shared[0]]), shared[0]),
        )
    return named


def _by_position(classes: dict[str, str], listed: dict[str, str], path: str) -> dict[str, str]:
    count = len(classes) - (labels.BACKGROUND in classes)
    if len(listed) not in (count, len(classes)):
        if all(class_id in listed for class_id in classes if class_id != labels.BACKGROUND):
            return _by_id(classes, listed, path)
        raise InputError(
            f"{path}: its {len(listed)} lines do not cover the {count} classes one for one. It "
            f"needs a line for each output, in order, and no header. {labels.FILE_FORMAT}"
        )
    if len(listed) > count and (first := next(iter(listed))) != labels.BACKGROUND:
        _log.warning(
            "%s has one line too many, so the first, %r, names the background", path, first
        )
    background = [] if len(listed) == len(classes) else [(labels.BACKGROUND,) * 2]
    pairs = zip([*background, *listed.items()], classes.values(), strict=True)
    return {  # a line with only an id keeps the name that the weights came with
        class_id: old if name == class_id and not old.startswith("#") else name
        for (class_id, name), old in pairs
    }


def _by_id(classes: dict[str, str], listed: dict[str, str], path: str) -> dict[str, str]:
    extra = [class_id for class_id in listed if class_id not in classes]
    if unlisted := [each for each in classes if each not in listed and each != labels.BACKGROUND]:
        instead = f", and lists {some_of(extra)}, which the data lacks" if extra else ""
        raise InputError(
            f"{path}: has no line for {some_of(unlisted)}{instead}"
            f"{labels.spelling_hint(unlisted[0], extra)}. {labels.FILE_FORMAT}"
        )
    if extra:
        _log.warning("%s: ignoring the lines of %s, which are no classes", path, some_of(extra))
    return {class_id: listed.get(class_id, name) for class_id, name in classes.items()}


def _synset_list_beside(data_dir: str | None) -> str | None:
    for path in (files.join(data_dir, name) for name in _SYNSET_LISTS if data_dir):
        if files.exists(path):
            _log.info("Matching the classes to the outputs through %s", path)
            return path
    return None
