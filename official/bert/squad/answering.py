"""Turns the logits of a question's windows into its answer, and scores and writes answers."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field, PositiveInt

from official.bert import reports
from official.bert.settings import BertSettings
from official.bert.squad.windowing import Windows
from official.utils import InputError, Outcome, files
from official.utils.data import squad
from official.utils.data.input_fn import InputFn
from official.utils.flags.fields import Group, free

Logits = Mapping[int, tuple[np.ndarray, np.ndarray]]
"""The start logits and the end logits, by the number of their window."""


@dataclass(frozen=True, kw_only=True)
class Answering(Group):
    """How answers are chosen from the model's logits."""

    help_topic: ClassVar[str] = "Questions and answers"
    evaluation_settings: ClassVar[tuple[str, ...]] = (
        *("n_best_size", "max_answer_length", "null_score_diff_threshold"),
    )

    n_best_size: Annotated[int, Field(ge=1, le=1000)] = free(
        20, "How many candidate answers to keep for each question."
    )
    max_answer_length: PositiveInt = free(30, "Give answers of at most this many tokens.")
    null_score_diff_threshold: float = free(
        0.0, "Give no answer when the score for none exceeds the best answer's by more than this."
    )

    def validate(self, settings: BertSettings) -> None:
        # Without do_train, version_2_with_negative may yet come from the run folder.
        has_effect = settings.version_2_with_negative or not settings.do_train
        settings.require_effect(null_score_diff_threshold=(has_effect, "version_2_with_negative"))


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
    """The answer to one question."""

    text: str
    best: list[Candidate]
    """The best candidates, the highest score first. In version 2.0, one of them is empty."""
    null_odds: float
    """The score for giving no answer, minus that of the best answer."""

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


def verdicts(windows: Windows, logits: Logits, params: BertSettings) -> dict[str, Verdict]:
    """The answer, by question id, to each question that has the logits of all its windows."""
    found = {}
    for number, question in enumerate(windows.questions):
        own = windows.of_question(number)
        if all(window in logits for window in own):
            found[question.id] = _verdict(windows, own, logits, params)
    return found


def scores(
    windows: Windows, rows: Mapping[str, np.ndarray], labels: Any, params: BertSettings
) -> dict[str, float]:
    """Exact match and F1 of an evaluation's predictions, as SQuAD's official script has them."""
    texts = {name: each.text for name, each in verdicts(windows, _logits(rows), params).items()}
    if not texts:
        raise InputError("max_eval_steps ends before the last window of the first question")
    answered = [each for each in windows.questions if each.id in texts]
    return squad.score_questions(answered, texts) | {"eval_examples": len(answered)}


def prediction_files(params: BertSettings) -> dict[str, Callable[[Verdict], Any]]:
    """The files that do_predict writes, each with what it says of a question."""
    contents: dict[str, Callable[[Verdict], Any]] = {
        "predictions.json": lambda verdict: verdict.text,
        "nbest_predictions.json": Verdict.n_best,
    }
    if params.version_2_with_negative:
        contents["null_odds.json"] = lambda verdict: verdict.null_odds
    return contents if params.do_predict else {}


def outputs(
    windows: Windows | None, input_fn: InputFn, params: BertSettings, outcome: Outcome
) -> dict[str, str]:
    """The text of each file that a run ends with. `input_fn` gives the batches of `windows`."""
    texts = reports.of_outcome(outcome)
    if windows and params.do_predict:
        logits = _logits(outcome.predictions) if outcome.predictions else {}
        if len(logits) < len(windows.sequences):  # no evaluation has just gone over every window
            rows = enumerate(outcome.predict(input_fn))
            logits = {n: (row["start_logits"], row["end_logits"]) for n, row in rows}
        found = verdicts(windows, logits, params).items()
        for name, content in prediction_files(params).items():
            texts[name] = files.to_json({q: content(each) for q, each in found}, indent=2) + "\n"
    return texts


def _logits(rows: Mapping[str, np.ndarray]) -> Logits:
    both = zip(rows["start_logits"], rows["end_logits"], strict=True)
    return dict(zip(rows["window"], both, strict=True))


def _verdict(windows: Windows, own: range, logits: Logits, params: BertSettings) -> Verdict:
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
    params: BertSettings,
) -> Iterator[Candidate]:
    """The window's best spans, of those whose first token has the most context in it."""
    part, base = windows.passage_part(window), windows.first_token[window]
    starts, ends = (each[part.start : part.stop] for each in logits)
    near = _overlapping(windows, own, window, params.max_seq_length)
    firsts = np.flatnonzero(_best_windows(windows, near, base + np.arange(len(part))) == window)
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


def _best_windows(windows: Windows, own: range, tokens: np.ndarray) -> np.ndarray:
    """For each token, the window in which it is farthest from an edge; of equals, the longer."""
    firsts = windows.first_token[own.start : own.stop, None]
    lengths = np.array([[len(windows.passage_part(window))] for window in own])
    margin = np.minimum(tokens - firsts, firsts + lengths - 1 - tokens)
    return own.start + np.where(margin < 0, -1, margin + 0.01 * lengths).argmax(axis=0)
