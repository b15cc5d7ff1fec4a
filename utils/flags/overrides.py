"""Reads overrides from --config_file and --params_override."""

import re
from typing import Any

import yaml

from official.utils import files
from official.utils.errors import InputError, first_line

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 8
_PAIR_SEPARATOR = re.compile(r",\s*(?=[A-Za-z_][\w.]*\s*=)")


class _Loader(yaml.SafeLoader):
    """Refuses what plain YAML lets through: repeated keys, and values of unbounded size."""

    depth = 0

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


def _error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def read_config_file(path: str) -> dict[str, Any]:
    """A YAML or JSON mapping of setting names to values."""
    content = files.read_bytes(path, limit=MAX_CONFIG_BYTES)
    if path.lower().endswith(".json"):
        content = content.replace(b"\t", b" ")  # the one way in which JSON is not YAML
    return _mapping(_load(content, path), path)


def parse_params_override(text: str, source: str = "--params_override") -> dict[str, Any]:
    """`a=1,b=[1,2]`, a YAML or JSON mapping, or the path of a config file."""
    if re.match(r"\s*[\w.]+\s*=", text):
        pairs = (pair.partition("=") for pair in _PAIR_SEPARATOR.split(text.rstrip(", ")))
        text = "\n".join(f"{name.strip()}: {value.strip()}" for name, _, value in pairs)
    elif text.lower().endswith((".yaml", ".yml", ".json")):
        return read_config_file(text)
    return _mapping(_load(text, source), source)


def _load(content: str | bytes, source: str) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: {first_line(error)}") from None


def _mapping(value: Any, source: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise InputError(f"{source}: expected settings as `name: value`; got {value!r:.60}")
    return value
