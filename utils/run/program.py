"""A command whose flags are a settings class."""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import official
from official.utils.flags import command_line
from official.utils.flags.settings import Settings
from official.utils.logs import console

_started_at: ContextVar[float | None] = ContextVar("started_at", default=None)


def started_at() -> float | None:
    """The `time.monotonic()` at which the program began, imports included. None outside of one."""
    return _started_at.get()


def run(
    cls: type[Settings],
    function: Callable[[dict[str, Any]], object],
    arguments: Sequence[str] | None,
    about: str | None,
) -> None:
    """Calls `function` with what the flags set, and turns a failure into a line and a status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "-help", "--help", "--helpshort", "--helpfull"} & set(arguments):
        flags = command_line.help_text(cls, full="--helpfull" in arguments)
        print(f"{(about or '').strip()}\n\n{flags}")
        return
    token = _started_at.set(official._IMPORTED_AT)
    try:
        with console.program():
            function(command_line.overrides_from_arguments(cls, arguments))
    finally:
        _started_at.reset(token)
