"""From the logits of a question's windows to answers in the passage's own words."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from official.bert.squad_settings import SquadSettings
from official.bert.squad_windows import Windows

Logits = Mapping[int, tuple[np.ndarray, np.ndarray]]
"""Of the start and of the end, by window."""


class Candidate(NamedTuple):
    text: str
    start_logit: float
    end_logit: float
    start: int = 0
    """The place of its first character in the passage."""

    @property
    def score(self) -> float:
        return self.start_logit + self.end_logit


@dataclass(frozen=True)
class Verdict:
    text: str
    best: list[Candidate]
    """The highest score first. In version 2.0, one of them is empty."""
    null_odds: float
    """By how much no answer outscores the best one."""

    def n_best(self) -> list[dict[str, str | float]]:
        odds = np.exp([each.score - self.best[0].score for each in self.best])
        return [
            {
                "text": each.text,
                "start_logit": each.start_logit,
                "end_logit": each.end_logit,
                "probability": float(share),
            }
            for each, share in zip(self.best, odds / odds.sum(), strict=True)
        ]


def verdicts(windows: Windows, logits: Logits, params: SquadSettings) -> dict[str, Verdict]:
    """By id, for each question that has the logits of all its windows."""
    found = {}
    for number, question in enumerate(windows.questions):
        own = windows.of_question(number)
        if all(window in logits for window in own):
            found[question.id] = _verdict(windows, own, logits, params)
    return found


def _verdict(windows: Windows, own: range, logits: Logits, params: SquadSettings) -> Verdict:
    ranked = [each for w in own for each in _candidates(windows, own, w, logits[w], params)]
    by_text: dict[str, Candidate] = {}
    for each in sorted(ranked, key=lambda each: -each.score):
        by_text.setdefault(each.text, each)
    best = list(by_text.values())[: params.n_best_size]
    # A window without the answer rightly favours no answer, so only the least such vote counts.
    nulls = (Candidate("", float(logits[w][0][0]), float(logits[w][1][0])) for w in own)
    null = min(nulls, key=lambda each: each.score)
    if not best:  # an empty passage
        return Verdict("", [null], 0.0)
    odds = null.score - best[0].score
    if not params.version_2_with_negative:
        return Verdict(best[0].text, best, odds)
    text = "" if odds > params.null_score_diff_threshold else best[0].text
    return Verdict(text, sorted([*best, null], key=lambda each: -each.score), odds)


def _candidates(
    windows: Windows,
    own: range,
    window: int,
    logits: tuple[np.ndarray, np.ndarray],
    params: SquadSettings,
) -> Iterator[Candidate]:
    """The window's best spans, of those whose first token has the most context in it."""
    part, base = windows.passage_part(window), windows.first_token[window]
    starts, ends = (each[part.start : part.stop] for each in logits)
    near = _overlapping(windows, own, window, params.max_seq_length)
    firsts = np.flatnonzero(_homes(windows, near, base + np.arange(len(part))) == window)
    lasts = firsts[:, None] + np.arange(min(params.max_answer_length, len(part)))
    firsts, lasts = (
        each[lasts < len(part)] for each in np.broadcast_arrays(firsts[:, None], lasts)
    )
    passage = windows.questions[windows.question[window]].passage
    seen: set[str] = set()
    ranking = np.argsort(-(starts[firsts] + ends[lasts]), kind="stable")
    for index in itertools.takewhile(lambda _: len(seen) < params.n_best_size, ranking):
        first, last = firsts[index], lasts[index]
        start, end = int(windows.offsets[base + first, 0]), int(windows.offsets[base + last, 1])
        seen.add(text := passage[start:end].lstrip())  # a token of XLM-RoBERTa starts at its space
        yield Candidate(text, float(starts[first]), float(ends[last]), end - len(text))


def _overlapping(windows: Windows, own: range, window: int, length: int) -> range:
    """Those of a question's windows that start near enough to share a token with `window`."""
    starts, at = windows.first_token, int(windows.first_token[window])
    return range(
        bisect.bisect_left(starts, at - length, own.start, window),
        bisect.bisect_right(starts, at + length, window, own.stop),
    )


def _homes(windows: Windows, own: range, tokens: np.ndarray) -> np.ndarray:
    """For each token, the window in which it is farthest from an edge; of equals, the longer."""
    firsts = windows.first_token[own.start : own.stop, None]
    lengths = np.array([[len(windows.passage_part(window))] for window in own])
    margin = np.minimum(tokens - firsts, firsts + lengths - 1 - tokens)
    return own.start + np.where(margin < 0, -1, margin + 0.01 * lengths).argmax(axis=0)
