"""Draws curves. Those of several seeds become their mean, in a band of one standard deviation."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from official.utils.report.seeds import Group, mean_and_std

Line = Sequence[dict[Any, float]]
"""The curves of one or more seeds, which are drawn as one."""
_DASHES = ("solid", "dashed", "dotted")
_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
_LOOK: Any = {"font.size": 9, "svg.fonttype": "none", "pdf.fonttype": 42, "text.parse_math": False}


def style(index: int) -> dict[str, Any]:
    lap, place = divmod(index, len(_PALETTE))
    return {"color": _PALETTE[place], "linestyle": _DASHES[lap % len(_DASHES)]}


@matplotlib.rc_context(_LOOK)
def as_svg_url(lines: Sequence[Line], across: str = "step", styles: Sequence[int] = ()) -> str:
    """`styles` has the number of each line's style, if that is not its place in `lines`."""
    image = io.BytesIO()
    figure = _figure(lines, across, styles)
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


@matplotlib.rc_context(_LOOK)
def as_pdf(groups: Sequence[Group]) -> bytes:
    """Returns a page for each value of the evaluations, and then for each of training."""
    legend = [
        ", ".join(f"{name}={value}" for name, value in group.labels.items())
        + f" ({len(group.runs)} of {len(group.runs) + len(group.left_out)} runs)"
        for group in groups
    ]
    document = io.BytesIO()
    with PdfPages(document, metadata={"CreationDate": None}) as pages:
        for kind in ("evaluation", "training"):
            curves = [[getattr(run, kind) for run in group.runs] for group in groups]
            for name in sorted({name for line in curves for each in line for name in each}):
                figure = _figure([[each.get(name, {}) for each in line] for line in curves], "step")
                (axes,) = figure.axes
                axes.set_ylabel(f"{name} ({kind})")
                figure.legend(
                    axes.lines, legend, frameon=False, loc="upper left", bbox_to_anchor=(0.1, 0)
                )
                pages.savefig(figure, bbox_inches="tight")
        if not pages.get_pagecount():  # A PDF needs one.
            pages.savefig(Figure())
    return document.getvalue()


def _figure(lines: Sequence[Line], across: str, styles: Sequence[int] = ()) -> Figure:
    figure = Figure(figsize=(4.4, 2.6), layout="constrained")
    axes = figure.subplots()
    for index, curves in zip(styles or range(len(lines)), lines, strict=False):
        # Only where every seed has a value, so that none drops out of the mean.
        steps = sorted(set.intersection(*map(set, curves or [{}])))
        points = [mean_and_std([curve[step] for curve in curves]) for step in steps]
        mean, std = np.array(points, float).reshape(-1, 2).T
        axes.plot(steps, mean, marker="o" if len(steps) < 40 else "", markersize=3, **style(index))
        if len(curves) > 1:
            color = style(index)["color"]
            axes.fill_between(steps, mean - std, mean + std, color=color, alpha=0.2, linewidth=0)
    axes.set_xlabel(across)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=across == "step"))
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
