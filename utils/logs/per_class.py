"""A classifier's results for each class, its confusions and its worst mistakes, as files.

A run warns if its accuracy is under that of always answering the commonest class, if its
cross-entropy is over that of equal shares, or if it gets none of a class's five or more examples
right.
"""

import base64
import io
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from official.utils import files
from official.utils.data import tables
from official.utils.data.images.encoded import some_of
from official.utils.training.classification import ClassCounts

_log = logging.getLogger(__name__)

TABLE, DETAILS = "per_class.csv", "per_class.json"
MISTAKES = 24
_THUMBNAIL, _TEXT_LENGTH = 160, 400
_MIN_PROBABILITIES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)

Records = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Classes:
    """What a run needs to write its results for each class."""

    names: Sequence[str]
    """In the order of the outputs. A model that predicts a number has none."""
    example: Callable[[int], tuple[str, np.ndarray | str]] | None = None
    """From a place in the evaluation set to where that example is, and its pixels or its text."""


def subject(data: object, evaluation: Mapping[str, Any]) -> dict[str, Any]:
    """What results are about: the data, how much of it, and the weights' step."""
    return {"data": str(data)} | {key: evaluation[key] for key in ("global_step", "eval_examples")}


def outputs(classes: Classes, records: Records, about: Mapping[str, Any]) -> dict[str, str]:
    """The two files, by name, from the `records` of an evaluation and its `subject`."""
    labels, guesses, names = records["label"], records["guess"], classes.names
    counts = ClassCounts.of(labels, guesses, len(names)) if names else None
    has_one_class = bool(names) and labels.ndim == 1
    pairs = Counter(zip(labels.tolist(), guesses.tolist(), strict=True) if has_one_class else ())
    wrong = np.flatnonzero((labels != guesses).reshape(len(labels), -1).any(1))
    worst = wrong[np.argsort(-records["loss"][wrong], kind="stable")[:MISTAKES]]
    mistakes = [_mistake(classes, records, row) for row in worst]
    curve = _coverage(records["probability"], labels == guesses) if "probability" in records else []
    return to_files(names, counts, pairs, mistakes, {**about, "coverage": curve})


def _coverage(probabilities: np.ndarray, is_right: np.ndarray) -> list[dict[str, float]]:
    """For some values of --min_probability, the share that keeps its label, and its accuracy."""
    return [
        {"min_probability": least, "coverage": kept.mean(), "accuracy": is_right[kept].mean()}
        for least in _MIN_PROBABILITIES
        if (kept := probabilities >= least).any()
    ]


def to_files(
    names: Sequence[str],
    counts: ClassCounts | None,
    pairs: Mapping[tuple[int, int], int],
    mistakes: Sequence[Mapping[str, Any]],
    about: Mapping[str, Any],
) -> dict[str, str]:
    """The two files, by name. `pairs` counts how often each label met each guess."""
    rows: list[dict[str, Any]] = [{"label": name} for name in names]
    for key, values in (counts.scores() | {"count": counts.labels} if counts else {}).items():
        for row, value in zip(rows, values.tolist(), strict=True):
            row[key] = None if math.isnan(value) else round(value, 6)
    confusion = [[*pair, count] for pair, count in sorted(pairs.items())]
    details = {**about, "classes": rows, "confusion": confusion, "mistakes": mistakes}
    table = {TABLE: tables.to_csv([rows[0], *(row.values() for row in rows)])} if rows else {}
    return table | {DETAILS: files.to_json(details, is_record=True) + "\n"}


def is_about(path: str, about: Mapping[str, Any]) -> bool:
    """Whether the file of details exists, and has this `subject`."""
    return files.exists(path) and about.items() <= files.read_json(path).items()


def warn_if_poor(names: Sequence[str], records: Records) -> None:
    """Says so if guessing would do better, or if the model never finds some classes."""
    labels, guesses = records["label"], records["guess"]
    if labels.ndim == 2 or not names:
        return
    counts, accuracy = np.bincount(labels), np.mean(labels == guesses)
    loss, of_guessing = records["loss"].mean(), math.log(len(names))
    advice = "Try a lower learning rate or a longer run, and see `python -m official report`"
    commonest, share = names[int(counts.argmax())], counts.max() / len(labels)
    if accuracy < share and np.count_nonzero(counts) > 1:
        _log.warning(
            "the model is worse than guessing: its accuracy is %.1f%%, and always answering %r "
            "gives %.1f%%. %s",
            *(100 * accuracy, commonest, 100 * share, advice),
        )
    elif loss > of_guessing * 1.001:
        _log.warning(
            "the model's probabilities are worse than guessing: its cross-entropy is %.2f, and "
            "equal shares give %.2f. %s",
            *(loss, of_guessing, advice),
        )
    if missed := sorted({*np.flatnonzero(counts >= 5)} - {*labels[labels == guesses]}):
        _log.warning(
            "the model gets no example right of %s", some_of([names[int(n)] for n in missed])
        )


def _mistake(classes: Classes, records: Records, row: int) -> dict[str, Any]:
    def named(value: np.ndarray) -> str:
        if value.ndim:
            return ", ".join(classes.names[n] for n in np.flatnonzero(value).tolist()) or "nothing"
        return classes.names[int(value)] if classes.names else f"{value:.4g}"

    number = int(records["example"][row])
    place, content = classes.example(number) if classes.example else ("", "")
    found: dict[str, Any] = {key: named(records[key][row]) for key in ("label", "guess")}
    found |= {key: float(records[key][row]) for key in ("probability", "loss") if key in records}
    shown = {"text": content[:_TEXT_LENGTH]} if isinstance(content, str) else _thumbnail(content)
    return {"input": place or f"example {number + 1}"} | found | shown


def _thumbnail(pixels: np.ndarray) -> dict[str, str]:
    """Grey values are stretched, since some datasets use only the lowest."""
    if pixels.shape[-1] == 1:
        pixels = (pixels[..., 0] * (255 / max(1, pixels.max()))).astype(np.uint8)
    image, content = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(content, "JPEG", quality=85)
    return {"jpeg": base64.b64encode(content.getvalue()).decode()}
