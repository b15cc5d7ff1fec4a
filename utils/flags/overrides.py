"""Reads overrides from --config_file and --params_override.

A value means what the same text means as a flag: `064` is 64, `1e5` is a whole number, and `off` or
`1.10` stays text where the setting takes text.
"""

import re
from collections.abc import Callable
from typing import Any

import yaml

from official.utils import files
from official.utils.errors import InputError, first_line

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 8
_PAIR_SEPARATOR = re.compile(r",\s*(?=[A-Za-z_][\w.]*\s*=)")


_NULLS = ("null", "Null", "NULL", "~", "None")
_WHOLE = re.compile(r"[-+]?(\d+|\d{1,3}(_\d{3})+)")
_REAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_OTHER_VALUE = re.compile(
    r"true|false|yes|no|on|off|[-+]?\.inf|\.nan|0x[\da-f]+|0b[01]+", re.IGNORECASE
)


class _Unquoted(str):
    """A value as it was written, whose type is still to be decided."""


class _Loader(yaml.SafeLoader):
    """Refuses what plain YAML lets through: repeated keys, and values of unbounded size.

    It gives no type to a value without quotes, since YAML takes 064 for 52 and 1:30 for 90.
    """

    depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is not yaml.ScalarNode or not implicit[0] or value == "<<":
            return super().resolve(kind, value, implicit)
        return "tag:yaml.org,2002:null" if value in ("", *_NULLS) else "!unquoted"

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _error(f"nested more than {MAX_DEPTH} deep", event.start_mark)
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent) and not isinstance(node, yaml.ScalarNode):
            raise _error("an alias may stand for a single value only", event.start_mark)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise _error(f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_constructor("!unquoted", lambda _, node: _Unquoted(node.value))


def _error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def parse_params_override(text: str, source: str = "--params_override") -> dict[str, Any]:
    """`a=1,b=[1,2]`, a YAML or JSON mapping, or the path of a config file.

    The values are typed by their look.
    """
    return dict(by_look(override_as_written(text, source)))


def config_as_written(path: str) -> dict[str, Any]:
    """Reads a YAML or JSON file. Each value must still go through `as_text` or `by_look`."""
    content = files.read_bytes(path, limit=MAX_CONFIG_BYTES)
    if path.lower().endswith(".json"):
        content = content.replace(b"\t", b" ")  # the one way in which JSON is not YAML
    return _mapping(_load(content, path), path)


def override_as_written(text: str, source: str) -> dict[str, Any]:
    """Like `parse_params_override`, with values as `config_as_written` gives them."""
    if re.match(r"\s*[\w.]+\s*=", text):
        return _pairs(text, source)
    if text.lower().endswith((".yaml", ".yml", ".json")):
        return config_as_written(text)
    return _mapping(_load(text, source), source)


def as_text(value: Any) -> Any:
    """Leaves what had no quotes as text, as a flag does, for a setting's type to convert."""
    return _with_unquoted(value, str)


def by_look(value: Any) -> Any:
    """Turns what had no quotes into a number or a boolean, if it looks like one."""
    return _with_unquoted(value, _guessed)


def _with_unquoted(value: Any, convert: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {_with_unquoted(k, convert): _with_unquoted(v, convert) for k, v in value.items()}
    if isinstance(value, list):
        return [_with_unquoted(each, convert) for each in value]
    return convert(str(value)) if isinstance(value, _Unquoted) else value


def _guessed(text: str) -> Any:
    if len(text) > 100:  # which no number needs, and Python's int() may refuse
        return text
    if _WHOLE.fullmatch(text):
        return int(text)
    if _REAL.fullmatch(text):
        return float(text)
    return yaml.safe_load(text) if not text or _OTHER_VALUE.fullmatch(text) else text


def _pairs(text: str, source: str) -> dict[str, Any]:
    """Only a list, a mapping or a quoted text is YAML, so `a=*.txt` and `a=b #1` stay whole."""
    values: dict[str, Any] = {}
    for pair in _PAIR_SEPARATOR.split(text.rstrip(", ")):
        name, _, value = map(str.strip, pair.partition("="))
        if name in values:
            raise InputError(f"{source}: {name} is set twice")
        if "\n" in value:
            raise InputError(f"{source}: {name} has a line break; put commas between settings")
        if value.startswith(("[", "{", '"', "'")) or value in _NULLS:
            values[name] = _load(value, f"{source}: {name}")
        else:
            values[name] = _Unquoted(value)
    return values


def _load(content: str | bytes, source: str) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{source}{line}: {problem}") from None
    except (KeyError, AttributeError):  # as PyYAML fails on `!!bool 2`
        raise InputError(f"{source}: a value does not fit the tag before it") from None
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error.__context__, UnicodeDecodeError):
            raise InputError(f"{source}: not UTF-8; save the file as UTF-8") from None
        raise InputError(f"{source}: {first_line(error)}") from None


def _mapping(value: Any, source: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise InputError(f"{source}: expected settings as `name: value`; got {value!r:.60}")
    return value
