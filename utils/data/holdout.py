"""Sets a part of a dataset aside for evaluation, where its owner has made no such split.

A hash of each example decides whether it is held out, so renaming or reordering examples does not
change the split. Examples that look the same to the network stay together. A run records its
split, so that nothing it has trained on is ever evaluated.

Adding an example changes the split of at most one other.
"""

import array
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from official.utils import files
from official.utils.data import identity
from official.utils.data.packed import chunks
from official.utils.data.text import text_files
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

FRACTION = 0.2
RECORD = "assets/holdout.txt"
"""The file in a run folder with a line for each example: its key, and `train` or `eval`."""


@dataclass(frozen=True)
class Sides:
    """The keys of the examples on each side. They are arrays, since there may be millions."""

    trained: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def __len__(self) -> int:
        return len(self.trained) + len(self.held_out)

    @classmethod
    def read(cls, run_dir: str) -> "Sides":
        """The sides that a run has recorded. They are empty if it has no record."""
        path = files.join(run_dir, RECORD)
        keys = {"train": array.array("q"), "eval": array.array("q")}
        try:
            for _, line in text_files.lines(path, is_utf_8=True) if files.exists(path) else ():
                key, side = line.split()
                keys[side].append(int(key, 16))
        except (ValueError, KeyError, OverflowError):
            raise InputError(f"{path} is damaged: each line must be a key and a side") from None
        return cls(*(np.array(each, np.int64) for each in keys.values()))

    @classmethod
    def joined(cls, *parts: "Sides") -> "Sides":
        """Merges records. An example counts as trained on if any of them says so."""
        trained = np.unique(np.concatenate([each.trained for each in (cls(), *parts)]))
        held_out = np.concatenate([each.held_out for each in (cls(), *parts)])
        return cls(trained, np.setdiff1d(held_out, trained))


@dataclass(frozen=True)
class Division:
    is_held_out: np.ndarray
    """A truth value for each example."""
    sides: Sides

    @classmethod
    def of(cls, keys: np.ndarray, is_held_out: np.ndarray, earlier: Sides) -> "Division":
        own = Sides(np.unique(keys[~is_held_out]), np.unique(keys[is_held_out]))
        return cls(is_held_out, Sides.joined(earlier, own) if earlier else own)

    def to_files(self) -> dict[str, str]:
        """The record for the run folder, by its name."""
        sides = {"train": self.sides.trained, "eval": self.sides.held_out}
        lines = (f"{key:x} {side}\n" for side, keys in sides.items() for key in keys)
        return {RECORD: "".join(map("".join, chunks(lines)))}


def key_of(*content: object) -> int:
    """A hash of this content, as a number under 2**60."""
    return int(identity.digest(*content)[:15], 16)


def leaders(keys: np.ndarray, looks: np.ndarray, earlier: Sides) -> np.ndarray:
    """For each example, the key that decides its side, which all with the same `looks` share.

    That is the key of one that was trained on, or else held out, or else the least. An example in
    `earlier` keeps its own. Only `keys` are recorded, since `looks` depend on the network.
    """
    is_trained, is_held = np.isin(keys, earlier.trained), np.isin(keys, earlier.held_out)
    order = np.lexsort((keys, ~is_held, ~is_trained, looks))
    firsts = order[np.searchsorted(looks[order], looks)]
    return np.where(is_trained | is_held, keys, keys[firsts])


def divide(
    keys: np.ndarray,
    groups: Sequence[str],
    fraction: float,
    seed: int,
    earlier: Sides,
    from_every_group: bool = True,
) -> np.ndarray:
    """Marks `fraction` of each group, such as a class. Examples in `earlier` keep their side.

    Without `earlier`, one more example moves at most one other. With `from_every_group`, a group
    of two examples or more is on both sides.
    """
    names = {name: number for number, name in enumerate(sorted(set(groups)))}
    numbers = np.fromiter(map(names.get, groups), np.int32, len(keys))
    distinct, place = np.unique(keys, return_inverse=True)
    group_of = np.full(len(distinct), len(names), np.int32)
    np.minimum.at(group_of, place, numbers)
    if mixed := np.count_nonzero(group_of[place] != numbers):
        _log.warning("%d examples are copies of others that have another label", mixed)
    is_held = np.isin(distinct, earlier.held_out)
    is_new = ~(is_held | np.isin(distinct, earlier.trained))
    ends = np.cumsum(np.bincount(group_of, minlength=len(names)))
    for name, own in zip(names, np.split(np.argsort(group_of), ends)[:-1], strict=True):
        share = int(fraction * len(own) + key_of(seed, name) / 2**60)  # rounded at random
        if from_every_group and fraction:
            share = min(max(share, 1), len(own) - 1)
        if (lacking := share - np.count_nonzero(is_held[own])) > 0:
            new = own[is_new[own]]
            lots = np.fromiter((key_of(seed, int(key)) for key in distinct[new]), np.int64)
            is_held[new[np.argsort(lots)[:lacking]]] = True
    return is_held[place]
