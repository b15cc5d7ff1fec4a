"""What was released keeps working, and the public interface changes only on purpose."""

import difflib
import importlib
import inspect
import json
import re

import pytest

from official._moves import MOVES
from tests import interface
from tests.helpers import finish, python

RELEASED = interface.outline((interface.SNAPSHOTS / "released.txt").read_text())
MODULES = {line.split()[1]: body for line, body in RELEASED if line.startswith("module ")}
CLASSES = {
    f"{module}.{re.split(r'[ (]', line)[1]}": (line, members)
    for module, body in MODULES.items()
    for line, members in body
    if line.startswith("class ")
}


def split(line):
    """The kind of a line, the name in it, and its signature or an empty string."""
    return re.fullmatch(r"(\w+) ([^(]*)(.*)", line).groups()


def parsed(signature):
    """The parameters of a signature as a snapshot writes it."""
    source = signature[1:-1].removeprefix("...").removeprefix(", ").replace("=", "=None")
    return interface.parameters_of(eval(f"lambda {source}: None"))


def incompatibilities(signature, today, *, is_whole=True):
    """Yields the reasons why a call that fits `signature` may not fit the parameters `today`."""
    released, by_name = parsed(signature), {each.name: each for each in today}
    matched = set()
    for place, old in enumerate(released):
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            new = next((each for each in today if each.kind == old.kind), None)
        elif old.kind == old.POSITIONAL_ONLY:
            new = today[place] if place < len(today) else None
        else:
            new = by_name.get(old.name)
        if new is None:
            yield f"{old.name} is gone"
            continue
        matched.add(new.name)
        if new.kind not in (old.kind, new.POSITIONAL_OR_KEYWORD):
            yield f"{old.name} has become {new.kind.description}"
        elif old.kind <= old.VAR_POSITIONAL and today.index(new) != place:
            yield f"{old.name} has changed its place"
        if old.default is not old.empty and new.default is new.empty:
            yield f"{old.name} has lost its default"
    for new in today if is_whole else ():
        is_variadic = new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
        if new.name not in matched and new.default is new.empty and not is_variadic:
            yield f"{new.name} is new and has no default"


def class_faults(cls, line, members, *, constructor=True, is_whole=True):
    """A class need not keep its bases, but it must keep all that it inherited from them."""
    signature = split(line)[2]
    if signature and constructor:
        today = interface.constructor_parameters(cls)
        yield from (f"(): {why}" for why in incompatibilities(signature, today, is_whole=is_whole))
    declared = {name for each in cls.__mro__ for name in inspect.get_annotations(each)}
    for kind, name, parameters in (split(member) for member, _ in members):
        if kind == "extends":
            inherits = constructor and signature.startswith("(...")
            base, of_base = CLASSES[name]
            overridden = {split(member)[:2] for member, _ in members if member.startswith("def ")}
            kept = [each for each in of_base if split(each[0])[:2] not in overridden]
            yield from class_faults(cls, base, kept, constructor=inherits, is_whole=False)
        elif kind == "has":
            for each in set(name.split()) - declared:
                if not hasattr(cls, each):
                    yield f".{each} is gone"
                elif interface.is_method(cls, each):
                    yield f".{each} has become a method"
        elif not callable(getattr(cls, name, None)):
            yield f".{name}() is gone"
        else:
            today = interface.method_parameters(cls, name)
            yield from (f".{name}(): {why}" for why in incompatibilities(parameters, today))


def module_faults(module, body):
    for line, members in body:
        kind, names, signature = split(line)
        for name in names.split():
            if not hasattr(module, name):
                yield f"{name} is gone"
            elif kind == "def":
                today = interface.parameters_of(getattr(module, name))
                yield from (f"{name}(): {why}" for why in incompatibilities(signature, today))
            elif kind == "class":
                yield from (
                    name + why for why in class_faults(getattr(module, name), line, members)
                )


def test_every_released_name_is_offered_under_its_old_path():
    faults = set()
    for name, body in MODULES.items():
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            faults.add(f"{name} cannot be imported: {error}")
        else:
            faults |= {f"{name}.{fault}" for fault in module_faults(module, body)}
    if faults:
        pytest.fail("\n".join(sorted(faults)), pytrace=False)


@pytest.mark.parametrize(
    ("released", "today", "is_compatible"),
    [
        ("(a, b=, *, c)", "(a, b=, d=, *, c=, e=, **rest)", True),
        ("(a, /, *, b)", "(renamed, b)", True),
        ("(a, b)", "(b, a)", False),
        ("(a, b)", "(a, renamed)", False),
        ("(a, b)", "(a, *, b)", False),
        ("(a)", "(a, /)", False),
        ("(a=)", "(a)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, *rest)", "(a, b=, *rest)", False),
        ("(a, **rest)", "(a)", False),
    ],
)
def test_which_changes_to_a_signature_are_compatible(released, today, is_compatible):
    assert (not list(incompatibilities(released, parsed(today)))) == is_compatible


def by_spelling(lines):
    """The default and all the spellings of a flag, under each of its spellings."""
    pairs = (line.split(" = ", 1) for line in lines)
    return {
        name: (set(names.split()), json.loads(default))
        for names, default in pairs
        for name in names.split()
    }


def test_every_released_flag_keeps_its_aliases_and_its_default():
    today = {main: by_spelling(lines) for main, lines in interface.flags_by_main().items()}
    faults = []
    for line, body in RELEASED:
        kind, *mains = line.split()
        for main in mains if kind == "flags" else ():
            for name, (names, default) in by_spelling(each for each, _ in body).items():
                found = today.get(main, {}).get(name)
                if found is None:
                    faults.append(f"{main}: {name} is gone")
                elif not names <= found[0]:
                    faults.append(f"{main}: {name} no longer means {sorted(names - found[0])}")
                elif found[1] != default:
                    faults.append(f"{main}: {name} defaults to {found[1]!r}, not {default!r}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def test_the_public_interface_matches_its_snapshot():
    stored, today = (interface.SNAPSHOTS / "public.txt").read_text(), interface.public()
    if stored != today:
        changes = difflib.unified_diff(
            stored.splitlines(), today.splitlines(), "snapshot", "today", n=1, lineterm=""
        )
        advice = f"The public interface has changed. If that is intended, run `{interface.RENEW}`."
        pytest.fail("\n".join([advice, *changes]), pytrace=False)


@pytest.mark.parametrize("old", MOVES)
def test_a_moved_module_is_the_same_object_under_its_old_name(old):
    assert old in MODULES, "only a released module needs an entry in MOVES"
    assert old not in interface.source_files(), "a file at the old path hides the move"
    package, _, name = old.rpartition(".")
    moved, scope = importlib.import_module(MOVES[old]), {}
    vars(importlib.import_module(package)).pop(name, None)  # as if nothing had imported it yet
    exec(f"from {package} import {name} as found", scope)
    assert scope["found"] is moved
    assert importlib.import_module(old) is moved
    assert moved.__name__ == moved.__spec__.name == MOVES[old]


@pytest.mark.slow
def test_a_moved_module_runs_under_its_old_name(tmp_path):
    old = "official.utils.tuning.trial"
    assert old in MOVES
    _, error = finish(python("-m", old, "no_such_recipe", 1, tmp_path / "result.json"), status=2)
    assert "no_such_recipe cannot be imported" in error
