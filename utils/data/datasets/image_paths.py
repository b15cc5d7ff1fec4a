"""Finds the files that a table of images names, wherever they lie below its folder."""

import itertools
import os
import unicodedata
from collections.abc import Collection

from official.utils import files
from official.utils.data import split_names
from official.utils.data.datasets import folders
from official.utils.errors import InputError


def locate(table: str, names: Collection[str], image_dir: str | None) -> dict[str, str]:
    """The path of each name that has one. A name may lack its extension and its first folders."""
    root = image_dir or os.path.dirname(table)
    stem = os.path.basename(table).partition(".")[0]
    usual = [os.path.join(root, each, "") for each in ("", stem, "images")]
    for start, end in itertools.product(usual, ("", ".jpg", ".jpeg", ".png")):
        paths = [_joined(start, name + end) for name in names]
        if all(files.ask_each(_is_file, paths)):  # which saves a search
            return dict(zip(names, paths, strict=True))
    found = _search(root, names)
    if not (unclear := [name for name, paths in found.items() if len(paths) > 1]):
        return {name: paths[0] for name, paths in found.items() if paths}
    split = split_names.split_of(stem) or "train"
    named = (
        name for name in folders.subfolders(root or ".") if split_names.split_of(name) == split
    )
    for starts in [*zip(usual), tuple(os.path.join(root, name, "") for name in named)]:
        inside = {name: [p for p in paths if p.startswith(starts)] for name, paths in found.items()}
        if all(len(inside[name]) == 1 for name in unclear):
            return {name: paths[0] for name, paths in inside.items() if paths}
    first, second, *_ = found[unclear[0]]
    raise InputError(
        f"{table}: {unclear[0]!r} may be {first} or {second}. Name the folder of the images with "
        "--image_dir"
    )


def _search(root: str, names: Collection[str]) -> dict[str, list[str]]:
    """For each name, the files below `root` whose paths end in as much of it as any does.

    A name that is a path from `root` needs no search. One from the working directory comes next
    after a file that has all of it.
    """
    by_tail: dict[str, list[str]] = {tail: [] for name in names for tail in _tails(name)}
    for path in folders.files_in(root or "."):
        path = path if root else path.removeprefix("./")
        bare = [os.path.splitext(path)[0]] if folders.is_image(path) else []
        for tail in filter(by_tail.__contains__, itertools.chain(*map(_tails, [path, *bare]))):
            by_tail[tail].append(path)
    found, dropped = {}, {}
    for name in names:
        tails = _tails(name)
        tail = next(filter(by_tail.get, tails), "")
        places = [_joined(root, name), *([] if tail == tails[0] else [name])]
        exact = next(filter(_is_file, places), None)
        found[name] = [exact] if exact else _one_in_each_folder(by_tail.get(tail, []), name)
        dropped[name] = "" if exact else tails[0].removesuffix(tail)
    # Where cat/1.jpg is found, a missing cat/2.jpg must not be taken for dog/2.jpg.
    starts = {dropped[name] for name in names if found[name]}
    for name, own in dropped.items():
        if any(own[:end] in starts for end in range(len(own))):
            found[name] = []
    return found


def _one_in_each_folder(paths: list[str], name: str) -> list[str]:
    """Of the files that fit in one folder, keeps the exact name, or else the likeliest format."""
    by_folder: dict[str, str] = {}
    for path in sorted(paths, key=lambda p: (not p.endswith(name), folders.rank_of_extension(p))):
        by_folder.setdefault(os.path.dirname(path), path)
    return list(by_folder.values())


def _tails(path: str) -> list[str]:
    """The path, and what is left without each of its first folders, in one spelling."""
    stem, extension = os.path.splitext(unicodedata.normalize("NFC", path))
    parts = (stem + (extension.lower() if folders.is_image(path) else extension)).split("/")
    parts = [part for part in parts if part not in ("", ".")] or [""]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _joined(folder: str, name: str) -> str:
    return name if "://" in name else os.path.join(folder, name)


def _is_file(path: str) -> bool:
    return files.exists(path) and (folders.is_image(path) or not files.is_dir(path))
