"""Token tagging: its sequences, and its score, the F1 of whole entities.

An example's `text_a` holds its words and its `label` their tags, with a line feed between them.
"""

import array
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, pre_tokenizers

from official.bert import sequences, tokenization
from official.bert.classifier import tasks
from official.bert.classifier.tasks import InputExample
from official.bert.sequences import Sequences
from official.utils.data.packed import chunks
from official.utils.logs import per_class
from official.utils.training.classification import ClassCounts

NO_TAG = -1
"""The label of padding, of marks, and of the tokens after a word's first."""
OUTSIDE = "O"

_SCHEME = re.compile(r"([BIMESLU])(?:[-_](.*))?")

Rows = Mapping[str, np.ndarray]


class Entity(NamedTuple):
    kind: str
    start: int
    end: int
    """The place after its last word."""


def tags_in(examples: Iterable[InputExample]) -> tuple[str, ...]:
    """The tags that occur in the examples, sorted, with O first."""
    found = {tag for each in examples for tag in (each.label or "").split("\n")}
    return tuple(sorted(found, key=lambda tag: (tag != OUTSIDE, tag)))


def convert(
    examples: Sequence[InputExample], tokenizer: Tokenizer, tags: Sequence[str], length: int
) -> tuple[Sequences, dict[str, np.ndarray]]:
    """Tokenizes sentences. A long one is cut between words into several sequences.

    The columns are each sequence's `sentence` and `row`, and `label_ids` for each token. Words
    without tags get the first of `tags`.
    """
    number_of = tasks.label_numbers(tags)
    labels, owners, room = array.array("i"), array.array("i"), length - 2
    unknown = [tokenization.unknown_id(tokenizer)]
    space = " " * isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel)

    def pairs() -> Iterator[tuple[list[int], list[int]]]:
        for chunk in chunks(enumerate(examples)):
            words = [space + word for _, each in chunk for word in each.text_a.split("\n")]
            encoded = sequences.encode(tokenizer, words, offsets=False)
            for sentence, each in chunk:
                parts: list[tuple[list[int], list[int]]] = [([], [])]
                untagged = [tags[0]] * (each.text_a.count("\n") + 1)
                for tag in untagged if each.label is None else each.label.split("\n"):
                    ids = next(encoded).ids[:room] or unknown
                    if len(parts[-1][0]) + len(ids) > room:
                        parts.append(([], []))
                    parts[-1][0].extend(ids)
                    parts[-1][1].extend([number_of(tag, each.place), *[NO_TAG] * (len(ids) - 1)])
                for ids, own in parts:
                    labels.extend([NO_TAG, *own, NO_TAG])
                    owners.append(sentence)
                    yield ids, []

    rows = Sequences.of(tokenizer, pairs())
    columns = {"sentence": np.asarray(owners), "row": np.arange(len(rows), dtype=np.int32)}
    return rows, columns | {"label_ids": np.asarray(labels)}


def by_sentence(rows: Rows, *names: str) -> dict[int, list[np.ndarray]]:
    """For each sentence in a model's predictions, the values of `names` at its words."""
    count = len(rows["label_ids"])
    owners, parts = rows.get("sentence", np.arange(count)), dict[int, list[int]]()
    for row in np.argsort(rows.get("row", np.arange(count))):
        parts.setdefault(int(owners[row]), []).append(row)
    is_word = rows["label_ids"] != NO_TAG
    return {number: [rows[n][own][is_word[own]] for n in names] for number, own in parts.items()}


def entities(tags: Iterable[str]) -> list[Entity]:
    """Finds entities as CoNLL's script does. A tag with no prefix is an entity of one word."""
    found: list[Entity] = []
    is_open = False
    for place, tag in enumerate(tags):
        match = _SCHEME.fullmatch(tag)
        prefix, kind = (match[1], match[2] or "") if match else ("S", tag)
        if is_open and prefix in "IMEL" and found[-1].kind == kind:
            found[-1] = found[-1]._replace(end=place + 1)
        elif tag != OUTSIDE:
            found.append(Entity(kind, place, place + 1))
        is_open = prefix in "BIM"
    return found


class Comparison:
    """The true and the predicted entities of each sentence in an evaluation's predictions."""

    def __init__(self, rows: Rows, tags: Sequence[str]) -> None:
        self.entities = {
            number: [{*entities(tags[each] for each in side)} for side in both]
            for number, both in by_sentence(rows, "label_ids", "classes").items()
        }
        hits, guessed, true = (
            Counter(e.kind for both in self.entities.values() for e in choose(*both))
            for choose in (set.intersection, lambda _, guess: guess, lambda truth, _: truth)
        )
        self.kinds = sorted(true | guessed)
        self.counts = ClassCounts(
            *(np.array([each[kind] for kind in self.kinds]) for each in (hits, guessed, true))
        )

    def scores(self) -> dict[str, float]:
        """The precision, recall and F1 of all entities together."""
        pooled = self.counts.pooled().scores()
        found = {name: float(np.nan_to_num(value[0])) for name, value in pooled.items()}
        return found | {"eval_examples": len(self.entities)}

    def to_files(self, examples: Sequence[InputExample], data: object) -> dict[str, str]:
        """The results for each kind of entity, and the sentences with the most mistakes."""
        faults = Counter({n: len(truth ^ guess) for n, (truth, guess) in self.entities.items()})
        worst = [number for number, _ in (+faults).most_common(per_class.MISTAKES)]
        mistakes = [self._mistake(examples[number], *self.entities[number]) for number in worst]
        return per_class.to_files(self.kinds, self.counts, {}, mistakes, {"data": str(data)})

    @staticmethod
    def _mistake(example: InputExample, truth: set[Entity], guess: set[Entity]) -> dict[str, str]:
        words = example.text_a.split("\n")

        def listed(own: set[Entity]) -> str:
            ordered = sorted(own, key=lambda each: each.start)
            return ", ".join(f"{' '.join(words[e.start : e.end])} = {e.kind}" for e in ordered)

        label, other = listed(truth - guess) or "nothing", listed(guess - truth) or "nothing"
        return {"input": example.place, "label": label, "guess": other, "text": " ".join(words)}
