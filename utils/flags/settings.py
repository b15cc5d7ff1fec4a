"""Settings are frozen dataclasses that check and convert their fields on construction."""

import dataclasses
import difflib
import functools
import inspect
import itertools
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import InitVar, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from official.utils import files, run_record
from official.utils.errors import InputError
from official.utils.flags import conversion
from official.utils.flags.fields import About, Scope, group

_log = logging.getLogger(__name__)

_LISTS = (
    *("source_paths", "output_paths", "names_of_code", "main_only"),
    *("evaluation_settings", "input_settings"),
)


@dataclass(frozen=True)
class Origin:
    """Where the values of a settings object came from."""

    passed: frozenset[str]
    """The fields that were set. The named recipe and the defaults fill the others."""
    given: frozenset[str]
    """Those that the user gave."""
    fixed: frozenset[str] = frozenset()
    """Those that the user did not give, and that still are never worked out again."""
    is_resolved: bool = False


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of all settings. Subclasses add fields and groups, and check them in `validate`.

    An object knows which of its values were given, as opposed to defaults or worked out.
    """

    __slots__ = ("__dict__", "__weakref__", "origin")  # so that `vars` gives only the fields

    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Named sets of overrides, chosen with --recipe."""
    override_flags: ClassVar[tuple[str, ...]] = ("params_override",)
    """The flags that take several settings at once, as `a=1,b=2`."""
    help_topic: ClassVar[str] = "The recipe"
    """The heading of this class's own flags under `--helpfull`."""
    common_flags: ClassVar[tuple[str, ...]] = ()
    """The flags that `--help` shows. With none, it shows all."""

    # A subclass or a group adds to each of the following, and need not repeat what it inherits.
    refused: ClassVar[Mapping[str, str]] = {}
    """Names that users may know from elsewhere, each with the reason why it is not accepted."""
    ignored: ClassVar[Mapping[str, str]] = {}
    """Keys of others' config files that change no result here. Each gives a warning."""
    source_paths: ClassVar[tuple[str, ...]] = ()
    """The settings that name weights. A run folder compares what they point to, not their text."""
    output_paths: ClassVar[tuple[str, ...]] = ()
    """A recipe's own settings that name a file to write, which a cloud job must keep."""
    freezing: ClassVar[tuple[str, ...]] = ()
    """The switches that freeze layers for one run. They are off in a model that is loaded."""
    names_of_code: ClassVar[tuple[str, ...]] = ()
    """The settings that may be MODULE:FUNCTION. Such a value is never taken from a stored run."""
    main_only: ClassVar[tuple[str, ...]] = ()
    """The settings that only a main or `Recipe.run` acts on, and that an Estimator refuses."""
    evaluation_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that decide what is scored and how. eval_only takes them from the run folder."""
    input_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that the input_fn also takes from the params of a model of the user's own."""

    groups: ClassVar[Mapping[str, group[Any]]] = {}
    origin: ClassVar[Origin]
    copied_from: InitVar[Any] = property(lambda self: self)
    """Through this, `dataclasses.replace` hands the original object to the new one."""

    if TYPE_CHECKING:  # which cannot see the fields that groups add

        def __getattr__(self, name: str) -> Any: ...

    def __init_subclass__(cls) -> None:
        """Turns the fields of each group into fields of the class, before @dataclass reads it."""
        own = {name: each for name, each in vars(cls).items() if isinstance(each, group)}
        annotations = inspect.get_annotations(cls)
        taken, added = {*cls.__dataclass_fields__, *annotations, *own}, {}
        for name, member in own.items():
            inherited = cls.groups[name].types if name in cls.groups else {}
            for key, field in member.fields().items():
                if key in inherited and key not in member.defaults:
                    continue
                if key in annotations or (key in taken and key not in inherited):
                    raise TypeError(f"{cls.__name__} has two settings named {key!r}")
                taken.add(key)
                added[key] = member.types[key]
                setattr(cls, key, field)
        cls.__annotations__, cls.groups = added | annotations, {**cls.groups, **own}
        parts = [*cls.__bases__, *(each.kind for each in own.values()), cls]
        for name in _LISTS:
            listed = (each for part in parts for each in getattr(part, name, ()))
            setattr(cls, name, tuple(dict.fromkeys(listed)))
        for name in ("refused", "ignored"):
            setattr(cls, name, {k: v for part in parts for k, v in getattr(part, name, {}).items()})

    def __new__(cls, *arguments: Any, **values: Any) -> Self:
        self = super().__new__(cls)
        positional = [field.name for field in dataclasses.fields(cls) if not field.kw_only]
        # dataclasses.replace passes the changes first, then `copied_from`, and then the rest.
        named = itertools.takewhile(lambda name: name != "copied_from", values)
        given = frozenset([*positional[: len(arguments)], *named])
        object.__setattr__(self, "origin", Origin(passed=given, given=given))
        return self

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        """Lets a frozen object with a slot be copied and pickled."""
        for name, value in ((state[0] or {}) | state[1]).items():
            object.__setattr__(self, name, value)

    def __post_init__(self, copied_from: Any) -> None:
        if isinstance(copied_from, Settings):
            copy = copied_from.replace(**self.values_of(self.given))
            self.__setstate__((vars(copy), {"origin": copy.origin}))
            return
        of_recipe = self.recipe_values(getattr(self, "recipe", None))
        values = self.as_dict() | of_recipe | self.values_of(self.origin.passed)
        self.__setstate__((None, self.converted(values)))
        self.validate()

    @classmethod
    def assemble(
        cls,
        values: Mapping[str, Any],
        given: Iterable[str] = (),
        fixed: Iterable[str] = (),
        *,
        is_resolved: bool = False,
    ) -> Self:
        """Like `cls(**values)`, but it is told where the values came from. See `Origin`."""
        self = cls.__new__(cls)
        origin = Origin(frozenset(values), frozenset(given), frozenset(fixed), is_resolved)
        object.__setattr__(self, "origin", origin)
        cls.__init__(self, **values)
        return self

    @classmethod
    def from_run(cls, run_dir: files.PathLike, **changes: Any) -> Self:
        """The settings that a run folder records, to run or to open that run again.

        Only the folder and `changes` count as given. A setting that names the user's code must be
        repeated among them.
        """
        changes = cls.canonical(changes)
        stored = cls.stored_in(run_record.require(os.fspath(run_dir)))
        cls.require_no_code(stored, changes)
        place = {"model_dir": run_dir, "clean": False} if "model_dir" in stored else {}
        given = {*changes, *place.keys() & {"model_dir"}}
        return cls.assemble(stored | place | changes, given, cls.describe(), is_resolved=True)

    @classmethod
    def stored_in(cls, record: run_record.RunRecord, *scopes: Scope) -> dict[str, Any]:
        """The values that a run had, for the settings of these scopes or else for all.

        A setting that is newer than the run has its default, which is the old behaviour.
        """
        values = cls.defaults() | record.settings
        return {
            name: values[name]
            for name, about in cls.describe().items()
            if about.scope in (scopes or Scope) and name not in cls.refused
            if values[name] != run_record.OWN_CODE
        }

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {
            each.name: each.default_factory() if callable(each.default_factory) else each.default
            for each in dataclasses.fields(cls)
        }

    @classmethod
    def recipe_values(cls, name: Any) -> dict[str, Any]:
        """The defaults that `--recipe NAME` changes."""
        if name is not None and not (isinstance(name, str) and name in cls.recipes):
            raise InputError(f"unknown recipe {name!r}; known: {', '.join(cls.recipes) or 'none'}")
        return dict(cls.recipes[name]) if name else {}

    @classmethod
    def converted(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Converts each value to its field's type, and checks it by itself."""
        return conversion.converted(cls, values)

    @property
    def given(self) -> frozenset[str]:
        """The names of the settings that the user gave, even if with their default value."""
        return self.origin.given

    @property
    def is_resolved(self) -> bool:
        """Whether everything that these settings imply has been worked out."""
        return self.origin.is_resolved

    def asks_for(self, name: str) -> bool:
        """Whether this setting was given, other than with a default of None, False or 0."""
        return name in self.given and bool(getattr(self, name) or not self._is_default(name))

    def _is_default(self, name: str) -> bool:
        default = getattr(type(self), name, None)
        of_recipe = self.recipe_values(getattr(self, "recipe", None)).get(name, default)
        return getattr(self, name) in (default, of_recipe)

    def implied(self, *, in_model_dir: bool) -> Mapping[str, Any]:
        """Defaults that follow from other settings, such as a pretrained model's architecture.

        With `in_model_dir`, a run will use `model_dir`, and so may resume what is in it.
        """
        return {}

    def validate(self) -> None:
        """Raises InputError for values that contradict each other. This one asks each group."""
        for member in self.groups.values():
            member.__get__(self).validate(self)

    @classmethod
    def require_no_code(cls, stored: Mapping[str, Any], given: Collection[str]) -> None:
        """Refuses to import what a run folder names, unless the user has named it too."""
        for name in cls.names_of_code:
            if name not in given and ":" in str(stored.get(name)):
                raise InputError(
                    f"the run's {name} is {stored[name]!r}, which is code. A run folder alone is "
                    f"not trusted with that: to import it, give --{name} again"
                )

    def for_export(self) -> Self:
        """The settings under which the networks are exported. They must have the same weights."""
        return self

    def require_effect(self, **needs: tuple[object, str]) -> None:
        """Refuses a setting that was changed from its default and would do nothing.

        Each keyword is a setting's name, with (whether it has an effect, what it needs for one).
        """
        self.require_effect_if_given(**{k: v for k, v in needs.items() if not self._is_default(k)})

    def require_effect_if_given(self, **needs: tuple[object, str]) -> None:
        """Like `require_effect`, but also refuses a setting that was given its default value."""
        for name, (has_effect, what) in needs.items():
            if not has_effect and self.asks_for(name):
                raise InputError(f"{name} would have no effect: it needs {what}")

    def __getitem__(self, name: str) -> Any:
        """Lets tf.estimator code read `params["batch_size"]`."""
        return self.as_dict()[name]

    def as_dict(self) -> dict[str, Any]:
        return self.values_of(field.name for field in dataclasses.fields(self))

    def values_of(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def replace(self, **overrides: Any) -> Self:
        """A copy with these values, as if they had been given from the start.

        `dataclasses.replace` does the same.
        """
        changes, origin, described = self.canonical(overrides), self.origin, self.describe()
        is_settled = origin.fixed >= described.keys()
        for name in ("recipe", *self.source_paths) if is_settled else ():
            if changes.get(name) and self.converted({name: changes[name]})[name] != self[name]:
                raise InputError(
                    f"every value of these settings is fixed, so a new {name} could not bring its "
                    f"own. Give it to {type(self).__name__}(...) instead"
                )
        kept = origin.given | origin.fixed if "recipe" in changes else origin.passed
        implies_nothing = is_settled or not any(described[name].flag for name in changes)
        return self.assemble(
            self.values_of(kept) | changes,
            {*origin.given, *changes},
            origin.fixed,
            is_resolved=origin.is_resolved and implies_nothing,
        )

    def with_derived(self, **values: Any) -> Self:
        """A copy with values that a recipe has worked out, as from its data."""
        origin = self.origin
        return self.assemble(
            self.values_of(origin.passed) | values,
            origin.given,
            {*origin.fixed, *values},
            is_resolved=origin.is_resolved,
        )

    def settled(self, **values: Any) -> Self:
        """A copy in which every value is fixed. None counts as given, so none is refused."""
        return self.assemble(self.as_dict() | values, (), self.describe(), is_resolved=True)

    @classmethod
    def create(cls, overrides: Mapping[str, Any]) -> Self:
        """Like `cls(**overrides)`, but it takes aliases too, and names an unknown key."""
        return cls(**cls.canonical(overrides))

    @classmethod
    def canonical(cls, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `overrides` with aliases replaced by field names. An unknown name is an error.

        An alias such as "opt.lr" may also be given as a key in a section, {"opt": {"lr": ...}}.
        """
        names = cls.names()
        values: dict[str, Any] = {}
        for key, value in _flattened(overrides, names):
            name = names.get(key, key)
            if name in cls.refused:
                raise InputError(f"{name} is not accepted: {cls.refused[name]}")
            if name in cls.ignored:
                _log.warning("%s has no effect: %s", name, cls.ignored[name])
                continue
            if name not in names:
                raise InputError(f"unknown setting {key!r}{suggestion(str(key), names)}")
            if values.setdefault(name, value) != value:
                raise InputError(f"{name} is given twice, as {values[name]!r} and {value!r}")
        return values

    @classmethod
    def names(cls) -> dict[str, str]:
        """Maps each field's name, and each of its aliases, to the field's name."""
        described = cls.describe()
        aliases = {alias: name for name, about in described.items() for alias in about.aliases}
        return aliases | {name: name for name in described}

    @classmethod
    def describe(cls) -> dict[str, About]:
        """What `setting` recorded about each field, by its name."""
        return dict(cls._described())

    @classmethod
    @functools.cache
    def _described(cls) -> dict[str, About]:
        described = {field.name: About(topic=cls.help_topic) for field in dataclasses.fields(cls)}
        topics: dict[str, str] = {}
        for base in reversed(cls.__mro__):
            for name, field in vars(base).get("__dataclass_fields__", {}).items():
                if about := field.metadata.get(About):
                    own = vars(base).get("help_topic", Settings.help_topic)
                    usual = "The network and its input" if about.scope == Scope.MODEL else own
                    topic = topics.setdefault(name, about.topic or usual)
                    described[name] = dataclasses.replace(about, topic=topic)
        return described


def _flattened(overrides: Mapping[str, Any], names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    sections = {name.partition(".")[0] for name in names if "." in name}
    for key, value in overrides.items():
        if key in sections and isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", each) for inner, each in value.items())
        else:
            yield key, value


def suggestion(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""
