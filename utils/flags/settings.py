"""Settings are frozen dataclasses that check and convert their fields on construction."""

import dataclasses
import difflib
import enum
import functools
import logging
import os
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import BeforeValidator, Field

from official.utils.errors import InputError

_log = logging.getLogger(__name__)


def _to_path(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


def _to_items(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _to_paths(value: Any) -> Any:
    """Split at commas only, since a path may hold spaces."""
    is_text = isinstance(value, str | os.PathLike)
    return [each for each in os.fspath(value).split(",") if each] if is_text else value


Path = Annotated[str, Field(min_length=1), BeforeValidator(_to_path)]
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
    help: str = ""
    aliases: tuple[str, ...] = ()
    scope: Scope = Scope.TRAINING
    flag: bool = True


def setting(
    default: Any, help: str, *aliases: str, scope: Scope = Scope.TRAINING, flag: bool = True
) -> Any:
    """Declares a field. A subclass that only gives it another default keeps the rest.

    `flag=False` is for facts that a recipe fills in from its data.
    """
    return dataclasses.field(default=default, metadata={About: About(help, aliases, scope, flag)})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Subclasses add fields, and checks that span several fields in `validate`."""

    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Named sets of overrides, chosen with --recipe."""
    refused: ClassVar[Mapping[str, str]] = {}
    """Names that users may know from elsewhere, each with the reason why it is not accepted."""
    moot: ClassVar[Mapping[str, str]] = {}
    """Keys of others' config files that change no result here. Each gives a warning."""
    override_flags: ClassVar[tuple[str, ...]] = ("params_override",)
    """The flags that take several settings at once, as `a=1,b=2`."""

    def __post_init__(self) -> None:
        for name, value in self.converted(self.as_dict()).items():
            object.__setattr__(self, name, value)
        self.validate()

    @classmethod
    def converted(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Each value as its field's type, checked alone."""
        kind: type = cls
        result = {}
        for name, value in values.items():
            try:
                result[name] = _adapters(kind)[name].validate_python(value)
            except pydantic.ValidationError as error:
                reason = error.errors()[0]["msg"].removeprefix("Input ")
                raise InputError(f"{name} {reason}; got {value!r:.80}") from None
            if isinstance(value, bool) and not isinstance(result[name], bool):
                raise InputError(f"{name} should not be true or false; got {value!r}")
        return result

    def validate(self) -> None:
        """Raises InputError for values that contradict each other."""

    def for_export(self) -> Self:
        """The settings under which the networks are exported. They must have the same weights."""
        return self

    def require_effect(self, **needs: tuple[object, str]) -> None:
        """Refuses a setting that was given in vain. Each has (whether it counts, what it needs)."""
        unasked = self.recipes.get(getattr(self, "recipe", None) or "", {})
        for name, (counts, what) in needs.items():
            default = getattr(type(self), name)
            if not counts and getattr(self, name) not in (default, unasked.get(name, default)):
                raise InputError(f"{name} would have no effect: it needs {what}")

    def __getitem__(self, name: str) -> Any:
        """Estimator code reads `params["batch_size"]`."""
        return self.as_dict()[name]

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def replace(self, **overrides: Any) -> Self:
        return dataclasses.replace(self, **self.canonical(overrides))

    @classmethod
    def create(cls, overrides: Mapping[str, Any]) -> Self:
        """The defaults, then the recipe that `overrides` names, then `overrides`."""
        values = cls.canonical(overrides)
        name = values.get("recipe")
        if name is None:
            return cls(**values)
        if not isinstance(name, str) or name not in cls.recipes:
            raise InputError(f"unknown recipe {name!r}; known: {', '.join(cls.recipes) or 'none'}")
        return cls(**{**cls.recipes[name], **values})

    @classmethod
    def canonical(cls, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """`overrides` under the fields' own names. An unknown name is an error.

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
        """Each field's own name, by that and by its aliases."""
        described = cls.describe()
        aliases = {alias: name for name, about in described.items() for alias in about.aliases}
        return aliases | {name: name for name in described}

    @classmethod
    def describe(cls) -> dict[str, About]:
        described = {field.name: About() for field in dataclasses.fields(cls)}
        for base in reversed(cls.__mro__):
            for name, field in vars(base).get("__dataclass_fields__", {}).items():
                if About in field.metadata:
                    described[name] = field.metadata[About]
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
