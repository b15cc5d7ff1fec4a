"""File access through tf.io.gfile, so that a path may be a URL that TensorFlow supports."""

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from official.utils.errors import InputError, StorageError, first_line

join = tf.io.gfile.join

PathLike = str | os.PathLike[str]
TEMPORARY_SUFFIX = ".tmp"
MAX_LINE_BYTES = 2**24
_CHUNK_BYTES = 2**17  # as separate short lines, a chunk takes several times its size


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.NotFoundError:
        raise InputError(f"{path}: no such file") from None
    except tf.errors.OpError as error:
        raise InputError(f"{path}: cannot be read: {first_line(error)}") from None
    except UnicodeError as error:
        raise InputError(f"{path}: a name in it is not UTF-8: {error.args[1]!r}") from None


def exists(path: str) -> bool:
    with _reading(path):
        return bool(tf.io.gfile.exists(path))


def is_dir(path: str) -> bool:
    return exists(path) and bool(tf.io.gfile.isdir(path))


def list_dir(folder: str) -> list[str]:
    """Sorted entry names; none if there is no such folder."""
    if not is_dir(folder):
        return []
    with _reading(folder):
        return sorted(name.rstrip("/") for name in tf.io.gfile.listdir(folder))


def expand(patterns: Iterable[str]) -> list[str]:
    """The files that each pattern matches, sorted. It must match some."""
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
    """The whole file, which may hold `limit` bytes at most."""
    with _reading(path):
        size = tf.io.gfile.stat(path).length
        if size > limit:
            raise InputError(f"{path}: {size:,} bytes is over the limit of {limit:,}")
        with tf.io.gfile.GFile(path, "rb") as file:
            return bytes(file.read())


def is_remote(path: str) -> bool:
    """Whether the path is a URL of object storage or the like, where each request is costly."""
    return "://" in path and not path.startswith("file://")


def size_of(path: str) -> int:
    with _reading(path):
        return int(tf.io.gfile.stat(path).length)


def version_of(path: str) -> tuple[int, ...]:
    """Numbers that change whenever the file is written. A missing file has none."""
    try:
        if is_remote(path):
            remote = tf.io.gfile.stat(path)
            return remote.length, remote.mtime_nsec
        local = os.stat(path.removeprefix("file://"))
        return local.st_size, local.st_mtime_ns, local.st_ctime_ns
    except (OSError, tf.errors.OpError):
        return ()


def read_range(path: str, start: int, count: int) -> bytes:
    """`count` bytes from `start` on, or fewer where the file ends."""
    with _reading(path), tf.io.gfile.GFile(path, "rb") as file:
        file.seek(start)
        return bytes(file.read(count))


def read_text(path: str, *, limit: int = 2**30) -> str:
    """UTF-8, without its byte order mark, and with every line ending turned into a line feed."""
    return _decode(read_bytes(path, limit=limit), path).replace("\r\n", "\n").replace("\r", "\n")


def lines(path: str) -> Iterator[str]:
    """Those of a UTF-8 file of any size, without their endings."""
    with _reading(path), tf.io.gfile.GFile(path, "rb") as file:
        number, rest = 1, b""
        while chunk := file.read(_CHUNK_BYTES):  # GFile.readline would delete each \r
            *whole, rest = (rest + chunk).splitlines(keepends=True)
            for line in whole:
                yield _decode(line, path, number).rstrip("\r\n")
                number += 1
            if len(rest) > MAX_LINE_BYTES:
                raise InputError(f"{path}, line {number}: longer than {MAX_LINE_BYTES:,} bytes")
        if rest:
            yield _decode(rest, path, number).rstrip("\r\n")


def _decode(content: bytes, path: str, first_line: int = 1) -> str:
    try:
        return content.decode("utf-8-sig" if first_line == 1 else "utf-8")
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        raise InputError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None


def read_json(path: str, *, limit: int = 2**30) -> Any:
    content = read_bytes(path, limit=limit)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None


@contextmanager
def writing(path: str) -> Iterator[None]:
    """Turns a full disk, a missing permission and the like into a StorageError about `path`."""
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        raise StorageError(f"cannot write {path}: {first_line(error)}") from error


@contextmanager
def replacing(path: str) -> Iterator[str]:
    """A path to write in its place. Whenever this process dies, `path` is the old or the new."""
    temporary = path + TEMPORARY_SUFFIX
    with writing(path):
        try:
            yield temporary
            tf.io.gfile.rename(temporary, path, overwrite=True)
        finally:
            remove(temporary)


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
    write_atomically(path, to_json(value, indent=2) + "\n")


def to_json(value: Any, *, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""

    def strict(item: Any) -> Any:
        if dataclasses.is_dataclass(item):
            item = vars(item)
        if isinstance(item, dict):
            return {key: strict(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [strict(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent)
