"""The one way in which a command writes a file or a folder that the user has named."""

import dataclasses
import functools
import os
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import tensorflow as tf

from official.utils import files
from official.utils.errors import InputError

_START_BYTES = 2**17


@dataclasses.dataclass(frozen=True)
class Output:
    """A file or a folder that a user has named for a command to write.

    Make it before the work starts, since that refuses a path that must not be replaced.
    """

    path: str
    is_own: Callable[[str], bool]
    """Whether what is at this path now is of the kind that the command writes."""
    overwrite: bool | None = None
    """The command's --overwrite, or None if it has no such flag."""
    inputs: Sequence[str | None] = ()
    """What the command reads, which not even `overwrite` may replace."""
    is_folder: bool = False

    def __post_init__(self) -> None:
        self._require_replaceable()

    def write(self, content: str | bytes) -> None:
        with self.replacing() as temporary, tf.io.gfile.GFile(temporary, "wb") as file:
            file.write(content)

    @contextmanager
    def replacing(self) -> Iterator[str]:
        """Yields the path to write to. The output appears only if the block succeeds."""
        parent = os.path.dirname(place := _resolved(self.path))
        with files.writing(self.path):
            tf.io.gfile.makedirs(parent)
            if self._is_filled_in_place():
                try:
                    yield self.path
                except BaseException:
                    for name in files.list_dir(self.path):
                        files.remove(files.join(self.path, name))
                    raise
                return
            _remove_abandoned(parent)
        with files.replacing(place) as temporary:
            yield temporary
            self._require_replaceable()

    def _is_filled_in_place(self) -> bool:
        """Object stores cannot rename a folder, nor can a mount or the working folder be moved."""
        place = _resolved(self.path)
        is_fixed = files.is_remote(place) or os.path.ismount(place) or place == os.getcwd()
        return self.is_folder and is_fixed

    def _require_replaceable(self) -> None:
        path, place = self.path, _resolved(self.path)
        if not files.exists(path):
            return
        is_device = os.path.exists(place) and not (os.path.isfile(place) or os.path.isdir(place))
        if is_device or files.is_dir(path) != self.is_folder:
            raise InputError(
                f"{path} exists, and is not a {'folder' if self.is_folder else 'file'}"
            )
        if not (files.list_dir(path) if self.is_folder else files.size_of(path)):
            return
        for given in filter(None, [*self.inputs, os.getcwd()]):
            if Path(_resolved(given)).is_relative_to(place):
                raise InputError(f"writing {path} would replace {given}, which this command uses")
        if self._is_filled_in_place():
            raise InputError(f"{path} cannot be replaced in one step; give a new or empty folder")
        if not (self.overwrite or self.is_own(path)):
            cure = "move it" if self.overwrite is None else "--overwrite to replace it"
            raise InputError(
                f"{path} exists, and is not of the kind that this command writes. Give another "
                f"name, or {cure}"
            )


def starts_with(pattern: str) -> Callable[[str], bool]:
    """An `Output.is_own` for files whose beginning matches a regular expression."""
    return lambda path: bool(
        re.match(pattern.encode(), files.read_range(path, 0, _START_BYTES), re.S)
    )


def beside(description: str, pattern: str) -> Callable[[str], bool]:
    """An `Output.is_own` for files that we write after a `description` that starts with this."""
    return lambda path: files.exists(description) and starts_with(pattern)(description)


def holds(name: str, others: str) -> Callable[[str], bool]:
    """An `Output.is_own` for folders that hold `name`, and else only names that match `others`."""
    return lambda path: [x for x in files.list_dir(path) if not re.fullmatch(others, x)] == [name]


def _resolved(path: str) -> str:
    return (
        path.rstrip("/")
        if files.is_remote(path)
        else os.path.realpath(re.sub("^file://[^/]*", "", path))
    )


@functools.cache  # once, though a command may write a million files there
def _remove_abandoned(folder: str) -> None:
    """Removes the temporary files that killed processes of this machine have left in a folder."""
    with suppress(OSError, tf.errors.OpError):  # It may be remote, or another command may be at it.
        for found in filter(None, map(files.TEMPORARY.fullmatch, os.listdir(folder))):
            if found["host"] == platform.node() and not psutil.pid_exists(int(found["process"])):
                files.remove(files.join(folder, found[0]))
