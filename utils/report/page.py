"""Renders the report as HTML that holds no script and refers to no other file."""

import base64
import io
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from official.utils import files
from official.utils.report.runs import Curves, Run, evaluation_curves

_MAX_CLASSES = 30
_DASHES = ("solid", "dashed", "dotted")
_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")


def render(runs: Sequence[Run]) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, finalize=_public).from_string(source)
    names = sorted({name for run in runs for name in run.settings} - {"model_dir"})
    rows = {name: [_as_text(run.settings.get(name)) for run in runs] for name in names}
    references = {str(run.reference): run.reference for run in runs if run.reference}
    reference_curves = [evaluation_curves(each.evaluations) for each in references.values()]
    coverage = [
        {each["coverage"]: each["accuracy"] for each in run.per_class.get("coverage", ())}
        for run in runs
    ]
    return template.render(
        runs=runs,
        references=list(references),
        styles=[_style(index) for index in range(len(runs) + len(references))],
        metrics=sorted({name for run in runs for name in run.result.get("metrics", {})}),
        sections={
            "Evaluation": _charts([*(run.evaluation for run in runs), *reference_curves]),
            "Training": _charts([run.training for run in runs]),
        },
        class_tables=[_class_table(run.per_class) for run in runs],
        coverage=_chart(coverage, "coverage") if any(coverage) else None,
        differing={name: row for name, row in rows.items() if len(set(row)) > 1},
        shared={name: row[0] for name, row in rows.items() if len(set(row)) == 1},
    )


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


def _style(index: int) -> dict[str, str]:
    lap, place = divmod(index, len(_PALETTE))
    return {"color": _PALETTE[place], "linestyle": _DASHES[lap % len(_DASHES)]}


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        more = f", … ({len(value)} in all)" if len(value) > 20 else ""
        return ", ".join(map(_as_text, value[:20])) + more
    return "unset" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _charts(curves: Sequence[Curves]) -> dict[str, str]:
    names = sorted({name for each in curves for name in each})
    return {name: _chart([each.get(name, {}) for each in curves]) for name in names}


def _chart(lines: Sequence[dict[Any, float]], across: str = "step") -> str:
    """Draws the lines, and returns the chart as an SVG data URL."""
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none"}):
        figure = Figure(figsize=(4.4, 2.6), layout="constrained")
        axes = figure.subplots()
        for index, line in enumerate(lines):
            steps = sorted(line)
            marker = "o" if len(steps) < 40 else ""
            values = [line[step] for step in steps]
            axes.plot(steps, values, marker=marker, markersize=3, **_style(index))  # type: ignore[arg-type]
        axes.set_xlabel(across)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=across == "step"))
        axes.grid(color="#e6e6e6")
        axes.spines[["top", "right"]].set_visible(False)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
