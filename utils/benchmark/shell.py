"""Changes the flags in a task's shell command. Every value that goes in is quoted."""

import re
import shlex
from collections.abc import Iterable, Sequence

from official.utils.errors import InputError

_BARE = r"""(?:\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|[^\s;&|<>()'"\\])"""
_QUOTED = r"""(?:'[^']*'|"(?:[^"\\]|\\.)*")"""
_BLANKS = r"(?:[ \t]|\\\n)+"
_OFFICIAL_MAIN = re.compile(rf"(?<!\S)-m{_BLANKS}official\.\w+\.(?:\w+_main|run_\w+)\b")


def runs_official_main(command: str) -> bool:
    return bool(_OFFICIAL_MAIN.search(command))


def has_flag(command: str, names: Iterable[str]) -> bool:
    return bool(_flag(names).search(command))


def with_flag(command: str, names: Iterable[str], value: object | None) -> str:
    """Gives a new value to each flag of these names that the command has. None removes them."""

    def changed(match: re.Match[str]) -> str:
        return "" if value is None else match[1] + _quoted([str(value)], command[: match.start()])

    return _flag(names).sub(changed, command)


def with_arguments(command: str, words: Sequence[str], unless: Sequence[str] = ()) -> str:
    """Appends `words` to each `official` main in the command that has no flag named in `unless`."""
    for main in reversed(list(_OFFICIAL_MAIN.finditer(command)) if words else []):
        piece = _BARE if _is_in_quotes(command[: main.end()]) else rf"{_BARE}|\\[^\n]|{_QUOTED}"
        flags = re.match(rf"(?:{_BLANKS}(?!#|\d+[<>])(?:{piece})++)*", command[main.end() :])
        assert flags
        if not (unless and has_flag(flags[0], unless)):
            end = main.end() + flags.end()
            command = f"{command[:end]} {_quoted(words, command[:end])}{command[end:]}"
    return command


def _flag(names: Iterable[str]) -> re.Pattern[str]:
    flag = rf"[ \t]--?(?:{'|'.join(names)})(?:=|{_BLANKS})"
    return re.compile(rf"({flag})(?!--)(?:{_QUOTED}|{_BARE}++)")


def _quoted(words: Sequence[str], before: str) -> str:
    """Quotes words that follow `before`. Quoting would not work inside `sh -c "..."`."""
    text = shlex.join(words)
    if text != " ".join(words) and _is_in_quotes(before):
        raise InputError(f"{text} cannot be put safely inside the command's quotes")
    return text


def _is_in_quotes(before: str) -> bool:
    try:
        shlex.split(before)
    except ValueError:
        return True
    return False
