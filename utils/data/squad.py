"""Reads SQuAD 1.1 and 2.0 files, and scores answers as their official scripts do."""

import array
import hashlib
import logging
import os
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from official.utils import files
from official.utils.data.packed import Packed
from official.utils.data.text import json_stream
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_KINDS = {list: "a list", str: "text", int: "a whole number", bool: "true or false"}


class Answer(NamedTuple):
    text: str
    start: int
    """The offset of the answer in the passage, in characters."""


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    passage: str
    answers: tuple[Answer, ...] = ()
    is_impossible: bool | None = None
    """None in version 1.1, which has no such questions."""

    @property
    def is_labelled(self) -> bool:
        return bool(self.answers or self.is_impossible)

    def answer_tokens(self, offsets: np.ndarray) -> tuple[int, int] | None:
        """Returns the first answer's first and last token, given each token's character range."""
        if not self.answers:
            return None
        text, start = self.answers[0]
        inside = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < start + len(text)))
        return (int(inside[0]), int(inside[-1])) if len(inside) else None


def read(path: files.PathLike, *, verbose: bool = False) -> list[Question]:
    """Returns every question, in order, with each answer's `start` pointing at its text.

    The file may be nested, as published, or have a row for each question, as the `datasets`
    library saves it. A wrong `answer_start` is moved to the nearest place where the passage has the
    answer. There is one warning for the file, or with `verbose` one for each such question.
    """
    return list(read_packed(path, verbose=verbose))


def read_packed(path: files.PathLike, *, verbose: bool = False) -> Sequence[Question]:
    """Like `read`, but the questions take less memory than their file, and cannot be changed."""
    parser = _Parser(os.fspath(path), locate=True)
    questions = parser.questions()
    for name in parser.moved if verbose else parser.moved[:1]:
        _log.warning(
            "%s: answer_start is wrong in %d questions, such as %s; the answer's nearest place in "
            "the passage is used",
            *(parser.path, len(parser.moved), name),
        )
    return questions


def each_text(*parts: Iterable[Question]) -> Iterator[str]:
    """Yields each different passage and question of all the parts once."""
    seen, passage = set(), None
    for each in (question for part in parts for question in part):
        for text in (each.text,) if each.passage == passage else (each.passage, each.text):
            if (key := text_key(text)) not in seen:
                seen.add(key)
                yield text
        passage = each.passage


def text_key(text: str) -> bytes:
    """Returns a short hash of a text, to use as a key that takes less memory than the text."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=14).digest()


def require_labels(questions: Sequence[Question], path: str) -> None:
    if unlabelled := next((each for each in questions if not each.is_labelled), None):
        raise InputError(f"{path}, question {unlabelled.id}: no answers, and not is_impossible")


def score(
    dataset_path: files.PathLike, predictions: Mapping[str, str] | files.PathLike
) -> dict[str, float]:
    """Returns `exact_match` and `f1`, as fractions. A question without a prediction is wrong.

    `predictions` maps each question's id to its answer, or is the path of a JSON file that does.
    """
    questions = _Parser(os.fspath(dataset_path), locate=False).questions()
    require_labels(questions, os.fspath(dataset_path))
    texts = (
        predictions if isinstance(predictions, Mapping) else files.read_json(os.fspath(predictions))
    )
    if not (isinstance(texts, Mapping) and all(isinstance(each, str) for each in texts.values())):
        raise InputError(
            f"predictions must map each question's id to a text; got {predictions!s:.80}"
        )
    if missing := [each.id for each in questions if each.id not in texts]:
        _log.warning("%d questions have no prediction, such as %s", len(missing), missing[0])
    return score_questions(questions, texts)


def score_questions(questions: Sequence[Question], texts: Mapping[str, str]) -> dict[str, float]:
    exact = f1 = 0.0
    for question in questions:
        if question.id in texts:
            guess, truths = _words(texts[question.id]), [_words(a.text) for a in question.answers]
            is_v2 = question.is_impossible is not None
            truths = ([each for each in truths if each] or [[]]) if is_v2 else truths
            exact += guess in truths
            f1 += 1.0 if is_v2 and guess in truths else max(_f1(guess, each) for each in truths)
    return {"exact_match": exact / len(questions), "f1": f1 / len(questions)}


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(guess: list[str], truth: list[str]) -> float:
    shared = (Counter(guess) & Counter(truth)).total()
    return 2 * shared / (len(guess) + len(truth)) if shared else 0.0


class _Parser:
    """Reads one file, an article or a row at a time."""

    def __init__(self, path: str, *, locate: bool) -> None:
        self.path, self._locate = path, locate
        self.moved: list[str] = []
        self._hashes = array.array("q")
        self._passage = ""
        self._has_answers = self._has_empty_lists = False

    def questions(self) -> Sequence[Question]:
        questions = Packed(self._rows(), self._question)
        if not questions:
            raise InputError(f"{self.path}: holds no questions")
        hashes, self._hashes = np.sort(self._hashes), array.array("q")
        if shared := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()):
            counts = Counter(each.id for each in questions if hash(each.id) in shared)
            name, count = counts.most_common(1)[0]
            if count > 1:
                raise InputError(f"{self.path}: {count} questions have the id {name!r:.80}")
        return questions

    def _question(
        self, name: str, text: str, passage: str, answers: Any, impossible: Any, has_lists: bool
    ) -> Question:
        """Empty lists mean no answer, unless all are empty, as in a test set without labels."""
        if has_lists and impossible is None and self._has_empty_lists and self._has_answers:
            impossible = not answers
        return Question(name, text, passage, tuple(Answer(*each) for each in answers), impossible)

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        for article, (line, fields) in enumerate(json_stream.objects(self.path)):
            place = f"the row in line {line}"
            if isinstance(fields.get("paragraphs"), list):
                for number, each in enumerate(fields["paragraphs"]):
                    yield from self._paragraph(each, f"data[{article}].paragraphs[{number}]")
            elif fields.keys() & {"context", "question"}:
                yield self._row(fields, self._field(fields, "context", str, place), place)
            else:
                raise InputError(
                    f"{self.path}: line {line} needs 'data' or 'paragraphs' as a list, or else a "
                    f"'context' and a 'question'; it has the keys {list(fields)!s:.100}"
                )

    def _paragraph(self, paragraph: Any, place: str) -> Iterator[tuple[Any, ...]]:
        passage = self._field(paragraph, "context", str, place)
        for number, each in enumerate(self._field(paragraph, "qas", list, place)):
            yield self._row(each, passage, f"{place}.qas[{number}]")

    def _row(self, item: Any, passage: str, place: str) -> tuple[Any, ...]:
        if passage != self._passage:  # Rows that share one object are packed with one copy.
            self._passage = passage
        name = self._field(item, "id", str, place)
        place = f"question {name}" if ".qas[" in place else f"{place}, question {name}"
        has_lists = isinstance(item.get("answers"), dict)
        answers = [
            (self._field(each, "text", str, place), self._field(each, "answer_start", int, place))
            for each in self._listed_answers(item, place)
        ]
        impossible = self._field(item, "is_impossible", bool, place, required=False)
        answers = [] if impossible else answers
        if self._locate:
            given, answers = answers, [self._relocated(*each, place) for each in answers]
            self.moved += [name] if given != answers else []
        self._hashes.append(hash(name))
        self._has_answers |= bool(answers)
        self._has_empty_lists |= has_lists and not answers
        text = self._field(item, "question", str, place)
        return name, text, self._passage, answers, impossible, has_lists

    def _listed_answers(self, item: dict[str, Any], place: str) -> list[Any]:
        """The `datasets` library stores a list of texts and a list of starts."""
        if not isinstance(lists := item.get("answers"), dict):
            return self._field(item, "answers", list, place, required=False) or []
        texts, starts = (self._field(lists, key, list, place) for key in ("text", "answer_start"))
        if len(texts) != len(starts):
            raise InputError(
                f"{self.path}: {place} has {len(texts)} answers, but {len(starts)} answer_start"
            )
        return [{"text": a, "answer_start": b} for a, b in zip(texts, starts, strict=True)]

    def _relocated(self, text: str, start: int, place: str) -> tuple[str, int]:
        before = self._passage.rfind(text, 0, max(0, start) + len(text))
        after = self._passage.find(text, max(0, start))
        if not text.strip() or before == after == -1:
            raise InputError(f"{self.path}, {place}: the answer {text!r:.80} is not in its passage")
        return text, min({before, after} - {-1}, key=lambda each: (abs(each - start), each))

    def _field(self, item: Any, key: str, kind: type, place: str, required: bool = True) -> Any:
        if not isinstance(item, dict):
            raise InputError(f"{self.path}: {place} must be a JSON object")
        value = item.get(key)
        if key == "id" and isinstance(value, int):
            value = str(value)
        elif kind is int and isinstance(value, float) and value.is_integer():  # as pandas writes
            value = int(value)
        if not isinstance(value, kind) and (required or value is not None):
            raise InputError(
                f"{self.path}: {place} needs {key!r} as {_KINDS[kind]}; got {value!r:.60}"
            )
        # JSON can hold half a surrogate pair, which is no character.
        return value.encode(errors="replace").decode() if isinstance(value, str) else value
