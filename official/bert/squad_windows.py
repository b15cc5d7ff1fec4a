"""Cuts each passage into overlapping windows that fit the model beside their question."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from official.bert import sequences, tokenization
from official.bert.sequences import Sequences
from official.bert.squad_settings import SquadSettings
from official.utils.data import cache
from official.utils.data.buckets import starts_of_windows
from official.utils.data.input_fn import InputFn
from official.utils.data.squad import Question

_FORMAT = 1  # of the cached arrays


@dataclass(frozen=True)
class Windows:
    """The arrays have a row for each window, in the order of the questions, unless they say."""

    questions: Sequence[Question]
    sequences: Sequences
    question: np.ndarray
    first_token: np.ndarray
    """The row in `offsets` of the window's first passage token."""
    targets: np.ndarray
    """The places of the answer's first and last token; of [CLS] if it is not in the window."""
    offsets: np.ndarray
    """For each token of each passage, its first character and the one after its last."""
    truncated: np.ndarray
    """For each question, whether it was."""

    def input_fn(self, is_training: bool, batch_size: int, params: SquadSettings) -> InputFn:
        columns = {
            "start_positions": self.targets[:, 0],
            "end_positions": self.targets[:, 1],
            "window": np.arange(len(self.question), dtype=np.int32),
        }
        return partial(
            self.sequences.batches, is_training, batch_size, params=params, columns=columns
        )

    def unreachable(self) -> list[Question]:
        """Those whose answer is whole in none of their windows."""
        reached = set(self.question[self.targets[:, 0] > 0].tolist())
        return [each for n, each in enumerate(self.questions) if each.answers and n not in reached]

    def of_question(self, number: int) -> range:
        return range(*np.searchsorted(self.question, [number, number + 1]))

    def passage_part(self, window: int) -> range:
        """The places of the passage's tokens in the window's sequence."""
        return range(self.sequences.first_lengths[window], self.sequences.lengths[window] - 1)


def cut(questions: Sequence[Question], tokenizer: Tokenizer, params: SquadSettings) -> Windows:
    params.require_room_for_passage()
    key = cache.fingerprint(
        *(_FORMAT, tokenization.digest(tokenizer)),
        *(params.max_seq_length, params.max_query_length, params.doc_stride),
        [(each.text, each.passage, each.answers[:1]) for each in questions],
    )
    arrays = dict(cache.arrays(f"squad-{key}", lambda: _cut(questions, tokenizer, params)))
    rows = Sequences(*map(arrays.pop, ("ids", "lengths", "first_lengths")))
    return Windows(questions, rows, **arrays)


def _cut(
    questions: Sequence[Question], tokenizer: Tokenizer, params: SquadSettings
) -> cache.Arrays:
    texts = list(dict.fromkeys(each.passage for each in questions))
    passages, total = {}, 0
    for text, encoded in zip(texts, sequences.encode(tokenizer, texts), strict=True):
        passages[text] = (encoded.ids, np.array(encoded.offsets, np.int32).reshape(-1, 2), total)
        total += len(encoded)
    pairs, table, truncated = [], [], []
    for number, encoded in enumerate(sequences.encode(tokenizer, [q.text for q in questions])):
        ids, offsets, base = passages[questions[number].passage]
        asked = encoded.ids[: params.max_query_length]
        truncated.append(len(encoded) > len(asked))
        room = params.max_seq_length - len(asked) - 3
        first, last = questions[number].answer_tokens(offsets) or (-1, -1)
        for start in starts_of_windows(len(ids), room, params.doc_stride):
            shift = len(asked) + 2 - start
            is_inside = start <= first and last < start + room
            pairs.append((asked, ids[start : start + room]))
            table.append(
                (number, base + start, (first + shift) * is_inside, (last + shift) * is_inside)
            )
    columns = np.array(table, np.int32)
    return vars(Sequences.of(tokenizer, pairs)) | {
        "question": columns[:, 0],
        "first_token": columns[:, 1],
        "targets": columns[:, 2:],
        "offsets": np.concatenate([offsets for _, offsets, _ in passages.values()]),
        "truncated": np.array(truncated),
    }
