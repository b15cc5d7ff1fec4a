"""Prints a main's log: progress to stdout, warnings and errors to stderr, and no tracebacks."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import tensorflow as tf
from tqdm import tqdm

from official.utils.errors import InputError, ZooError, first_line
from official.utils.flags import script_mode

_log = logging.getLogger("official")

_UNREADABLE_FILE = re.compile(
    r"(?m)(?:^|\}\} |: +)((?:(?!\}\} |: ).)+); (No such file or directory|Permission denied)"
)
_PUT_BACK = "Put it back and rerun to resume, or rerun with --allow_changed_data"
_LOST_WORKER = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        trouble = record.levelno >= logging.WARNING
        stream = sys.stderr if trouble else sys.stdout
        prefix = f"{record.levelname.lower()}: " if trouble else ""
        try:
            tqdm.write(prefix + record.getMessage(), stream)  # above any progress bar
            stream.flush()
        except OSError as error:  # a closed terminal or pipe, or a full disk
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            if not trouble:
                _log.warning("standard output failed (%s); the run goes on without it", error)


@contextmanager
def program() -> Iterator[None]:
    """Prints the project's log, and ends the process on a failure that a user can act on."""
    handler, level, propagate = _Handler(), _log.level, _log.propagate
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    _log.propagate = False
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
        tf.get_logger().setLevel(logging.ERROR)
        logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        with _failure_reported():
            yield
    except ZooError as error:
        _fail(str(error), error.exit_status)
    except tf.errors.DataLossError as error:
        _fail(f"a record file is damaged: {first_line(error)}", InputError.exit_status)
    except (tf.errors.NotFoundError, tf.errors.PermissionDeniedError) as error:
        if not (fault := _UNREADABLE_FILE.search(error.message)):
            raise
        _fail(f"{fault[1]}: {fault[2].lower()}. {_PUT_BACK}", InputError.exit_status)
    except (tf.errors.InvalidArgumentError, tf.errors.UnknownError) as error:
        if ours := re.search(r"InputError: (.*)", error.message):  # raised inside the input
            _fail(ours[1], InputError.exit_status)
        if not (fault := re.search(r"Key: .*|Feature: .* is required.*", error.message)):
            raise
        _fail(f"a record does not have the expected features: {fault[0]}", InputError.exit_status)
    except _LOST_WORKER as error:
        _fail(f"a worker or a device was lost; restart them all to resume: {first_line(error)}", 1)
    except KeyboardInterrupt:
        _fail("interrupted", 130)
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)
        _log.propagate = propagate


@contextmanager
def _failure_reported() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, ZooError) else f"{type(error).__name__}: "
        script_mode.report_failure(f"{kind}{error}")
        raise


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
