"""Finds images in folders: a folder for each class, or one folder of unlabelled images."""

import logging
import os
import unicodedata
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from official.utils import files
from official.utils.data import identity, split_names
from official.utils.data.images import encoded, labels
from official.utils.data.images.encoded import Encoded, EncodedSplit, some_of
from official.utils.errors import InputError
from official.utils.run_record import RUN_RECORD, is_run_folder

_log = logging.getLogger(__name__)

# Some cannot be read. They are listed so that they are reported, not ignored as stray files.
_EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".jpe", ".jfif", ".gif", ".bmp", ".webp", ".tif", ".tiff"),
    *(".heic", ".heif", ".avif", ".jp2", ".jxl", ".ppm", ".pgm"),
)
_TOOL_FOLDERS = ("__MACOSX", "@eaDir", ".ipynb_checkpoints", ".git", ".Trash", ".thumbnails")


def find_split(data_dir: str, split: str) -> str | None:
    """The folder of the train, validation or test split.

    A name that a class may have too, such as `dev`, counts only in the company of other splits.
    """
    names = subfolders(data_dir)
    found = {each: split_names.find(data_dir, names, each) for each in split_names.WORDS}
    if (path := found[split]) is None:
        return None
    name, count = os.path.basename(path).lower(), sum(map(bool, found.values()))
    is_sure = name in ("train", "val", "validation")
    is_sure |= name in ("valid", "test") and not is_flat(path)
    return path if is_sure or count == len(names) or (found["train"] and count > 1) else None


def evaluation_folder(data_dir: str) -> str | None:
    """The folder of the validation split, or else that of the test split if it has classes."""
    test = find_split(data_dir, "test")
    return find_split(data_dir, "validation") or (None if not test or is_flat(test) else test)


def subfolders(folder: str) -> list[str]:
    """Returns the names of the visible folders in a folder."""
    names = (name for name in files.list_dir(folder) if _is_visible(name) and not is_image(name))
    return [name for name in names if files.is_dir(files.join(folder, name))]


def files_in(folder: str) -> list[str]:
    """Returns the paths of the visible files in a folder, at any depth."""
    return [path for _, _, paths in _walk(folder) for path in paths]


def images_in(folder: str) -> list[str]:
    """Returns the sorted paths of the images in a folder, at any depth."""
    return sorted(filter(is_image, files_in(folder)))


def is_flat(folder: str) -> bool:
    """Whether the folder holds images and no folder."""
    names = filter(_is_visible, files.list_dir(folder))
    return any(map(is_image, names)) and not subfolders(folder)


def images_by_class(folder: str) -> dict[str, list[str]]:
    """Returns the images at any depth of each subfolder, by its name. Both are sorted."""
    by_class: dict[str, list[str]] = {}
    stray, owners = [], dict[str, str]()
    for name in files.list_dir(folder):
        path = files.join(folder, name)
        if not _is_visible(name):
            if not name.startswith(_TOOL_FOLDERS) and any(map(is_image, files.list_dir(path))):
                _log.warning("%s has images but is hidden, so it is left out; rename it", path)
            continue
        if not files.is_dir(path):
            if is_image(name):
                raise InputError(f"{path}: this image is not in a class's folder")
            if os.path.islink(path) and not os.path.exists(path):
                _log.warning("%s is a broken link, so it is left out", path)
            stray.append(path)
            continue
        # macOS writes an accent as a character of its own, and other systems do not.
        class_id, found = unicodedata.normalize("NFC", files.readable(name)), []
        for real, inner, paths in _walk(path, (_real_path(folder),)):
            owner = owners.setdefault(real, inner)
            if not f"{owner}/".startswith(f"{path}/"):
                raise InputError(
                    f"{inner} and {owner} are one folder, so its images would be in two classes; "
                    "remove the link"
                )
            found += paths
        stray += [each for each in found if not is_image(each)]
        if images := list(filter(is_image, found)):
            by_class.setdefault(class_id, []).extend(images)
        elif found:
            _log.warning(
                "Class %r is left out: no file in it, such as %s, has an image's extension",
                *(class_id, found[0]),
            )
        else:
            _log.warning("Class %r is left out: %s is empty", class_id, path)
    if stray:
        first = files.readable(stray[0])
        _log.info("Ignoring %d files that are not images, such as %s", len(stray), first)
    return {class_id: sorted(by_class[class_id]) for class_id in sorted(by_class)}


def read_split(folder: str) -> EncodedSplit:
    by_class = images_by_class(folder)
    if not by_class:
        raise InputError(f"{folder}: holds no folders of images")
    for alike in labels.lookalikes(by_class):
        _log.warning(
            "%s: the folders %s are separate classes, though their names look alike. "
            "Merge them unless that is meant",
            *(folder, some_of(alike)),
        )
    for class_id in filter(labels.looks_missing, by_class):
        _log.warning(
            "%s: the folder %r is a class, though its name suggests images that have no label. "
            "Move it away unless that is meant",
            *(folder, class_id),
        )
    return split_of(folder, by_class)


def read_unlabelled(folder: str) -> EncodedSplit | None:
    """Returns all images in a folder, at any depth, as one class, or None if there are none.

    Images inside run folders, such as a GAN's samples, are left out.
    """
    found = files_in(folder)
    folders = {os.path.dirname(path) for path in found if path.endswith(RUN_RECORD)}
    runs = tuple(files.join(folder, "") for folder in folders if is_run_folder(folder))
    paths = sorted(path for path in found if is_image(path) and not path.startswith(runs))
    return split_of(folder, {"": paths}) if paths else None


def split_of(folder: str, by_class: dict[str, list[str]]) -> EncodedSplit:
    """Returns the split that has these paths for each class. Messages call it `folder`."""
    class_ids, sizes = tuple(by_class), [len(paths) for paths in by_class.values()]
    paths = [path for own in by_class.values() for path in own]
    path_table = tf.constant([*map(os.fsencode, paths)])
    label_table = tf.constant(np.repeat(np.arange(len(sizes)), sizes), tf.int64)

    def read(number: tf.Tensor) -> Encoded:
        content = tf.io.read_file(tf.gather(path_table, number))
        return Encoded(content, tf.gather(label_table, number), encoded.no_boxes())

    return EncodedSplit(
        folder,
        np.arange(len(paths)),
        read,
        lambda number: files.readable(paths[number]),
        class_ids,
        f"{identity.files_key(paths)}{sizes}",  # the same paths may have other labels in a table
    )


def _walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[tuple[str, str, list[str]]]:
    """Yields the real path, the path and the visible files of each folder, following links.

    `above` are the real paths of the folders that led here.
    """
    real = _real_path(folder)
    if any(each.startswith(real) for each in above):
        raise InputError(f"{folder}: this link leads back to {real}, in a loop; remove it")
    found = []
    for name in filter(_is_visible, files.list_dir(folder)):
        path = files.join(folder, name)
        # The name is tested first, since is_dir would be slow on millions of images.
        if not is_image(name) and files.is_dir(path):
            yield from _walk(path, (*above, real))
        else:
            found.append(path)
    yield real, folder, found


def _real_path(folder: str) -> str:
    """Returns the path with its links resolved, and with a slash at the end."""
    real = folder if files.is_remote(folder) else os.path.realpath(folder.removeprefix("file://"))
    return real.rstrip("/") + "/"


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir"))


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _EXTENSIONS


def rank_of_extension(name: str) -> int:
    """Orders the files that share a stem: a photo comes before its mask, which is often a PNG."""
    return _EXTENSIONS.index(os.path.splitext(name)[1].lower()) if is_image(name) else -1
