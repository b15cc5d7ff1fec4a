"""Settings are frozen dataclasses that check and convert their fields on construction."""

import contextlib
import dataclasses
import decimal
import difflib
import enum
import functools
import logging
import os
import re
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from official.utils import shipped_weights
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

_EXPONENT = re.compile(r"(?<![^\s,])[-+]?\d{1,20}(\.\d*)?[eE][-+]?\d\d?(?![^\s,])")
_NAMES_IN_A_COPY = 40
"""Nobody chooses this many settings one by one, whereas a settings.json lists over 60."""


def _to_path(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


def _to_items(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _to_paths(value: Any) -> Any:
    """Split at commas only, since a path may hold spaces."""
    is_text = isinstance(value, str | os.PathLike)
    return [each for each in os.fspath(value).split(",") if each] if is_text else value


Path = Annotated[str, Field(min_length=1), BeforeValidator(_to_path)]
Weights = Annotated[Path, AfterValidator(shipped_weights.locate)]
"""The path of trained weights, or the name of weights that the package ships."""
Paths = Annotated[tuple[Path, ...], BeforeValidator(_to_paths)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Listed = BeforeValidator(_to_items)
"""Annotates a tuple that may be written as "a,b" or "a b"."""


class Scope(enum.Enum):
    """What a setting decides, and so whether it may change within one run folder."""

    MODEL = enum.auto()  # the networks and their input: never
    TRAINING = enum.auto()  # the path that the weights take: for evaluation only
    FREE = enum.auto()  # length, devices, paths, logs: always


@dataclass(frozen=True)
class About:
    """What `setting` records about a field."""

    help: str = ""
    aliases: tuple[str, ...] = ()
    scope: Scope = Scope.TRAINING
    flag: bool = True
    topic: str = ""


def setting(
    default: Any,
    help: str,
    *aliases: str,
    scope: Scope = Scope.TRAINING,
    flag: bool = True,
    topic: str = "",
) -> Any:
    """Declares a field of a settings class. A subclass may then give it just another default.

    Args:
        default: its value when nothing sets it.
        help: what `--help` says of it.
        aliases: other names that flags and files may use.
        scope: whether a run folder lets it change.
        flag: False for a fact that a recipe fills in from its data, which gets no flag.
        topic: its heading under `--helpfull`. By default that is its class's `help_topic`.
    """
    about = About(help, aliases, scope, flag, topic)
    return dataclasses.field(default=default, metadata={About: about})


@dataclass(frozen=True)
class _Origin:
    """How a settings object came by its values."""

    passed: frozenset[str]
    """The fields that its constructor got. The named recipe and the defaults fill the others."""
    given: frozenset[str]
    is_copy: bool = False
    is_resolved: bool = False


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of all settings. Subclasses add fields, and check several at once in `validate`.

    An object knows which of its values were given, as opposed to defaults or worked out.
    """

    __slots__ = ("__dict__", "__weakref__", "_origin")  # so that `vars` gives only the fields

    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Named sets of overrides, chosen with --recipe."""
    refused: ClassVar[Mapping[str, str]] = {}
    """Names that users may know from elsewhere, each with the reason why it is not accepted."""
    moot: ClassVar[Mapping[str, str]] = {}
    """Keys of others' config files that change no result here. Each gives a warning."""
    override_flags: ClassVar[tuple[str, ...]] = ("params_override",)
    """The flags that take several settings at once, as `a=1,b=2`."""
    help_topic: ClassVar[str] = "The recipe"
    """The heading of this class's own flags under `--helpfull`."""
    common_flags: ClassVar[tuple[str, ...]] = ()
    """The flags that `--help` shows. With none, it shows all."""
    names_of_code: ClassVar[tuple[str, ...]] = ()
    """The settings that may be MODULE:FUNCTION. Such a value is never taken from a stored run."""
    _origin: ClassVar[_Origin]

    def __new__(cls, *arguments: Any, **values: Any) -> Self:
        self = super().__new__(cls)
        positional = [field.name for field in dataclasses.fields(cls) if not field.kw_only]
        passed = frozenset([*positional[: len(arguments)], *values])
        object.__setattr__(self, "_origin", _Origin(passed, passed))
        return self

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        """Lets a frozen object with a slot be copied and pickled."""
        for name, value in ((state[0] or {}) | state[1]).items():
            object.__setattr__(self, name, value)

    def __post_init__(self) -> None:
        of_recipe = {k: v for k, v in self._recipe_values.items() if k not in self._origin.passed}
        for name, value in self.converted(self.as_dict() | of_recipe).items():
            object.__setattr__(self, name, value)
        self.validate()

    @classmethod
    def assemble(
        cls,
        values: Mapping[str, Any],
        given: Iterable[str],
        *,
        is_copy: bool = False,
        is_resolved: bool = False,
    ) -> Self:
        """Like `cls(**values)`, but only the fields in `given` count as given."""
        self = cls.__new__(cls)
        origin = _Origin(frozenset(values), frozenset(given), is_copy, is_resolved)
        object.__setattr__(self, "_origin", origin)
        cls.__init__(self, **values)
        return self

    @property
    def given(self) -> frozenset[str]:
        """The names of the settings that the user gave, even if with their default value."""
        return self._origin.given

    @property
    def is_copy(self) -> bool:
        """Whether the given values are a whole set, as from settings.json or `as_dict`."""
        return self._origin.is_copy or self.is_whole_set(self.given)

    @classmethod
    def is_whole_set(cls, names: Collection[str]) -> bool:
        """Whether these are too many settings to have been chosen one by one."""
        return len(names) >= min(_NAMES_IN_A_COPY, len(dataclasses.fields(cls)))

    @property
    def is_resolved(self) -> bool:
        """Whether `resolution.resolve` has made this object, or the one that it derives from."""
        return self._origin.is_resolved

    def asks_for(self, name: str) -> bool:
        """Whether this setting was given so that the user expects it to have an effect.

        That leaves out a default of None, False or 0, and any default that is part of a copy.
        """
        is_idle = self._is_usual(name) and (self.is_copy or not getattr(self, name))
        return name in self.given and not is_idle

    def _is_usual(self, name: str) -> bool:
        default = getattr(type(self), name, None)
        return getattr(self, name) in (default, self._recipe_values.get(name, default))

    @property
    def _recipe_values(self) -> dict[str, Any]:
        name = getattr(self, "recipe", None)
        if name is not None and not (isinstance(name, str) and name in self.recipes):
            known = ", ".join(self.recipes) or "none"
            raise InputError(f"unknown recipe {name!r}; known: {known}")
        return dict(self.recipes[name]) if name else {}

    def implied(self, *, in_model_dir: bool) -> Mapping[str, Any]:
        """Defaults that follow from other settings, such as a pretrained model's architecture.

        With `in_model_dir`, a run that is already in `model_dir` may have the say.
        """
        return {}

    @classmethod
    def converted(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Converts each value to its field's type, and checks it by itself."""
        kind: type = cls
        result = {}
        for name, value in values.items():
            try:
                result[name] = _validated(_adapters(kind)[name], value)
            except pydantic.ValidationError as error:
                fault = error.errors()[0]
                if isinstance(own := fault.get("ctx", {}).get("error"), InputError):
                    raise InputError(f"{name}: {own}") from None
                reason = fault["msg"].removeprefix("Input ")
                raise InputError(f"{name} {reason}; got {value!r:.80}") from None
            if isinstance(value, bool) and not isinstance(result[name], bool):
                raise InputError(f"{name} should not be true or false; got {value!r}")
        return result

    def validate(self) -> None:
        """Raises InputError for values that contradict each other."""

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
        self.require_no_rival(**{k: v for k, v in needs.items() if not self._is_usual(k)})

    def require_no_rival(self, **needs: tuple[object, str]) -> None:
        """Likewise for a setting that another one replaces, even if it was given its default."""
        for name, (counts, what) in needs.items():
            if not counts and self.asks_for(name):
                raise InputError(f"{name} would have no effect: it needs {what}")

    def __getitem__(self, name: str) -> Any:
        """Lets tf.estimator code read `params["batch_size"]`."""
        return self.as_dict()[name]

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def replace(self, **overrides: Any) -> Self:
        """A copy with these values, which count as given. Another `recipe` starts afresh."""
        changes = self.canonical(overrides)
        origin = self._origin
        is_resolved = origin.is_resolved and "recipe" not in changes
        kept = origin.given if "recipe" in changes else origin.passed
        values = {k: v for k, v in self.as_dict().items() if is_resolved or k in kept}
        return self.assemble(
            values | changes,
            {*origin.given, *changes},
            is_copy=origin.is_copy,
            is_resolved=is_resolved,
        )

    def settled(self, **values: Any) -> Self:
        """A final copy with these values. Nothing in it counts as given, so nothing is refused."""
        return self.assemble(self.as_dict() | values, (), is_resolved=True)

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
            if name in cls.moot:
                _log.warning("%s has no effect: %s", name, cls.moot[name])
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


def _validated(adapter: pydantic.TypeAdapter[Any], value: Any) -> Any:
    """Where the type refuses a text such as 1e5, it gets the whole number that this stands for."""
    try:
        return adapter.validate_python(value)
    except pydantic.ValidationError:
        spelled = _spelled_out(value)
        is_whole = isinstance(spelled, str) and re.fullmatch(r"-?\d{1,30}", spelled)
        for each in (spelled, int(spelled)) if is_whole else (spelled,):
            with contextlib.suppress(pydantic.ValidationError):
                return adapter.validate_python(each)
        raise


def _spelled_out(value: Any) -> Any:
    def digits(match: re.Match[str]) -> str:
        number = decimal.Decimal(match[0])
        return str(int(number)) if number == int(number) else match[0]

    if isinstance(value, list | tuple):
        return [_spelled_out(each) for each in value]
    return _EXPONENT.sub(digits, value) if isinstance(value, str) else value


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


@functools.cache
def _adapters(cls: Any) -> dict[str, pydantic.TypeAdapter[Any]]:
    hints = typing.get_type_hints(cls, include_extras=True)
    config = pydantic.ConfigDict(
        allow_inf_nan=False, arbitrary_types_allowed=True, coerce_numbers_to_str=True
    )
    return {
        field.name: pydantic.TypeAdapter(hints[field.name], config=config)
        for field in dataclasses.fields(cls)
    }
