"""The one function that turns whatever a user gave into the settings of a run."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from absl import flags

from official.utils.flags import command_line
from official.utils.flags.settings import Settings

S = TypeVar("S", bound=Settings)
Source: TypeAlias = Settings | Mapping[str, Any] | flags.FlagValues


def resolve(
    cls: type[S],
    *sources: Source,
    in_model_dir: bool = True,
    implied: Callable[[S], Mapping[str, Any]] = lambda settings: {},
    unless_given: Mapping[str, Any] = {},
    stored: Callable[[S], Mapping[str, Any]] = lambda settings: {},
) -> S:
    """Works out every setting. Mains, `Recipe.run`, the Estimator and a model_fn all call it.

    Each of these overrides those before it: the defaults, the named recipe, `implied`,
    `unless_given`, what `Settings.implied` finds, `stored`, and the sources in their order. Only
    the sources count as given.

    Args:
        cls: the class of the result, unless a source is a settings object, which keeps its own.
        sources: dicts, parsed absl flags and settings objects. An object contributes the values
            that it was given. One that is already resolved is final, but for later sources.
        in_model_dir: whether a run will use `model_dir`, so that what is in it counts.
        implied: defaults that follow from the other settings in a main only.
        unless_given: defaults of this call's own, which are never refused as having no effect.
        stored: values from the run folder.
    """
    given: dict[str, Any] = {}
    is_copy = False
    for place, source in enumerate(sources):
        if isinstance(source, Settings) and source.is_resolved:
            later = (given_in(type(source), each) for each in sources[place + 1 :])
            changes = {name: value for each in later for name, value in each.items()}
            return source.replace(**changes) if changes else source  # type: ignore[return-value]
        cls = type(source) if isinstance(source, Settings) else cls  # type: ignore[assignment]
        given |= given_in(cls, source)
        is_copy = is_copy or (isinstance(source, Settings) and source.is_copy)
    facts = {name for name, about in cls.describe().items() if not about.flag}
    unknown = {
        name for name in facts if given.get(name, 0) is None and getattr(cls, name, 0) is None
    }
    given = {name: value for name, value in given.items() if name not in unknown}

    def with_found(found: Mapping[str, Any], *, is_resolved: bool = False) -> S:
        values = cls.canonical(found) | given
        return cls.assemble(values, given, is_copy=is_copy, is_resolved=is_resolved)

    found = {**implied(with_found(unless_given)), **unless_given}
    partly = with_found(found)
    from_folders = {**partly.implied(in_model_dir=in_model_dir), **stored(partly)}
    cls.require_no_code(from_folders, {*given, *found})
    found |= from_folders
    return with_found(found, is_resolved=True)


def given_in(cls: type[Settings], source: Source) -> dict[str, Any]:
    """The values that one source gives, under the names of the fields of `cls`."""
    if isinstance(source, Settings):
        return {name: getattr(source, name) for name in source.given}
    if isinstance(source, flags.FlagValues):
        return command_line.overrides_from_flags(cls, source)
    return cls.canonical(source)
