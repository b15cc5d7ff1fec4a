"""File access through tf.io.gfile, so that a path may be a URL that TensorFlow supports."""

import dataclasses
import io
import json
import math
import os
import platform
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from official.utils.errors import InputError, StorageError, first_line

join = tf.io.gfile.join

PathLike = str | os.PathLike[str]
TEMPORARY = re.compile(r"\..*@(?P<host>.*)-(?P<process>\d+)-[0-9a-f]{8}\.tmp")
"""The name of a file or a folder that is still being written, or whose writer was killed."""
_CREDENTIALS = re.compile(
    r"(?<=://)(?:[^/]+@|[^/:]+:(?!\d*/)[^@]*@)"  # The password may have a slash, as AWS's keys do.
    r"|([?&][\w.-]{0,40}(?i:sig|token|key|secret|passw|credential|auth)[\w.-]{0,40}=)[^&'\",]*"
)
_REQUESTS_AT_ONCE = 128


@contextmanager
def as_input_error(message: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns an error of these kinds into an InputError that gives `message` and then the cause."""
    try:
        yield
    except kinds as error:
        raise InputError(f"{message}: {first_line(error)}") from None


def require_known_scheme(path: str) -> None:
    """Refuses a URL for which TensorFlow has no file system, such as s3:// without a plugin."""
    url = re.match(r"([a-zA-Z][a-zA-Z0-9.]*)://", path)
    if url and url[1] not in tf.io.gfile.get_registered_schemes():
        raise InputError(
            f"{path}: this TensorFlow cannot open {url[0]} paths. Mount the storage or copy the "
            "files, and give a local path"
        )


@contextmanager
def _reading(path: str) -> Iterator[None]:
    require_known_scheme(os.fsdecode(path))
    try:
        yield
    except tf.errors.NotFoundError:
        raise InputError(f"{path}: no such file") from None
    except tf.errors.OpError as error:
        raise InputError(f"{path}: cannot be read: {first_line(error)}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeError:  # from TensorFlow, about a path or about its own message
        raise InputError(f"{readable(path)}: cannot be read") from None


def readable(path: str) -> str:
    """The path as text that can be written anywhere, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def exists(path: str) -> bool:
    with _reading(path):
        return bool(tf.io.gfile.exists(os.fsencode(path)))


def is_dir(path: str) -> bool:
    return exists(path) and bool(tf.io.gfile.isdir(os.fsencode(path)))


def list_dir(folder: str) -> list[str]:
    """Returns the sorted names in a folder, or an empty list if there is no such folder."""
    if not is_dir(folder):
        return []
    with _reading(folder):
        # TensorFlow cannot list a folder in which one name is not UTF-8.
        names = os.listdir(folder) if os.path.isdir(folder) else tf.io.gfile.listdir(folder)
        return sorted(name.rstrip("/") for name in names)


def expand(patterns: Iterable[str]) -> list[str]:
    """Returns the files that each pattern matches, sorted. A pattern with no match is an error."""
    paths = []
    for pattern in patterns:
        with _reading(pattern):
            found = [pattern] if exists(pattern) else sorted(tf.io.gfile.glob(pattern))
        if not (found := [each for each in found if not is_dir(each)]):
            raise InputError(f"{pattern}: no such file")
        paths += found
    return list(dict.fromkeys(paths))


def remove(path: str) -> None:
    """Removes a file or a folder, if it is there."""
    if is_dir(path):
        tf.io.gfile.rmtree(path)
    elif exists(path):
        tf.io.gfile.remove(path)


def read_bytes(path: str, *, limit: int = 2**30) -> bytes:
    """Returns the whole file. A file of more than `limit` bytes is an error."""
    size_of(path, limit=limit)
    with _reading(path), tf.io.gfile.GFile(os.fsencode(path), "rb") as file:
        return bytes(file.read())


def is_remote(path: str) -> bool:
    """Whether the path is a URL of object storage or the like, where each request is costly."""
    return "://" in path and not path.startswith("file://")


def ask_each(question: Callable[[str], Any], paths: Sequence[str]) -> Iterator[Any]:
    """Yields `question(path)` for each path in order. Remote storage gets many requests at once."""
    if not any(map(is_remote, paths)):
        yield from map(question, paths)
        return
    queued = 32 * _REQUESTS_AT_ONCE  # a million waiting requests would take gigabytes
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        for start in range(0, len(paths), queued):
            yield from pool.map(question, paths[start : start + queued])


def without_credentials(text: str) -> str:
    """Removes the user, the password and any secret query value from each URL in a text."""
    return re.sub(r"://\S+", lambda url: _CREDENTIALS.sub(r"\1", url[0]), text)


def size_of(path: str, *, limit: float = math.inf) -> int:
    """Returns the size of a file in bytes. A size over `limit` is an error."""
    with _reading(path):
        size = int(tf.io.gfile.stat(os.fsencode(path)).length)
    if size > limit:
        raise InputError(f"{path}: {size:,} bytes is over the limit of {limit:,}")
    return size


def version_of(path: str) -> tuple[int, ...]:
    """Returns a file's size and times, which change when it is written, or () if it is missing."""
    try:
        if is_remote(path):
            remote = tf.io.gfile.stat(path)
            return remote.length, remote.mtime_nsec
        local = os.stat(path.removeprefix("file://"))
        return local.st_size, local.st_mtime_ns, local.st_ctime_ns
    except (OSError, tf.errors.OpError):
        return ()


def read_range(path: str, start: int, count: int) -> bytes:
    """Returns `count` bytes from offset `start`, or fewer if the file ends first."""
    with _reading(path), tf.io.gfile.GFile(path, "rb") as file:
        file.seek(start)
        return bytes(file.read(count))


def read_text(path: str, *, limit: int = 2**30) -> str:
    """Returns a whole UTF-8 file, with no byte order mark and with every line ending as LF."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, limit=limit)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise InputError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None


def read_json(path: str, *, limit: int = 2**30) -> Any:
    content = read_bytes(path, limit=limit)
    with as_input_error(f"{path}: not valid JSON", ValueError, RecursionError):
        return json.loads(content)


@contextmanager
def writing(path: str) -> Iterator[None]:
    """Turns a full disk, a missing permission and the like into a StorageError about `path`."""
    require_known_scheme(os.fsdecode(path))
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        raise StorageError(f"cannot write {path}: {first_line(error)}") from error


@contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a temporary path for a file or a folder, and then renames it to `path`.

    So `path` is never half written, whatever fails and whoever else writes it.
    """
    temporary, earlier = _temporary_for(path), _temporary_for(path)
    with writing(path):
        try:
            yield temporary
            if os.path.exists(path):
                shutil.copymode(path, temporary)
            if os.path.isdir(path) and os.path.isdir(temporary):  # no rename replaces a full folder
                os.rename(path, earlier)
            tf.io.gfile.rename(temporary, path, overwrite=True)
        finally:
            remove(temporary)
        if os.path.isdir(earlier):
            remove(earlier)


def _temporary_for(path: str) -> str:
    folder, name = os.path.split(path)
    return join(folder, f".{name:.32}@{platform.node()}-{os.getpid()}-{secrets.token_hex(4)}.tmp")


def write_atomically(path: str, content: str | bytes) -> None:
    with replacing(path) as temporary, tf.io.gfile.GFile(temporary, "wb") as file:
        file.write(content)


def write_with_folders(path: str, content: str | bytes) -> None:
    with writing(path):
        tf.io.gfile.makedirs(os.path.dirname(path) or ".")
    write_atomically(path, content)


def append(path: str, text: str) -> None:
    with writing(path), tf.io.gfile.GFile(path, "a") as file:
        file.write(text)
        file.flush()


def write_json(path: str, value: Any) -> None:
    """Writes a record, such as a run's settings. Its URLs lose their credentials."""
    write_atomically(path, to_json(value, indent=2, is_record=True) + "\n")


def to_json(value: Any, *, indent: int | None = None, is_record: bool = False) -> str:
    """Returns strict JSON, in which a number that is not finite becomes null.

    The URLs in a record lose their credentials.
    """

    def strict(item: Any) -> Any:
        if dataclasses.is_dataclass(item):
            item = vars(item)
        if isinstance(item, dict):
            return {key: strict(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [strict(inner) for inner in item]
        if is_record and isinstance(item, str):
            return without_credentials(item)
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent)
