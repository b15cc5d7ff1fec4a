"""The table of a sweep, with a row for each group of seeds: as cells, CSV, Markdown and LaTeX."""

import math
import re
from collections.abc import Sequence

from official.utils.data.tables import to_tsv
from official.utils.report.seeds import Group

_IN_LATEX = {
    **{each: f"\\{each}" for each in "&%$#_{}"},
    **{each: f"{{{each}}}" for each in "[*"},  # which the \\ before them would take for its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def as_csv(groups: Sequence[Group]) -> str:
    """Gives every digit, and leaves a cell empty where there is no value."""
    metrics = _metrics(groups)
    columns = [f"{name}_{part}" for name in metrics for part in ("mean", "std")]
    rows: list[list[object]] = [[*groups[0].labels, "runs", *columns, "notes"]]
    for group in groups:
        numbers = [each for name in metrics for each in group.scores().get(name, (None, None))]
        rows.append([*group.labels.values(), len(group.runs), *numbers, group.notes])
    return to_tsv(rows, ",")


def cells(groups: Sequence[Group]) -> list[list[str]]:
    """Returns the header and the rows for people to read. Notes get a column if there are any."""
    metrics = _metrics(groups)
    rows = [[*groups[0].labels, "runs", *metrics, "notes"]]
    for group in groups:
        scores = group.scores()
        numbers = [_rounded(*scores[name]) if name in scores else "" for name in metrics]
        rows.append([*group.labels.values(), str(len(group.runs)), *numbers, group.notes])
    end = None if any(group.notes for group in groups) else -1
    return [[" ".join(cell.split()) for cell in row[:end]] for row in rows]


def as_markdown(groups: Sequence[Group]) -> str:
    special = re.compile(r"[\\`*~$&|<>\[\]]|(?<![^\W_])_|_(?![^\W_])")  # not the _ inside a word
    head, *rows = [[special.sub(r"\\\g<0>", cell) for cell in row] for row in cells(groups)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


def as_latex(groups: Sequence[Group]) -> str:
    """Returns a tabular, which needs the package booktabs."""
    table, escapes = cells(groups), str.maketrans(_IN_LATEX)
    head, *rows = [" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in table]
    begin = rf"\begin{{tabular}}{{{'l' * len(table[0])}}}"
    lines = [begin, r"\toprule", head, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return re.sub("-(?=-)", "-{}", "\n".join(lines)) + "\n"  # or two would become one dash


def _metrics(groups: Sequence[Group]) -> list[str]:
    return sorted({name for group in groups for name in group.scores()})


def _rounded(mean: float, std: float | None) -> str:
    """Gives the mean to four digits, and the standard deviation to as many decimals."""
    if not math.isfinite(mean):
        return "not finite"
    decimals = max(0, 3 - math.floor(math.log10(abs(mean) or 1)))
    return " ± ".join(f"{each:.{decimals}f}" for each in (mean, std) if each is not None)
