"""Prints a main's log: progress to stdout, and warnings and one-line errors to stderr."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NoReturn

import tensorflow as tf
from tqdm import tqdm

from official.utils import files
from official.utils.errors import InputError, ZooError, first_line
from official.utils.flags import script_mode

_log = logging.getLogger("official")

_UNREADABLE_FILE = re.compile(
    r"(?m)(?:^|\}\} |: +)((?:(?!\}\} |: ).)+); (No such file or directory|Permission denied)"
)
_PUT_BACK = "Put it back and rerun to resume, or rerun with --allow_changed_data"
_FILE_ERRORS = (tf.errors.NotFoundError, tf.errors.PermissionDeniedError)
_OUT_OF_MEMORY = re.compile(
    r"(?i)(OOM when|out of memory|failed to allocate|Dst tensor is not initialized).{0,200}"
)
_MEMORY_ERRORS = (tf.errors.ResourceExhaustedError, tf.errors.InternalError)
_LOST_WORKER = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


class _Handler(logging.Handler):
    def __init__(self, *, in_main: bool) -> None:
        super().__init__()
        self._in_main = in_main

    def emit(self, record: logging.LogRecord) -> None:
        trouble = record.levelno >= logging.WARNING
        if trouble and not self._in_main:
            logging.root.handle(record)
            return
        stream = sys.stdout if self._in_main and not trouble else sys.stderr
        prefix = f"{record.levelname.lower()}: " if trouble else ""
        try:
            line = prefix + files.readable(files.without_credentials(record.getMessage()))
            tqdm.write(line, stream)  # above any progress bar
            stream.flush()
        except OSError as error:  # a closed terminal or pipe, or a full disk
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            if not trouble:
                _log.warning("standard output failed (%s); the run goes on without it", error)


@contextmanager
def _printing(handler: _Handler) -> Iterator[None]:
    level, propagate = _log.level, _log.propagate
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    _log.propagate = False
    try:
        yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)
        _log.propagate = propagate


def for_python_caller() -> AbstractContextManager[None]:
    """Prints progress to standard error, unless the caller's logging already decides about it.

    A handler on the root logger is no such sign, since libraries and notebooks add one. It gets
    what it would have got anyway, which is the warnings.
    """
    is_set_up = _log.level or _log.handlers or logging.root.level != logging.WARNING
    return nullcontext() if is_set_up or not _log.propagate else _printing(_Handler(in_main=False))


@contextmanager
def program() -> Iterator[None]:
    """Prints the project's log, and ends the process on a failure that a user can act on."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
        tf.get_logger().setLevel(logging.ERROR)
        logging.getLogger("absl").setLevel(logging.ERROR)
    with _printing(_Handler(in_main=True)):
        try:
            yield
        except KeyboardInterrupt:
            _fail("interrupted", 130)
        except Exception as error:
            kind = "" if isinstance(error, ZooError) else f"{type(error).__name__}: "
            script_mode.report_failure(files.without_credentials(f"{kind}{error}"))
            if known := _explained(error):
                _fail(str(known), known.exit_status)
            raise


def _explained(error: Exception) -> ZooError | None:
    """Restates an error of TensorFlow that a user can act on as one of ours."""
    if isinstance(error, tf.errors.DataLossError):
        return InputError(f"a record file is damaged: {first_line(error)}")
    if isinstance(error, _FILE_ERRORS) and (fault := _UNREADABLE_FILE.search(error.message)):
        return InputError(f"{fault[1]}: {fault[2].lower()}. {_PUT_BACK}")
    if isinstance(error, tf.errors.InvalidArgumentError | tf.errors.UnknownError):
        if ours := re.search(r"InputError: (.*)", error.message):  # raised inside the input
            return InputError(ours[1])
        if fault := re.search(r"Key: .*|Feature: .* is required.*", error.message):
            return InputError(f"a record does not have the expected features: {fault[0]}")
    if isinstance(error, _MEMORY_ERRORS) and (fault := _OUT_OF_MEMORY.search(error.message)):
        return ZooError(
            "out of memory. To train in less, raise --gradient_accumulation_steps or give --dtype "
            f"bf16. To evaluate or predict, lower the batch size. TensorFlow says: {fault[0]}"
        )
    if isinstance(error, _LOST_WORKER):
        reason = first_line(error).removeprefix("Graph execution error:")
        advice = "a worker or a device was lost; restart them all to resume"
        return ZooError(f"{advice}: {reason}" if reason else advice)
    return error if isinstance(error, ZooError) else None


@contextmanager
def chief_only(is_chief: bool) -> Iterator[None]:
    """Silences every worker but the chief."""
    level = _log.level
    _log.setLevel(level if is_chief else logging.ERROR)
    try:
        yield
    finally:
        _log.setLevel(level)


def warn_prominently(message: str) -> None:
    rule = "!" * 70
    _log.warning("%s\n%s\n%s", rule, message, "!" * len("warning: ") + rule)


def _fail(message: str, status: int) -> NoReturn:
    _log.error("%s", " ".join(message.splitlines()))
    raise SystemExit(status) from None
