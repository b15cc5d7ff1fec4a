"""Splits text into words, and gives them ids and, from a GloVe or fastText file, vectors.

A token is a run of word characters, or one other mark. It is looked up as written, and then in
lower case. Unknown words share one learned vector, but keep their characters.
"""

import logging
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from official.models.qanet import UNKNOWN
from official.utils import InputError, files
from official.utils.data.text import text_files

_log = logging.getLogger(__name__)

VOCABULARY_FILE = "assets/vocab.txt"
"""Where a run folder keeps its vocabulary."""
TOKEN = re.compile(r"\w+|[^\w\s]")
COMMON_WORDS = 50_000
"""A vocabulary has this many at most, apart from the data's words in a vectors file."""
MAX_VECTOR_SIZE = 4096
_RESERVED = ("<padding>", "<unknown>")  # which no text is split into


@dataclass(frozen=True)
class Vocabulary:
    words: Sequence[str]
    """A word's id is its place in this list."""
    vectors: np.ndarray | None = None

    @classmethod
    def learned(cls, texts: Iterable[str]) -> "Vocabulary":
        """Takes the commonest words, in lower case. Those seen once train the UNKNOWN vector."""
        counts = Counter(word.lower() for text in texts for word in TOKEN.findall(text))
        return cls([*_RESERVED, *(w for w, count in counts.most_common(COMMON_WORDS) if count > 1)])

    @classmethod
    def of_vectors(cls, path: str, texts: Iterable[str]) -> "Vocabulary":
        """The file's first words, which are its commonest, and any others that `texts` have."""
        wanted = {word for text in texts for word in TOKEN.findall(text)}
        found: dict[str, np.ndarray] = {}
        for word, vector in _read_vectors(path, wanted | {word.lower() for word in wanted}):
            found.setdefault(word, vector)
        if not found:
            raise InputError(f"{path}: holds no word vectors")
        vectors = np.pad(np.stack(list(found.values())), [(len(_RESERVED), 0), (0, 0)])
        _log.info("%s: %d vectors of size %d are used", path, len(found), vectors.shape[1])
        return cls([*_RESERVED, *found], vectors)

    @classmethod
    def read(cls, path: str) -> "Vocabulary":
        return cls([line for _, line in text_files.lines(path, is_utf_8=True)])

    def as_text(self) -> str:
        return "".join(f"{word}\n" for word in self.words)

    def ids(self, tokens: Iterable[str]) -> np.ndarray:
        """Looks each token up as it is written, and then in lower case."""
        known = {word: number for number, word in enumerate(self.words)}
        return np.array([known.get(t) or known.get(t.lower(), UNKNOWN) for t in tokens], np.int32)


def _read_vectors(path: str, wanted: Container[str]) -> Iterator[tuple[str, np.ndarray]]:
    """A line is a word and its numbers. fastText's files begin with the counts of both."""
    promised = size = count = 0
    for number, line in text_files.lines(path, is_utf_8=True):
        place, fields = f"{path}, line {number}", line.replace("\t", " ").strip(" ").split(" ")
        fields = list(filter(None, fields)) if "" in fields else fields
        if not fields:
            continue
        if not size and len(fields) == 2 and all(map(str.isdecimal, fields)):
            promised, size = map(int, fields)
            continue
        size, count = size or len(fields) - 1, count + 1
        if not 0 < size <= MAX_VECTOR_SIZE:
            raise InputError(
                f"{place}: needs a word and 1 to {MAX_VECTOR_SIZE} numbers, with spaces"
            )
        # GloVe has a few words with spaces in them, such as ". . .".
        if len(fields) <= size or (len(fields) > size + 1 and _is_number(fields[-size - 1])):
            raise InputError(f"{place}: has {len(fields) - 1} numbers, and the lines before {size}")
        if len(fields) == size + 1 and (count <= COMMON_WORDS or fields[0] in wanted):
            yield fields[0], _vector(fields[1:], place)
    if count < promised:
        _log.warning(
            "%s has %d of the %d words that its first line promises", path, count, promised
        )


def _vector(fields: list[str], place: str) -> np.ndarray:
    with files.as_input_error(place, ValueError), np.errstate(over="ignore"):
        vector = np.array(fields, np.float32)
    if not np.isfinite(vector).all():
        raise InputError(f"{place}: has a number that is not finite")
    return vector


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text))
