"""Makes pretraining examples: pairs of segments with masked words (Devlin et al., section 3.1)."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt
from tokenizers import Tokenizer

from official.bert import records, tokenization
from official.bert.sequences import truncated_lengths
from official.utils import InputError, setting
from official.utils.flags.fields import Fraction
from official.utils.flags.settings import Settings

Document = Sequence[Sequence[int]]
"""A document, as the token ids of each of its sentences."""


@dataclass(frozen=True, kw_only=True)
class ExampleSettings(Settings):
    max_seq_length: Annotated[int, Field(ge=5, le=2**16)] = setting(
        128, "Pad or truncate each record to this many tokens."
    )
    max_predictions_per_seq: Annotated[int, Field(ge=1, le=2**16)] = setting(
        20, "Mask at most this many tokens in a record."
    )
    masked_lm_prob: Annotated[float, Field(gt=0, le=1)] = setting(
        0.15, "Mask this fraction of a record's tokens."
    )
    short_seq_prob: Fraction = setting(
        0.1, "The probability of aiming at a random, shorter length for a document's records."
    )
    do_whole_word_mask: bool = setting(False, "Mask all pieces of a word together.")
    dupe_factor: PositiveInt = setting(10, "Go over the text this many times, with new masks.")
    random_seed: int = setting(12345, "Seeds the pairs, the masks and the order.")


class ExampleMaker:
    def __init__(self, tokenizer: Tokenizer, settings: ExampleSettings) -> None:
        self._settings = settings
        self._tokens = tokenization.tokens_of(tokenizer)
        if tokenization.MASK not in self._tokens:
            raise InputError(f"the vocabulary has no {tokenization.MASK}")
        marks = (tokenization.CLS, tokenization.SEP, tokenization.MASK)
        self._start, self._end, self._mask = map(self._tokens.index, marks)
        self.random = random.Random(settings.random_seed)
        self.truncated_tokens = 0

    def examples(self, document: Document, others: Sequence[Document]) -> Iterator[records.Values]:
        """Yields examples from one pass over `document`.

        Half of the second segments come from `others`.
        """
        target = room = self._settings.max_seq_length - 3
        if self.random.random() < self._settings.short_seq_prob:
            target = self.random.randint(2, room)
        start = 0
        while start < len(document):
            end = _end_of_run(document, start, target)
            middle = self.random.randint(start + 1, max(start + 1, end - 1))
            first = _joined(document[start:middle])
            is_random = middle == end or self.random.random() < 0.5
            if is_random:
                second, start = self._segment_of(others, document, target - len(first)), middle
            else:
                second, start = _joined(document[middle:end]), end
            lengths = truncated_lengths(len(first), len(second), room)
            first, second = map(self._cropped, (first, second), lengths)
            yield self._record(first, second, is_random)

    def _segment_of(self, others: Sequence[Document], own: Document, target: int) -> list[int]:
        other = self.random.choice(others)
        while other is own and len(others) > 1:
            other = self.random.choice(others)
        start = self.random.randrange(len(other))
        return _joined(other[start : _end_of_run(other, start, target)])

    def _cropped(self, ids: list[int], length: int) -> list[int]:
        """Shortens `ids` to `length`, taking each token from the front or the back at random."""
        self.truncated_tokens += len(ids) - length
        start = self.random.getrandbits(len(ids) - length).bit_count()
        return ids[start : start + length]

    def _record(self, first: list[int], second: list[int], is_random: bool) -> records.Values:
        ids = [self._start, *first, self._end, *second, self._end]
        places = self._places_to_mask(ids, len(first) + 1)
        originals = [ids[place] for place in places]
        for place in places:
            if (draw := self.random.random()) < 0.8:
                ids[place] = self._mask
            elif draw < 0.9:
                ids[place] = self.random.randrange(len(self._tokens))
        spare = self._settings.max_predictions_per_seq - len(places)
        return {
            **records.token_features(ids, len(first) + 2, self._settings.max_seq_length),
            "masked_lm_positions": places + [0] * spare,
            "masked_lm_ids": originals + [0] * spare,
            "masked_lm_weights": [1.0] * len(places) + [0.0] * spare,
            "next_sentence_labels": [int(is_random)],
        }

    def _places_to_mask(self, ids: list[int], separator: int) -> list[int]:
        settings = self._settings
        units: list[list[int]] = []
        for place in (*range(1, separator), *range(separator + 1, len(ids) - 1)):
            is_piece = settings.do_whole_word_mask and self._tokens[ids[place]].startswith("##")
            if is_piece and place not in (1, separator + 1):
                units[-1].append(place)
            else:
                units.append([place])
        self.random.shuffle(units)
        wanted = max(1, round(len(ids) * settings.masked_lm_prob))
        wanted = min(wanted, settings.max_predictions_per_seq)
        places: list[int] = []
        for unit in units:
            if len(places) + len(unit) <= wanted:
                places.extend(unit)
        return sorted(places)


def _end_of_run(document: Document, start: int, target: int) -> int:
    """The end of the fewest sentences from `start`, and at least one, that have `target` tokens."""
    end, length = start + 1, len(document[start])
    while end < len(document) and length < target:
        end, length = end + 1, length + len(document[end])
    return end


def _joined(sentences: Document) -> list[int]:
    return list(itertools.chain.from_iterable(sentences))
