"""Runs a main, or any command, in a child process that never outlives this one."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import official
from official.utils.training.state import signals

_SECONDS_BETWEEN_LOOKS = 0.1
_GUARD = """
trap '' HUP INT TERM
read nothing
kill -s TERM -- "-$1" || exit
for each in $(seq "$2"); do sleep 0.1; kill -s 0 -- "-$1" || exit; done
kill -s KILL -- "-$1"
"""
"""Ends the process group $1 once its own input closes, which even a SIGKILL of ours brings about.
The group has $2 tenths of a second to end by itself."""


@dataclass(frozen=True)
class Ending:
    status: int
    """The exit status, or minus the number of the signal that killed the process."""
    seconds: float


def command_of(main: str, flags: Sequence[str]) -> list[str]:
    """Returns the command that runs a main, which is a module's name or a .py file."""
    return [sys.executable, *([] if main.endswith(".py") else ["-m"]), main, *flags]


def run(
    command: Sequence[str],
    *,
    output: IO[bytes] | None = None,
    environment: Mapping[str, str] = {},
    watch: Callable[[int], None] = lambda process_id: None,
    grace_seconds: int = 60,
) -> Ending:
    """Runs a command, and then ends all that it has started.

    Args:
        command: the program and its arguments.
        output: takes its standard output and error. By default they are ours.
        environment: what to add to the user's own environment.
        watch: is called ten times a second, and may raise to end the command.
        grace_seconds: the time from SIGTERM to SIGKILL, in which a main saves a checkpoint.

    Raises:
        KeyboardInterrupt: on Ctrl-C, SIGTERM or SIGHUP, once the command has ended too.
    """
    users = {k: v for k, v in os.environ.items() if k not in official._DEFAULTED_VARIABLES}
    start = time.monotonic()
    with signals.stop_request() as stop:
        process = subprocess.Popen(
            command,
            env=users | dict(environment),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "guard", str(process.pid), str(10 * grace_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert guard.stdin
        with guard, process, guard.stdin:  # closes the guard's input, and then waits for both
            while process.returncode is None and not stop.is_set():
                watch(process.pid)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_BETWEEN_LOOKS)
            seconds = time.monotonic() - start
    if stop.is_set():
        raise KeyboardInterrupt
    return Ending(process.returncode, seconds)


def last_line(log: Path) -> str:
    """Returns the last line of a command's output, where it most likely says why it failed."""
    return log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
