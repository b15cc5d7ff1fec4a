"""Delays SIGTERM, Ctrl-C and a terminal's hang-up until the run can save a checkpoint.

TensorFlow's PreemptionCheckpointHandler is not used, since it queries a cloud metadata server.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@contextmanager
def stop_request() -> Iterator[threading.Event]:
    """Yields an event that any of these signals sets. A second Ctrl-C interrupts at once."""
    requested = threading.Event()

    def handle(number: int, _: Any) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    handled = [each for each in _SIGNALS if not (under_nohup and each == signal.SIGHUP)]
    before = {number: signal.signal(number, handle) for number in handled if in_main_thread}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
