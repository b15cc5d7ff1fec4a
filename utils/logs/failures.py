"""Keeps a log that cannot be written from ending the run that it describes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from official.utils.errors import StorageError

_log = logging.getLogger(__name__)


class LogFailures:
    """Warns once for each log that fails. Writing is still tried, since space may be freed."""

    def __init__(self) -> None:
        self._failed: set[str] = set()

    @contextmanager
    def tolerated(self, log: str) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            if log not in self._failed:
                self._failed.add(log)
                _log.warning("%s. The run goes on, and this log will have gaps", error)
