"""Renders the report as HTML that holds no script and refers to no other file."""

from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from official.utils import files
from official.utils.report import charts, seeds, tables
from official.utils.report.runs import Curves, Run, evaluation_curves

_MAX_CLASSES = 30


def render(runs: Sequence[Run]) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, finalize=_public).from_string(source)
    names = sorted({name for run in runs for name in run.settings} - {"model_dir"})
    rows = {name: [_as_text(run.settings.get(name)) for run in runs] for name in names}
    references = {str(run.reference): run.reference for run in runs if run.reference}
    reference_curves = [evaluation_curves(each.evaluations) for each in references.values()]
    groups, lines = _groups_and_lines(runs)
    line_of = {id(run): number for number, line in enumerate(lines) for run in line}
    numbers = [
        *(line_of[id(run)] for run in runs),
        *range(len(lines), len(lines) + len(references)),
    ]
    evaluation = [[run.evaluation for run in line] for line in lines]
    coverage = [
        [{each["coverage"]: each["accuracy"] for each in run.per_class.get("coverage", ())}]
        for run in runs
    ]
    return template.render(
        runs=runs,
        references=list(references),
        styles=[charts.style(number) for number in numbers],
        over_seeds=tables.cells(groups) if len(groups) < len(runs) else None,
        metrics=sorted({name for run in runs for name in run.result.get("metrics", {})}),
        sections={
            "Evaluation": _charts([*evaluation, *([each] for each in reference_curves)]),
            "Training": _charts([[run.training for run in line] for line in lines]),
        },
        class_tables=[_class_table(run.per_class) for run in runs],
        coverage=charts.as_svg_url(coverage, "coverage", numbers)
        if any(map(any, coverage))
        else None,
        differing={name: row for name, row in rows.items() if len(set(row)) > 1},
        shared={name: row[0] for name, row in rows.items() if len(set(row)) == 1},
    )


def _groups_and_lines(runs: Sequence[Run]) -> tuple[list[seeds.Group], list[list[Run]]]:
    """Returns the groups of seeds, and the runs of each curve. An unfinished run has its own."""
    groups, lines = [], []
    for members in seeds.by_settings(runs):
        groups.append(group := seeds.Group({"folders": ", ".join(run.name for run in members)}))
        for run in members:
            group.add(run)
        lines += [group.runs, *([run] for run in members if run not in group.runs)]
    return groups, list(filter(None, lines))


def _public(value: Any) -> Any:
    """The URLs in the folder of an earlier release may have their credentials."""
    return files.without_credentials(value) if type(value) is str else value


def _class_table(details: dict[str, Any]) -> dict[str, Any]:
    """Returns each class's scores and its row of the confusion matrix, for the 30 worst at most."""
    rows = details.get("classes", [])
    seen = [number for number, row in enumerate(rows) if row["f1"] is not None]
    shown = sorted(sorted(seen, key=lambda number: rows[number]["f1"])[:_MAX_CLASSES])
    pairs = {(label, guess): count for label, guess, count in details.get("confusion", ())}
    return {
        "left_out": len(seen) - len(shown),
        "has_matrix": bool(pairs),
        "rows": [
            rows[label] | {"guesses": [pairs.get((label, guess), 0) for guess in shown]}
            for label in shown
        ],
    }


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        more = f", … ({len(value)} in all)" if len(value) > 20 else ""
        return ", ".join(map(_as_text, value[:20])) + more
    return "unset" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _charts(lines: Sequence[Sequence[Curves]]) -> dict[str, str]:
    names = sorted({name for line in lines for each in line for name in each})
    return {
        name: charts.as_svg_url([[each.get(name, {}) for each in line] for line in lines])
        for name in names
    }
