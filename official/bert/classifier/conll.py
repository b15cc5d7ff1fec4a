"""Reads files that have a line for each word and a blank line after each sentence, as CoNLL's."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from official.bert.classifier.tagging import OUTSIDE
from official.utils import InputError
from official.utils.data import tables
from official.utils.data.tables import Row
from official.utils.data.text import text_files

FORMATS = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes")
WORD_NAMES = ("tokens", "words", "token", "word", "form")
TAG_NAMES = ("tags", "ner_tags", "labels", "tag", "ner_tag", "ner", "label", "upos", "pos")

_CONLL_U = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_NO_WORD = re.compile(r"\d+[-.]\d+")
"""CoNLL-U's numbers for a contraction, whose words follow, and for a word that is only implied."""
_ENTITY_TAG = re.compile(r"[BIESLUM][-_]\S+")
_SENTENCES_SAMPLED = 200

Sentence = tuple[int, list[str], list[str]]
"""Its first line, its words and their tags."""


def is_conll(path: str, keys: Sequence[str]) -> bool:
    """Whether a file whose name does not say so holds words, and not whole texts, with labels."""
    sentences = list(_sentences(itertools.islice(text_files.lines(path), 1000)))
    rows = [row for sentence in sentences for row in sentence]
    top = [(n, line) for n, line in itertools.islice(text_files.lines(path), 30) if line.strip()]
    headers = [Row(number, re.split("[\t,;]", line.replace('"', ""))) for number, line in top]
    is_table = any(all(tables.has_column(each, [key]) for key in keys) for each in headers)
    phrases = sum(any(" " in cell for cell in row.cells) for row in rows)
    if 2 * phrases >= len(rows) or (is_table and len(sentences) <= 2):  # one may be a title
        return False
    columns = zip(*(row.cells for row in rows), strict=False)
    if any(map(_are_entity_tags, columns)) or _is_conll_u(rows) or (sentences[1:] and not is_table):
        return True
    if not sentences[1:] and any(tables.has_column(each, keys) for each in headers):
        return False  # a table that lacks a column, as its reader will say
    raise InputError(
        f"{path} may hold tagged words or labelled texts; give --problem_type tagging, or "
        f"--problem_type classification with a header that names {keys[0]!r} and {keys[1]!r}"
    )


class Reader:
    """Finds the columns of the words and the tags from the first sentences, and reads them."""

    def __init__(
        self, path: str, keys: Sequence[str], tag_column: str | None, labelled: bool
    ) -> None:
        """`keys` are further names that a header may give to the words and the tags."""
        self._path, self._labelled = path, labelled
        sample = list(itertools.islice(_sentences(text_files.lines(path)), _SENTENCES_SAMPLED))
        if not sample:
            raise InputError(f"{path}: holds no sentences")
        top, word_names = sample[0][0], (keys[0], *WORD_NAMES)
        tag_names = (
            (tag_column,) if tag_column and not tag_column.isdecimal() else (keys[1], *TAG_NAMES)
        )
        has_header = tables.has_column(top, word_names) and tables.has_column(top, tag_names)
        self._header_line = top.line * has_header
        rows = [row for sentence in sample for row in sentence][has_header:]
        self._is_conll_u, width = _is_conll_u(rows), len(top.cells)
        columns = [*zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)]
        numbers = [str(number + 1) for number in range(width)]
        header = top if has_header else Row(top.line, _CONLL_U if self._is_conll_u else numbers)
        is_named = has_header or self._is_conll_u

        self._tag = width - 1
        if labelled and tag_column in numbers:
            self._tag = numbers.index(tag_column or "")
        elif labelled and (is_named or tag_column):
            self._tag = tables.column(
                path, header, [tag_column] if tag_column else tag_names, "tag_column"
            )
        elif columns and _are_entity_tags(columns[0]) and not _are_entity_tags(columns[-1]):
            self._tag = 0
        self._word = int(width > 1 and (not self._tag or _are_numbered(sample, labelled)))
        if is_named:
            self._word = tables.column(path, header, word_names, "text_column")
        self.columns = {"words": header.cells[self._word], "tags": header.cells[self._tag]}

        words, tags = ({*columns[at]} if columns else set() for at in (self._word, self._tag))
        if (
            labelled
            and not (is_named or tag_column or _are_entity_tags(tags))
            and len(tags) > len(words)
        ):
            raise InputError(
                f"{path}, line {top.line}: the last column has more different values than the "
                "words have, so it may not hold the tags; give their column, as in --tag_column 1"
            )
        self._typos = ("0", "o") if any(map(_ENTITY_TAG.fullmatch, tags)) else ()

    def __iter__(self) -> Iterator[Sentence]:
        needed = max(self._word, self._tag, 1) + 1 if self._labelled else self._word + 1
        for sentence in _sentences(text_files.lines(self._path)):
            rows = [row for row in sentence if row.line != self._header_line]
            rows = [r for r in rows if not (self._is_conll_u and _NO_WORD.fullmatch(r.cells[0]))]
            for line, cells in rows:
                if len(cells) < needed or (self._labelled and len(cells) != len(rows[0].cells)):
                    raise InputError(
                        f"{self._path}, line {line}: needs a word and a tag, in even columns"
                    )
            if rows:
                tags = [row.cells[self._tag] for row in rows if self._labelled]
                tags = [OUTSIDE if tag in self._typos else tag for tag in tags]
                yield rows[0].line, [row.cells[self._word] for row in rows], tags


def _sentences(lines: Iterable[tuple[int, str]]) -> Iterator[list[Row]]:
    """Splits lines at tabs, or else at spaces. A comment has no tab among lines that have some."""
    for is_filled, group in itertools.groupby(lines, lambda each: bool(each[1].strip())):
        own = [(number, line.strip()) for number, line in group if is_filled]
        has_tabs = any("\t" in line for _, line in own)
        dropped = r"-DOCSTART-|# \S+ = " + r"|#[^\t]*$" * has_tabs
        rows = [
            Row(number, [cell.strip() for cell in line.split("\t" if "\t" in line else None)])
            for number, line in own
            if not re.match(dropped, line)
        ]
        if rows:
            yield rows


def _is_conll_u(rows: Sequence[Row]) -> bool:
    """Its ten columns start with a word's number. Other files of ten end with an entity's tag."""
    fit = all(len(cells) == len(_CONLL_U) and cells[0][:1].isdecimal() for _, cells in rows[:5])
    return fit and not _are_entity_tags([row.cells[-1] for row in rows])


def _are_entity_tags(cells: Iterable[str]) -> bool:
    others = {*cells} - {OUTSIDE, "0", "o"}
    return 2 * sum(bool(_ENTITY_TAG.fullmatch(cell)) for cell in others) > len(others)


def _are_numbered(sentences: Sequence[Sequence[Row]], labelled: bool) -> bool:
    """Whether the first column counts each sentence's words, and leaves a column for them."""
    counts = [[row.cells[0] for row in rows if len(row.cells) > 1 + labelled] for rows in sentences]
    return any(own[1:] for own in counts) and any(
        all(own == [str(n) for n in range(start, start + len(own))] for own in counts)
        for start in (0, 1)
    )
