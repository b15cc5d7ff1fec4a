"""Describes the public interface as text, for the snapshots that test_interface.py compares.

    python -m tests.interface

That command renews snapshots/public.txt. snapshots/released.txt is what `everything()` returned
at the released commit, and is never renewed.

A snapshot is an indented outline. In a signature, `name=` is a parameter that has a default.
`has` lists constants, fields and properties, and `extends` names a class whose members are
inherited. A constructor that starts with `...` also takes the keywords of that class. A flag
is written with its aliases and its default, and `1:name` is a command's first positional argument.
"""

import argparse
import ast
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import textwrap
import typing
from pathlib import Path
from unittest import mock

from absl import flags

import official
from official.__main__ import COMMANDS
from official.utils.flags import command_line
from official.utils.flags.settings import Settings

SNAPSHOTS = Path(__file__).parent / "snapshots"
RENEW = "python -m tests.interface"
FACADES = ("official.utils", "official.utils.debug", "official.utils.tuning")
_CONTINUED = " " * 8
_ROOT = Path(official.__file__).parent.parent


def source_files():
    """Every module's file by its name, but for private ones and the bridge, with its own Keras."""
    root = _ROOT / "official"
    paths = [*root.glob("*.py")]
    paths += [path for part in root.iterdir() if part.is_dir() for path in part.rglob("*.py")]
    names = (".".join(path.relative_to(_ROOT).with_suffix("").parts) for path in paths)
    found = {name.removesuffix(".__init__"): path for name, path in zip(names, paths, strict=True)}
    return {n: found[n] for n in sorted(found) if not re.search(r"\._[a-z]|\.legacy", n)}


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "official"


def parameters_of(function, *, skip=0):
    return list(inspect.signature(function).parameters.values())[skip:]


def constructor_parameters(cls):
    is_tuple = issubclass(cls, tuple)
    return parameters_of(cls.__new__ if is_tuple else cls.__init__, skip=1)


def method_parameters(cls, name):
    takes_self = inspect.isfunction(inspect.getattr_static(cls, name))
    return parameters_of(getattr(cls, name), skip=int(takes_self))


def is_method(cls, name):
    member = inspect.getattr_static(cls, name, None)
    return inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)


def written(parameters):
    """A signature without its annotations and the values of its defaults."""
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in parameters
    ]
    return str(inspect.Signature(bare)).replace("=0", "=")


def _listing(indent, names):
    return [f"{indent}has {' '.join(sorted(names))}"] if names else []


def _class_lines(name, cls, *, with_inherited):
    """With `with_inherited`, the members of our base classes are listed instead of `extends`."""
    ours = [each for each in cls.__mro__ if is_ours(each)]
    public = [] if with_inherited else [each for each in ours[1:] if each.__name__[0] != "_"]
    owners = [each for each in ours if not any(issubclass(base, each) for base in public)]
    bases = [base for base in public if not any(base in each.__mro__[1:] for each in public)]
    signature = ""
    if hasattr(cls, "_fields") or any("__init__" in vars(each) for each in ours):
        signature = written(parameters := constructor_parameters(cls))
        inherited = {key for base in bases for key in getattr(base, "__dataclass_fields__", ())}
        if inherited and all(each.kind == each.KEYWORD_ONLY for each in parameters):
            own = written([each for each in parameters if each.name not in inherited])
            signature = f"(..., {own[1:]}".replace(", )", ")")
    members = {key for each in owners for key in (*vars(each), *inspect.get_annotations(each))}
    members = {key for key in members if key[0] != "_" or _is_operator(cls, key)}
    methods = sorted(key for key in members if is_method(cls, key) and not _is_field(cls, key))
    return [
        f"  class {name}{signature}",
        *(f"    extends {base.__module__}.{base.__name__}" for base in bases),
        *_listing("    ", members - set(methods)),
        *(f"    def {key}{written(method_parameters(cls, key))}" for key in methods),
    ]


def _is_operator(cls, name):
    operators = ("call", "getitem", "iter", "len", "contains", "enter", "exit")
    return name in [f"__{each}__" for each in operators] and is_method(cls, name)


def _is_field(cls, name):
    return dataclasses.is_dataclass(cls) and name in cls.__dataclass_fields__


def _module_lines(module, described, only_named=(), *, with_inherited=False):
    lines, constants = [], set(only_named) - set(described)
    for name in sorted(described):
        value = getattr(module, name)
        if inspect.isclass(value) and is_ours(value) and not typing.get_origin(value):
            lines += _class_lines(name, value, with_inherited=with_inherited)
        elif inspect.isfunction(inspect.unwrap(value)) and inspect.isroutine(value):
            lines.append(f"  def {name}{written(parameters_of(value))}")
        elif not isinstance(value, typing.TypeVar):
            constants.add(name)
    return [f"module {module.__name__}", *_listing("  ", constants), *lines]


def _defined_names(path):
    """The public names that a file defines at its top level, as opposed to importing them."""
    names = set()
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            stored = (each for target in targets for each in ast.walk(target))
            names |= {each.id for each in stored if isinstance(each, ast.Name)}
    return {name for name in names if name[0] != "_"}


def _settings_flags(cls):
    values = flags.FlagValues()
    command_line.define_flags(cls, values)
    spellings = {}
    for name in values:
        alias = re.fullmatch(r"Alias for --(\S+)\.", values[name].help)
        spellings.setdefault(alias[1] if alias else name, []).append(name)
    for name, each in spellings.items():
        names = [name, *sorted(set(each) - {name})]
        yield [f"--{each}" for each in names], values[name].default


def _argparse_flags(main):
    """Asks `main` for its help, and reads the parser that answers."""
    parse = argparse.ArgumentParser.parse_known_args
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as spy,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        spy.side_effect = parse
        main(["--help"])
    actions = [each for each in spy.call_args.args[0]._actions if each.dest != "help"]
    positional = [each for each in actions if not each.option_strings]
    for action in actions:
        names = sorted(action.option_strings, key=len, reverse=True)
        names = names or [f"{positional.index(action) + 1}:{action.dest}"]
        is_required = action.required and action.nargs not in ("*", argparse.REMAINDER)
        default = "(required)" if is_required else action.default
        yield names, default.removeprefix(f"{_ROOT}/") if isinstance(default, str) else default


def flags_by_main():
    """For each main and command, a line for each flag: its name, its aliases and its default."""
    found = {
        command: _argparse_flags(importlib.import_module(module).main)
        for command, (module, *_) in COMMANDS.items()
        if command != "legacy"
    }
    for name, path in source_files().items():
        is_of_family = name.count(".") > 1 and not name.startswith("official.utils.")
        if is_of_family and '__name__ == "__main__"' in path.read_text():
            module = importlib.import_module(name)
            classes = [module.recipe.settings] if hasattr(module, "recipe") else []
            classes += [
                value
                for value in vars(module).values()
                if inspect.isclass(value) and Settings in value.__mro__ and value.__module__ == name
            ]
            found[name] = _settings_flags(classes[0]) if classes else _argparse_flags(module.main)
    return {
        main: [f"{' '.join(names)} = {json.dumps(default)}" for names, default in each]
        for main, each in found.items()
    }


def _flag_lines():
    """A flag that several mains have alike is written once, under all of their names."""
    mains_by_flag, groups = {}, {}
    for main, lines in sorted(flags_by_main().items()):
        for line in lines:
            mains_by_flag.setdefault(line, []).append(main)
    for line, mains in sorted(mains_by_flag.items()):
        groups.setdefault(" ".join(mains), []).append(f"  {line}")
    return [line for mains in sorted(groups) for line in (f"flags {mains}", *groups[mains])]


def _text(header, lines):
    wrapper = textwrap.TextWrapper(
        100, subsequent_indent=_CONTINUED, break_long_words=False, break_on_hyphens=False
    )
    return "".join(f"{wrapper.fill(line)}\n" for line in (f"# {header}", *lines))


def outline(text):
    """Reads a snapshot as nested pairs of a line and the lines that are indented under it."""
    levels = [[]]
    for line in text.replace(f"\n{_CONTINUED}", " ").splitlines():
        if not line.startswith("#"):
            depth, children = (len(line) - len(line.lstrip())) // 2, []
            levels[depth].append((line.strip(), children))
            levels[depth + 1 :] = [children]
    return levels[0]


def everything():
    """Every public name that any module defines, and every flag."""
    lines = []
    for name, path in source_files().items():
        module = importlib.import_module(name)
        lines += _module_lines(module, _defined_names(path), getattr(module, "__all__", ()))
    header = "What was released. Never renew this file. tests/interface.py explains its form."
    return _text(header, lines + _flag_lines())


def public():
    """What the packages in FACADES export, and every flag."""
    lines = []
    for module in map(importlib.import_module, FACADES):
        lines += _module_lines(module, module.__all__, with_inherited=True)
    for name in FACADES:
        package = importlib.import_module(name)
        for module in filter(inspect.ismodule, (getattr(package, n) for n in package.__all__)):
            lines += _module_lines(module, _defined_names(Path(module.__file__)))
    return _text(f"The public interface. Renew this file with `{RENEW}`.", lines + _flag_lines())


if __name__ == "__main__":
    (SNAPSHOTS / "public.txt").write_text(public())
