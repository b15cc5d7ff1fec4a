"""Sets a part of a dataset aside for evaluation, where its owner has made no such split.

An example's side follows from its content, so names and order do not matter, and copies stay
together. A run records the sides, so that nothing it has trained on is ever evaluated.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from official.utils import files
from official.utils.data import identity
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

FRACTION = 0.2
RECORD = "assets/holdout.txt"
"""The file in a run folder with a line for each example: its key, and `train` or `eval`."""

Sides = Mapping[int, bool]
"""Whether an example is held out, by the key of its content."""


@dataclass(frozen=True)
class Division:
    is_held_out: np.ndarray
    """A truth value for each example."""
    sides: Sides

    def to_files(self) -> dict[str, str]:
        """The record for the run folder, by its name."""
        lines = (f"{key:x} {'eval' if held else 'train'}\n" for key, held in self.sides.items())
        return {RECORD: "".join(sorted(lines))}


def key_of(*content: object) -> int:
    """A number under 2**60 that stands for this content."""
    return int(identity.digest(*content)[:15], 16)


def recorded(resumed: str | None, *sources: str | None) -> Sides:
    """The sides in the run folder that is resumed, or else in those that it takes weights from.

    An example is for training if any of those has trained on it.
    """
    if resumed and (own := _read(resumed)):
        return own
    sides: dict[int, bool] = {}
    for folder in filter(None, sources):
        sides |= {key: held and sides.get(key, True) for key, held in _read(folder).items()}
    return sides


def warn_if_unrecorded(source: str | None, its_classes: Iterable[str], ours: Iterable[str]) -> None:
    """A run for the same classes may have had the same examples, in a ready-made split."""
    if source and {*its_classes} & {*ours} and not files.exists(files.join(source, RECORD)):
        _log.warning(
            "%s has no record of the examples that it trained on. If it had some of those that "
            "are held out here, the score will be too high",
            source,
        )


def _read(folder: str) -> Sides:
    if not files.exists(path := files.join(folder, RECORD)):
        return {}
    try:
        return {int(key, 16): side == "eval" for key, side in map(str.split, files.lines(path))}
    except ValueError:
        raise InputError(f"{path} is damaged: a line is a key and a side") from None


def divide(
    keys: Sequence[int],
    groups: Sequence[str],
    fraction: float,
    seed: int,
    earlier: Sides,
    *,
    from_every_group: bool = True,
) -> Division:
    """Holds out `fraction` of each group, such as a class. Examples in `earlier` keep their side.

    Without `earlier`, one more example moves at most one other. With `from_every_group`, a group
    of two examples or more is on both sides.
    """
    group_of: dict[int, str] = {}
    for key, group in zip(keys, groups, strict=True):
        group_of[key] = min(group, group_of.get(key, group))
    if mixed := sum(group_of[key] != group for key, group in zip(keys, groups, strict=True)):
        _log.warning("%d examples are copies of others that have another label", mixed)
    members: dict[str, list[int]] = {}
    for key, group in group_of.items():
        members.setdefault(group, []).append(key)
    sides = dict(earlier)
    for group, own in members.items():
        share = int(fraction * len(own) + key_of(seed, group) / 2**60)  # rounded at random
        if from_every_group and fraction:
            share = min(max(share, 1), len(own) - 1)
        lacking = share - sum(earlier.get(key, False) for key in own)
        new = sorted((key for key in own if key not in earlier), key=lambda key: key_of(seed, key))
        sides |= {key: rank < lacking for rank, key in enumerate(new)}
    return Division(np.array([sides[key] for key in keys], bool), sides)


def unseen(keys: Sequence[int], earlier: Sides) -> Division:
    """Holds out every example that the run of `earlier` has not trained on."""
    return Division(np.array([earlier.get(key, True) for key in keys], bool), earlier)
