"""absl flags, generated from a settings class when a main runs."""

import re
import textwrap
import typing
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from absl import flags

from official.utils.errors import InputError
from official.utils.flags import overrides
from official.utils.flags.settings import Settings, suggestion

_FIRST_DEFAULTS: WeakKeyDictionary[flags.Flag[Any], Any] = WeakKeyDictionary()
_BOOLEAN_WORDS = {"true", "false", "t", "f", "1", "0"}


class _Verbatim(flags.ArgumentParser[Any]):
    """Leaves conversion to the settings class, so that flags and files get the same errors."""

    def parse(self, argument: Any) -> Any:
        return None if argument == "None" else argument


def define_flags(cls: type[Settings], flag_values: flags.FlagValues = flags.FLAGS) -> None:
    """Defines a flag for each setting. An alias that is taken, such as absl's -v, is left out."""
    hints = typing.get_type_hints(cls)
    defaults = cls.defaults()
    for name, about in cls.describe().items():
        if not about.flag:
            continue
        if hints[name] in (bool, bool | None):
            flags.DEFINE_boolean(name, defaults[name], about.help, flag_values=flag_values)
        else:
            serializer: Any = flags.ArgumentSerializer()
            flags.DEFINE(_Verbatim(), name, defaults[name], about.help, flag_values, serializer)
        _FIRST_DEFAULTS[flag_values[name]] = defaults[name]
        for alias in about.aliases:
            if alias not in flag_values:
                flags.DEFINE_alias(alias, name, flag_values=flag_values)
    for name, help_text in _sources(cls).items():
        flags.DEFINE_string(name, None, help_text, flag_values=flag_values)


def overrides_from_flags(cls: type[Settings], flag_values: flags.FlagValues) -> dict[str, Any]:
    """Defaults that the program changed, --config_file, --params_override, and then flags."""
    ours = {name: flag_values[name] for name in cls.describe() if name in flag_values}
    values = {
        name: flag.default
        for name, flag in ours.items()
        if flag.default != _FIRST_DEFAULTS.get(flag, cls.defaults()[name])
    }
    if path := flag_values.get_flag_value("config_file", None):
        values |= _typed(cls, overrides.config_as_written(path), path)
    for name in cls.override_flags:
        if text := flag_values.get_flag_value(name, None):
            values |= _typed(cls, overrides.override_as_written(text, f"--{name}"), f"--{name}")
    names = cls.names()
    assigned = {
        names[each]
        for each in names
        if each in flag_values and not flag_values[each].using_default_value
        if names[each] in ours and flag_values[each].value is ours[names[each]].value
    }
    return values | {
        name: flag.value
        for name, flag in ours.items()
        if name in assigned or flag.present or flag.value != flag.default
    }


def overrides_from_arguments(cls: type[Settings], arguments: Sequence[str]) -> dict[str, Any]:
    """Parses a command line, without touching absl's global flags."""
    flag_values = flags.FlagValues()
    define_flags(cls, flag_values)
    try:
        words = _join_values(flag_values.read_flags_from_files(list(arguments)), flag_values)
        stray = flag_values(["main", *words])[1:]
    except flags.UnrecognizedFlagError as error:
        name = error.flagname
        if reason := cls.refused.get(name) or cls.ignored.get(name):
            raise InputError(f"--{name} is not accepted: {reason}") from None
        raise InputError(f"unknown flag --{name}{suggestion(name, flag_values)}") from None
    except flags.Error as error:
        raise InputError(str(error)) from None
    if stray:
        raise InputError(f"unexpected argument {stray[0]!r}; flags start with --")
    return overrides_from_flags(cls, flag_values)


def help_text(cls: type[Settings], *, full: bool = True) -> str:
    """The commonest flags, and then the others by topic or, without `full`, just their topics."""
    defaults = cls.defaults()
    described = {k: v for k, v in cls.describe().items() if v.flag and k not in cls.refused}
    common = [name for name in cls.common_flags if name in described]
    common = [name for name in common if name != "recipe" or cls.recipes]
    topics: dict[str, list[str]] = {"Common flags": []} if common else {}
    for name in dict.fromkeys([*common, *described]):
        about, default = described[name], defaults[name]
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        names = ", ".join(f"--{each}" for each in (name, *about.aliases))
        known = f" One of: {', '.join(cls.recipes) or 'none'}." if name == "recipe" else ""
        topics.setdefault("Common flags" if name in common else about.topic, []).append(
            _help_entry(f"{names} (default: {shown})", about.help + known)
        )
    topics["Several settings at once"] = [
        _help_entry(f"--{k}", v) for k, v in _sources(cls).items()
    ]
    sections = [f"{topic}:\n" + "\n".join(entries) for topic, entries in topics.items()]
    if full or not common:
        return "\n\n".join(sections)
    rest = [f"  {topic} ({len(entries)})" for topic, entries in list(topics.items())[1:]]
    return "\n".join(
        [sections[0], "\n--helpfull lists the other flags, under these topics:", *rest]
    )


def _help_entry(head: str, text: str) -> str:
    return f"  {head}\n{textwrap.indent(textwrap.fill(text, 94), ' ' * 6)}"


def _sources(cls: type[Settings]) -> dict[str, str]:
    about = "Set several settings, as `a=1,b=2`, YAML or JSON. This overrides --config_file."
    file = {"config_file": "Read settings from this YAML or JSON file. Flags override it."}
    return file | dict.fromkeys(cls.override_flags, about)


def _typed(cls: type[Settings], written: dict[str, Any], source: str) -> dict[str, Any]:
    """Each value means what its text means as a flag. Its look counts only if no type decides."""
    hints = typing.get_type_hints(cls)
    try:
        values = {
            name: (overrides.by_look if _is_untyped(hints[name]) else overrides.as_text)(value)
            for name, value in cls.canonical(written).items()
        }
        converted = cls.converted(values)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    # Paths stay as written, since a ~ may be meant for another machine.
    return values | {k: v for k, v in converted.items() if isinstance(v, bool | int | float)}


def _is_untyped(hint: Any) -> bool:
    return hint in (Any, object, dict, list, tuple) or any(map(_is_untyped, typing.get_args(hint)))


def _join_values(words: Sequence[str], flag_values: flags.FlagValues) -> list[str]:
    """Rewrites `--flag False`, which absl reads as true, and `--list a b`, as one word each."""
    joined: list[str] = []
    for word in words:
        match = re.fullmatch(r"--?(\w+)(=.*)?", joined[-1]) if joined else None
        if match and match[1] in flag_values and not word.startswith("-"):
            flag, has_value = flag_values[match[1]], match[2] is not None
            if flag.boolean and not has_value and word.lower() in _BOOLEAN_WORDS:
                joined[-1] += f"={word}"
                continue
            if isinstance(flag.default, tuple):
                joined[-1] += f",{word}" if has_value else f"={word}"
                continue
        joined.append(word)
    return joined
