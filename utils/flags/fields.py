"""How settings are declared: one at a time with `setting`, or several at once with `group`."""

import dataclasses
import enum
import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from official.utils import shipped_weights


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
Decay = Annotated[float, Field(gt=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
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


free = partial(setting, scope=Scope.FREE)
"""Declares a setting that may change whenever a run is resumed."""


class Group:
    """The base of a frozen dataclass with a few related settings, such as an optimizer's.

    A group checks and builds its own part. It may add to the lists that `Settings` has, such as
    `refused` and `source_paths`, by having class variables of the same names.
    """

    help_topic: ClassVar[str] = "The recipe"
    """The heading of its flags under `--helpfull`."""

    def validate(self, settings: Any) -> None:
        """Raises InputError for values that contradict each other, or the rest of `settings`."""


G = TypeVar("G", bound=Group)


class group(Generic[G]):
    """Adds a group's fields to a settings class, as in `sgd = group(Optimization, momentum=0.8)`.

    The fields stay flat: there is a flag `--momentum`, and a `params.momentum`. `params.sgd` is
    the group itself, with those values. A subclass repeats the line to change defaults.
    """

    def __init__(self, kind: type[G], **defaults: Any) -> None:
        self.kind, self.defaults = kind, defaults
        self.types = {
            field.name: hints[field.name]
            for hints in [typing.get_type_hints(kind, include_extras=True)]
            for field in dataclasses.fields(typing.cast(Any, kind))
        }
        if unknown := defaults.keys() - self.types.keys():
            raise TypeError(f"{kind.__name__} has no setting {min(unknown)!r}")

    def __get__(self, settings: Any, owner: Any = None) -> G:
        if settings is None:
            return typing.cast(G, self)
        return self.kind(**{name: getattr(settings, name) for name in self.types})

    def fields(self) -> Mapping[str, Any]:
        """A new dataclass field for each of the group's settings, by its name."""
        found = {}
        for field in dataclasses.fields(typing.cast(Any, self.kind)):
            about = field.metadata.get(About, About())
            if not about.topic and about.scope != Scope.MODEL:
                about = dataclasses.replace(about, topic=self.kind.help_topic)
            default = self.defaults.get(field.name, field.default)
            found[field.name] = dataclasses.field(default=default, metadata={About: about})
        return found
