"""Finds the trained weights that the package ships, which have names such as `zoo:fast-cifar10`.

Each is a run folder with its settings and one checkpoint, and without an export.
"""

from pathlib import Path

from official.utils import files
from official.utils.errors import InputError

PREFIX = "zoo:"
FOLDER = Path(__file__).resolve().with_name("weights")


def names() -> list[str]:
    """The name of each set of weights in this release."""
    return sorted(PREFIX + each.parent.name for each in FOLDER.glob("*/settings.json"))


def locate(source: str) -> str:
    """The folder that a name with `zoo:` stands for. Any other source is returned as it is."""
    if source in names():
        return str(FOLDER / source.removeprefix(PREFIX))
    if source.startswith(PREFIX) and not files.exists(source):
        raise InputError(f"this release has no weights {source}; it has {', '.join(names())}")
    return source


def name_of(source: str) -> str:
    """The name of shipped weights, from their folder. Any other source is returned as it is."""
    return PREFIX + Path(locate(source)).resolve().name if is_shipped(source) else source


def is_shipped(source: str) -> bool:
    """Whether `source` is the name or the folder of weights that the package ships."""
    return source in names() or Path(source).resolve().parent == FOLDER
