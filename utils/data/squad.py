"""Reads SQuAD 1.1 and 2.0 files, and scores answers as their official scripts do."""

import logging
import os
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from official.utils import files
from official.utils.errors import InputError

_log = logging.getLogger(__name__)

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_KINDS = {list: "a list", str: "text", int: "a whole number", bool: "true or false"}


class Answer(NamedTuple):
    text: str
    start: int
    """In characters of the passage."""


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
        """The first answer's first and last token, given each token's range of characters."""
        if not self.answers:
            return None
        text, start = self.answers[0]
        inside = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < start + len(text)))
        return (int(inside[0]), int(inside[-1])) if len(inside) else None


def read(path: files.PathLike, *, verbose: bool = False) -> list[Question]:
    """Every question, in order, with each answer's `start` pointing at its text.

    An answer that stands elsewhere in its passage is moved to the nearest such place, with a
    warning: one for the file, or with `verbose` one for each.
    """
    path = os.fspath(path)
    stored = _parse(path)
    questions = [replace(each, answers=tuple(_located(each, path))) for each in stored]
    moved = [old.id for old, new in zip(stored, questions, strict=True) if old != new]
    for name in moved if verbose else moved[:1]:
        _log.warning(
            "%s: answer_start misses the answer in %d questions, such as %s; its nearest place in "
            "the passage is used",
            *(path, len(moved), name),
        )
    return questions


def distinct_texts(questions: Sequence[Question]) -> list[str]:
    """Each passage and each question once, in order."""
    return list(dict.fromkeys(text for each in questions for text in (each.passage, each.text)))


def require_labels(questions: Sequence[Question], path: str) -> None:
    if unlabelled := next((each for each in questions if not each.is_labelled), None):
        raise InputError(f"{path}, question {unlabelled.id}: no answers, and not is_impossible")


def score(
    dataset_path: files.PathLike, predictions: Mapping[str, str] | files.PathLike
) -> dict[str, float]:
    """`exact_match` and `f1`, as fractions. `predictions` is, or holds, a text for each id.

    A question without a prediction counts as wrong.
    """
    questions = _parse(os.fspath(dataset_path))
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


def _located(question: Question, path: str) -> Iterator[Answer]:
    for text, start in question.answers:
        before = question.passage.rfind(text, 0, max(0, start) + len(text))
        after = question.passage.find(text, max(0, start))
        if not text.strip() or before == after == -1:
            raise InputError(
                f"{path}, question {question.id}: the answer {text!r:.80} is not in its passage"
            )
        yield Answer(text, min({before, after} - {-1}, key=lambda each: (abs(each - start), each)))


def _parse(path: str) -> list[Question]:
    def field(item: Any, key: str, kind: type, place: str, required: bool = True) -> Any:
        if not isinstance(item, dict):
            raise InputError(f"{path}: {place} must be a JSON object")
        value = item.get(key)
        value = str(value) if key == "id" and isinstance(value, int) else value
        if not isinstance(value, kind) and (required or value is not None):
            raise InputError(f"{path}: {place} needs {key!r} as {_KINDS[kind]}; got {value!r:.60}")
        # JSON can hold half a surrogate pair, which is no character.
        return value.encode(errors="replace").decode() if isinstance(value, str) else value

    def question(item: Any, passage: str, place: str) -> Question:
        name = field(item, "id", str, place)
        place = f"question {name}"
        answers = tuple(
            Answer(field(each, "text", str, place), field(each, "answer_start", int, place))
            for each in field(item, "answers", list, place, required=False) or ()
        )
        impossible = field(item, "is_impossible", bool, place, required=False)
        text = field(item, "question", str, place)
        return Question(name, text, passage, () if impossible else answers, impossible)

    questions = []
    for a, article in enumerate(field(files.read_json(path), "data", list, "the top level")):
        for p, paragraph in enumerate(field(article, "paragraphs", list, f"data[{a}]")):
            place = f"data[{a}].paragraphs[{p}]"
            passage, items = (
                field(paragraph, "context", str, place),
                field(paragraph, "qas", list, place),
            )
            questions += [
                question(each, passage, f"{place}.qas[{q}]") for q, each in enumerate(items)
            ]
    if not questions:
        raise InputError(f"{path}: holds no questions")
    name, count = Counter(each.id for each in questions).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path}: {count} questions have the id {name!r:.80}")
    return questions
