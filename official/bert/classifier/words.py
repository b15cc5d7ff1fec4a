"""Splits raw text into words in the way that a tagger's data was split.

A run records which words with punctuation its data keeps whole: the words themselves, such as
`Mr.`, and their shapes, so that `U.S.` also speaks for `U.K.`. Any other mark is a word of its own.

The record is the run's assets/whole_words.txt. A text that ends in ` .` is split only at spaces.
"""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from tokenizers import Regex, pre_tokenizers

from official.utils import files
from official.utils.training.weights.trained_run import TrainedRun

RECORD = "assets/whole_words.txt"
"""The file in a run folder with those words, and with each shape after a space."""

_PIECES = pre_tokenizers.Sequence(
    [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(r"\p{Han}"), "isolated")]
)
_MOST_PIECES = 32
_WORDS_FOR_AN_OUTER_MARK = 20  # `Mr.` and `Inc.` alone do not show that `Paris.` is one word
_IS_ALREADY_SPLIT = re.compile(r"\s\.(\s+[\"')]+)*\s*$")


def _shape(word: str) -> str:
    """Writes a number as 0, a lone letter as x, and several letters as w."""
    letters = re.sub(r"[^\W\d_\u3400-\u9fff]+", lambda run: "w" if run[0][1:] else "x", word)
    return " " + re.sub(r"\d+", "0", letters)


def kept_whole(sentences: Iterable[Sequence[str]]) -> set[str]:
    """The words and the shapes that occur as one word at least as often as they do as two."""
    words, neighbours = Counter[str](), Counter[str]()
    for sentence in sentences:
        words.update(sentence)
        pairs = itertools.pairwise(sentence)
        neighbours.update(a + b for a, b in pairs if not (a[-1:] + b[:1]).isalnum())
    joined = [word for word in words if len(_PIECES.pre_tokenize_str(word)) > 1]
    whole, split = Counter(map(_shape, joined)), Counter(map(_shape, neighbours))
    for shape in whole:
        split[shape] += 0 if re.search(r"[wx0][^wx0]+[wx0]", shape) else _WORDS_FOR_AN_OUTER_MARK
    shapes = {shape for shape, count in whole.items() if count >= split[shape]}
    return shapes | {word for word in joined if words[word] >= neighbours[word]}


def to_files(whole: Collection[str]) -> dict[str, str]:
    return {RECORD: "".join(f"{each}\n" for each in sorted(whole))}


def of_run(run: TrainedRun) -> set[str]:
    """What a run has recorded. One with no record splits at every mark."""
    path = run.file(RECORD)
    return set(files.read_text(path).split("\n")) - {""} if files.exists(path) else set()


def spans(text: str, whole: Collection[str]) -> Iterator[tuple[int, int]]:
    """Where each word starts and ends. It is the longest run of pieces that `whole` allows.

    A text whose last full stop stands alone has been split already, and is taken as it is.
    """
    is_split = bool(whole and _IS_ALREADY_SPLIT.search(text))
    for chunk in re.finditer(r"\S+", text):
        pieces = [place for _, place in _PIECES.pre_tokenize_str(chunk[0])]
        number = 0
        while number < len(pieces):
            start, last = pieces[number][0], number
            for other in range(number + 1, min(number + _MOST_PIECES, len(pieces))):
                word = chunk[0][start : pieces[other][1]]
                last = other if is_split or word in whole or _shape(word) in whole else last
            yield chunk.start() + start, chunk.start() + pieces[last][1]
            number = last + 1
