"""Turns whatever a user gave into the settings of a run: `resolve` reads, and `merge` decides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

from absl import flags

from official.utils import run_record
from official.utils.flags import command_line
from official.utils.flags.fields import Scope
from official.utils.flags.run_settings import RunSettings
from official.utils.flags.settings import Settings

S = TypeVar("S", bound=Settings)
Values: TypeAlias = Mapping[str, Any]
Source: TypeAlias = Settings | Values | flags.FlagValues


@dataclass(frozen=True, kw_only=True)
class Layers:
    """The sources of a run's settings. Each overrides those above it in this list.

    Under them all lie the class's defaults, and then those of the named recipe.
    """

    earlier_defaults: Values = field(default_factory=dict)
    """The defaults that a resumed run started with, and what it learned from its data."""
    implied: Values = field(default_factory=dict)
    """What follows from other settings, such as the architecture of the pretrained weights."""
    stored: Values = field(default_factory=dict)
    """The values of the run in model_dir."""
    fixed: Values = field(default_factory=dict)
    """What a recipe has worked out before."""
    given: Values = field(default_factory=dict)
    """What the user gave."""


def merge(cls: type[S], layers: Layers, *, is_resolved: bool = False) -> S:
    """The settings that these layers come to. It reads no file and no hub."""
    values = {name: value for layer in vars(layers).values() for name, value in layer.items()}
    return cls.assemble(values, layers.given, layers.fixed, is_resolved=is_resolved)


def resolve(
    cls: type[S],
    *sources: Source,
    in_model_dir: bool = True,
    main: str | None = None,
    implied_in_main: Callable[[S], Values] = lambda settings: {},
    unless_given: Mapping[str, Any] = {},
) -> S:
    """Works out every setting. Mains, `Recipe.run`, the Estimator and a model_fn all call it.

    Args:
        cls: the class of the result, unless a source is a settings object, which keeps its own.
        sources: dicts, parsed absl flags and settings objects, of which later ones win. An object
            contributes the values that it was given, or all its values if it is already resolved.
        in_model_dir: whether a run will use `model_dir`, so that what is in it counts.
        main: the module of the recipe that is to run. A folder that another one wrote is refused.
        implied_in_main: defaults that follow from the other settings in a main only.
        unless_given: defaults of this call's own, which are never refused as having no effect.
    """
    given: dict[str, Any] = {}
    fixed: dict[str, Any] = {}
    resolved = None
    for source in sources:
        if isinstance(source, Settings):
            cls = type(source)  # type: ignore[assignment]
            resolved, given = (source, {}) if source.is_resolved else (None, given)
            fixed |= source.as_dict() if resolved else source.values_of(source.origin.fixed)
        given |= given_in(cls, source) if source is not resolved else {}
    layers = Layers(implied=cls.canonical(unless_given), fixed=fixed, given=given)
    has_folder = in_model_dir and issubclass(cls, RunSettings)
    record = _run_in_model_dir(cls, layers, main) if has_folder else None
    if resolved:
        names = {*resolved.given, *given}
        return cls.assemble(fixed | given, names, resolved.origin.fixed, is_resolved=True)

    def with_implied(found: Values) -> Layers:
        more = replace(layers, implied={**layers.implied, **cls.canonical(found)})
        more = _with_stored(cls, more, record) if record else more
        from_folders = {**more.earlier_defaults, **more.implied, **more.stored}
        cls.require_no_code(from_folders, {*given, *fixed, *unless_given})
        return more

    layers = with_implied({**implied_in_main(merge(cls, with_implied({}))), **unless_given})
    layers = with_implied(merge(cls, layers).implied(in_model_dir=in_model_dir))
    return merge(cls, layers, is_resolved=True)


def given_in(cls: type[Settings], source: Source) -> dict[str, Any]:
    """The values that one source gives, under the names of the fields of `cls`."""
    if isinstance(source, Settings):
        return source.values_of(source.given)
    if isinstance(source, flags.FlagValues):
        return command_line.overrides_from_flags(cls, source)
    return cls.canonical(source)


def _chosen(cls: type[Settings], layers: Layers, name: str) -> Any:
    """One setting, before the run folder has been read and so before all can be checked."""
    values = {**layers.implied, **layers.fixed, **layers.given}
    values = cls.defaults() | cls.recipe_values(values.get("recipe")) | values
    return cls.converted({name: values[name]})[name]


def _run_in_model_dir(
    cls: type[Settings], layers: Layers, main: str | None
) -> run_record.RunRecord | None:
    """The record of the run that is to be resumed or evaluated, if there is one."""
    folder = _chosen(cls, layers, "model_dir")
    record = None if _chosen(cls, layers, "clean") else run_record.read(folder)
    if record and main:
        record.require_made_by(main, folder)
    return record if run_record.has_checkpoint(folder) else None


def _with_stored(cls: Any, layers: Layers, record: run_record.RunRecord) -> Layers:
    stored, described = cls.stored_in(record), cls.describe()
    decisive = cls.stored_in(record, Scope.MODEL, Scope.TRAINING)
    if _chosen(cls, layers, "eval_only"):
        values = decisive | {name: stored[name] for name in cls.evaluation_settings}
        values |= {name: stored[name] for name in cls.data_paths if stored.get(name)}
        of_model = cls.stored_in(record, Scope.MODEL).keys()
        of_data = {*cls.data_paths, "dataset", "use_synthetic_data"} - of_model
        if any(_chosen(cls, layers, name) for name in of_data & layers.given.keys()):
            values = {name: value for name, value in values.items() if name not in of_data}
        return replace(layers, stored=values)
    if _chosen(cls, layers, "recipe") != stored.get("recipe"):
        return layers
    # What the command left open stays as it was, even if a default has changed since.
    facts = {name: value for name, value in stored.items() if not described[name].flag}
    left_open = {k: v for k, v in decisive.items() if k not in facts and k not in record.given}
    defaults = {name: value for name, value in record.defaults.items() if name in stored}
    return replace(layers, earlier_defaults=defaults | facts, stored=left_open)
