"""Reads tables whose rows are sentences: lists of words and tags, or a text with labelled spans."""

import contextlib
import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from official.bert.classifier import conll, words
from official.bert.classifier.tagging import OUTSIDE
from official.utils import InputError
from official.utils.data import tables
from official.utils.data.text import json_stream, text_files

_log = logging.getLogger(__name__)

_SPAN_NAMES = ("label", "labels", "entities", "spans")
_ROWS_SAMPLED = 200

Fields = Mapping[str, Any]
Span = tuple[int, int, str]


def has_rows(path: str) -> bool:
    """Whether a file is a table. CoNLL's files may be called .tsv too, but hold no lists."""
    if text_files.format_of(path) != ".tsv":
        return path.lower().endswith(tables.EXTENSIONS)
    top = itertools.islice(text_files.lines(path), _ROWS_SAMPLED)
    return any(re.search(r'(^|\t)"?\[[\[{"].*\]', line) for _, line in top)


class Reader:
    """Spans are read as doccano and Label Studio export them."""

    def __init__(
        self, path: str, keys: Sequence[str], tag_column: str | None, labelled: bool
    ) -> None:
        """`keys` name the words and the tags, and are tried before the usual names."""
        self._path, self._labelled, self._has_warned = path, labelled, False
        self._text, self._label = keys[0].lower(), (tag_column or keys[1]).lower()
        self._word_names = (self._text, *conll.WORD_NAMES)
        self._tag_names = (self._label, *(() if tag_column else conll.TAG_NAMES))
        self._sample = [row for _, row in itertools.islice(self._rows(), _ROWS_SAMPLED)]
        used = {name for row in self._sample for name in row}
        name = next((each for each in (self._label, *_SPAN_NAMES) if each in used), "")
        has_spans = any(
            isinstance(own := row.get(name), list) and any(map(_span, own)) for row in self._sample
        )
        self._spans = name if has_spans else None
        self._first = self._sample[0] if self._sample else {}
        self.columns = {
            "words": _list_name(self._first, self._word_names) if not has_spans else self._text,
            "tags": self._spans or _list_name(self._first, self._tag_names),
        }

    def has_tags(self) -> bool:
        """Whether the rows are for tagging. A classifier's row may bring its tokens too."""
        tokens, tags = (self._first.get(name) for name in self.columns.values())
        if self._spans or not isinstance(self._first.get(self._text), str):
            return bool(self._spans or tokens)
        return bool(tokens and tags and len(tokens) == len(tags)) and self._label not in self._first

    def __iter__(self) -> Iterator[conll.Sentence]:
        unannotated = []
        for line, row in self._rows():
            place = f"{self._path}, line {line}"
            if self._labelled and row.get("annotations") == []:
                unannotated.append(place)
            elif self._spans or not (self._labelled or self.columns["words"]):
                yield line, *self._of_spans(row, place)
            else:
                yield line, *self._of_lists(row, place)
        if unannotated:
            count, first = len(unannotated), unannotated[0]
            _log.warning(
                "%d rows have no annotation and are left out; the first is %s", count, first
            )

    def _of_lists(self, row: Fields, place: str) -> tuple[list[str], list[str]]:
        tokens, tags = (
            row.get(_list_name(row, each), []) for each in (self._word_names, self._tag_names)
        )
        if not tokens:
            raise InputError(
                f"{place}: needs a list of words as `tokens`, or a text with spans such as "
                '[[0, 5, "LOC"]]; see --text_column and --tag_column'
            )
        if self._labelled and len(tags) != len(tokens):
            raise InputError(f"{place}: needs a tag for each of its {len(tokens)} words as `tags`")
        if self._labelled and not all(isinstance(t, str) and t.split() == [t] for t in tags):
            raise InputError(f"{place}: each tag must be a name such as B-PER, and not a number")
        return [" ".join(str(word).split()) for word in tokens], tags

    def _of_spans(self, row: Fields, place: str) -> tuple[list[str], list[str]]:
        """Splits the text into words as `predict` does, and also at the ends of each span."""
        text, given = row.get(self._text), (self._labelled and row.get(self._spans or "")) or []
        if not (isinstance(text, str) and text.strip()):
            raise InputError(f"{place}: needs a text as {self._text!r}; see --text_column")
        spans = []
        for each in given if isinstance(given, list) else [given]:
            span, quoted = _span(each), isinstance(each, dict) and each.get("text")
            if not (span and 0 <= span[0] < span[1] <= len(text)) or (
                quoted and str(quoted).split() != text[span[0] : span[1]].split()
            ):
                raise InputError(f"{place}: {each!r:.120} is not a labelled span of the row's text")
            spans.append(span)
        tokens, tags, at = list[str](), list[str](), 0
        for start, end, kind in [*sorted({*spans}), (len(text), len(text), "")]:
            if start < at:
                raise InputError(f"{place}: two spans overlap, and a word can have only one tag")
            before, inside = _words(text[at:start]), _words(text[start:end])
            tokens, at = tokens + before + inside, end
            tags += [OUTSIDE] * len(before) + [
                f"{'I' if n else 'B'}-{kind}" for n in range(len(inside))
            ]
        if len(tokens) > len(_words(text)) and not self._has_warned:
            self._has_warned = True
            _log.warning("%s: a span starts or ends within a word; check its offsets", place)
        return tokens, tags

    def _rows(self) -> Iterator[tuple[int, Fields]]:
        """Each row's values by their names in lower case. A cell may hold a list as JSON."""
        if text_files.format_of(self._path) in json_stream.FORMATS:
            found = json_stream.objects(self._path)
        else:
            rows = tables.stream(self._path, (*self._word_names, self._label))
            header = next(rows).cells
            found = (
                (line, dict(zip(header, map(_value, cells), strict=True))) for line, cells in rows
            )
        for line, row in found:
            yield line, {name.strip().lower(): value for name, value in _flat(row).items()}


def _words(text: str) -> list[str]:
    return [text[start:end] for start, end in words.spans(text, ())]


def _value(cell: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell) if cell.startswith("[") else cell
    return cell


def _flat(row: Fields) -> Fields:
    """Turns a task of Label Studio's full export into a row, with its latest annotation."""
    if not (isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list)):
        return row
    done = [a for a in row["annotations"] if isinstance(a, dict) and not a.get("was_cancelled")]
    results = (done[-1].get("result") or []) if done else []
    spans = [e.get("value") for e in results if isinstance(e, dict) and e.get("type") == "labels"]
    return row["data"] | {"annotations": done, "label": spans}


def _span(item: Any) -> Span | None:
    """Takes `[start, end, label]`, or an object that has the three under their usual names."""
    if isinstance(item, dict):
        ends = [item.get(name, item.get(f"{name}_offset")) for name in ("start", "end")]
        item = [
            *ends,
            *(item["labels"] if isinstance(item.get("labels"), list) else [item.get("label")]),
        ]
    match item:
        case [int(start), int(end), str(kind)]:
            return start, end, " ".join(kind.split())
    return None


def _list_name(row: Fields, names: Sequence[str]) -> str:
    return next((name for name in names if isinstance(row.get(name), list)), "")
