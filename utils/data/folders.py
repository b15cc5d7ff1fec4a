"""Images in folders: one for each class, or unlabelled."""

import logging
import os
import unicodedata

import numpy as np
import tensorflow as tf

from official.utils import files
from official.utils.data import encoded
from official.utils.data.encoded import Encoded, EncodedSplit
from official.utils.errors import InputError
from official.utils.stored_records import RUN_RECORD, is_run_folder

_log = logging.getLogger(__name__)

_READABLE = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".webp")
# Images too, so they are reported as unreadable rather than passed over as stray files.
_UNSUPPORTED = (".tif", ".tiff", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".ppm", ".pgm")


def find_split(data_dir: str, is_training: bool) -> str | None:
    """`train`, or `val` or `validation`, in any case."""
    names = ("train",) if is_training else ("val", "validation")
    paths = [
        files.join(data_dir, each) for each in files.list_dir(data_dir) if each.lower() in names
    ]
    if len(paths) > 1:
        raise InputError(f"both {paths[0]} and {paths[1]} exist; keep one of them")
    return paths[0] if paths else None


def images_by_class(folder: str) -> dict[str, list[str]]:
    """The classes are the subfolders that hold images, at any depth. Both come sorted."""
    by_class: dict[str, list[str]] = {}
    stray = []
    for name in filter(_is_visible, files.list_dir(folder)):
        path = files.join(folder, name)
        if not files.is_dir(path):
            if _is_image(name):
                raise InputError(f"{path}: is in no class's folder")
            stray.append(path)
            continue
        for each in _visible_files(path):
            # macOS writes an accent as a character of its own, and other systems do not.
            class_id = unicodedata.normalize("NFC", name)
            (by_class.setdefault(class_id, []) if _is_image(each) else stray).append(each)
    if stray:
        _log.info("Passing over %d files that are no images, such as %s", len(stray), stray[0])
    return {class_id: sorted(by_class[class_id]) for class_id in sorted(by_class)}


def read_split(folder: str) -> EncodedSplit:
    by_class = images_by_class(folder)
    if not by_class:
        raise InputError(f"{folder}: holds no folders of images")
    return _split_of(folder, by_class)


def read_unlabelled(folder: str) -> EncodedSplit | None:
    """All images in the folder, at any depth, as one class. None if there are none.

    Those that runs have written into their own folders are left out.
    """
    found = _visible_files(folder)
    folders = {os.path.dirname(path) for path in found if path.endswith(RUN_RECORD)}
    runs = tuple(files.join(folder, "") for folder in folders if is_run_folder(folder))
    paths = sorted(path for path in found if _is_image(path) and not path.startswith(runs))
    return _split_of(folder, {"": paths}) if paths else None


def _split_of(folder: str, by_class: dict[str, list[str]]) -> EncodedSplit:
    class_ids, sizes = tuple(by_class), [len(paths) for paths in by_class.values()]
    paths = [path for own in by_class.values() for path in own]
    path_table = tf.constant(paths)
    labels = tf.constant(np.repeat(np.arange(len(sizes)), sizes), tf.int64)

    def read(number: tf.Tensor) -> Encoded:
        content = tf.io.read_file(tf.gather(path_table, number))
        return Encoded(content, tf.gather(labels, number), encoded.no_boxes())

    return EncodedSplit(
        folder,
        np.arange(len(paths)),
        read,
        paths.__getitem__,
        class_ids,
        encoded.fingerprint(paths),
    )


def _visible_files(folder: str) -> list[str]:
    """Only a name that is no image's is asked about, since there may be millions of images."""
    found: list[str] = []
    for name in filter(_is_visible, files.list_dir(folder)):
        path = files.join(folder, name)
        found += _visible_files(path) if not _is_image(name) and files.is_dir(path) else [path]
    return found


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir"))


def _is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _READABLE + _UNSUPPORTED
