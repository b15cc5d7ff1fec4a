"""The names that people give to the splits of a dataset, as folders or as files."""

import re
from collections.abc import Iterable, Sequence

from official.utils import files
from official.utils.errors import InputError

WORDS = {
    "train": ("train", "training"),
    "validation": ("val|validation", "valid", "dev", "development", "testa", "eval|evaluation"),
    "test": ("test", "testing", "testb", "eval|evaluation"),
}
"""For each split, the words that name it, the likeliest first. CoNLL has testa and testb."""

_ANY = "|".join(word for words in WORDS.values() for word in words)
_NAME = re.compile(rf"(|.*[^a-z])({_ANY})((?:set|data|images|labels)?(?:[^a-z].*)?)")


def split_of(name: str) -> str | None:
    """The split that a name mentions, as `train-jpg` and `seg_test` do."""
    word = match[2] if (match := _NAME.fullmatch(name.lower())) else ""
    return next((split for split in WORDS if re.fullmatch("|".join(WORDS[split]), word)), None)


def find(folder: str, names: Iterable[str], split: str, ends: Sequence[str] = ("",)) -> str | None:
    """The path of the train, validation or test split, among those `names` that have one of `ends`.

    A name may hold more than its word if the training split's holds the same: `seg_test` goes with
    `seg_train`, but `dev_old` does not go with `train`.
    """
    stems = {n: n.lower().removesuffix(e) for n in names for e in ends if n.lower().endswith(e)}
    parts = {name: match for name, stem in stems.items() if (match := _NAME.fullmatch(stem))}
    forms = {match.group(1, 3) for match in parts.values() if match[2] in WORDS["train"]}
    forms = {("", ""), *(forms if len(forms) == 1 else ())}
    taken = find(folder, stems, "validation", ends) if split == "test" else None
    words = {files.join(folder, n): m[2] for n, m in parts.items() if m.group(1, 3) in forms}
    for wanted in WORDS[split]:
        paths = [path for path in words if re.fullmatch(wanted, words[path]) and path != taken]
        if len(paths) > 1:
            raise InputError(f"both {paths[0]} and {paths[1]} exist; keep one of them")
        if paths:
            return paths[0]
    return None
