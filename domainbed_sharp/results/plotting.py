"""The look of every figure: colour-blind safe, and readable at a column's width."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from domainbed_sharp.records import files

COLUMN = 3.3  # inches
# Okabe and Ito's palette. Markers repeat with another period, so the pairs stay distinct beyond eight.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=COLOURS),
    "lines.markersize": 3.5,
    "lines.linewidth": 1.2,
    "pdf.fonttype": 42,
    "savefig.dpi": 200,
}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE):
        yield


def series(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def literal(text: object) -> str:
    """A name as text: two dollar signs would start a formula."""
    return str(text).replace("$", r"\$")


def panels(
    count: int, columns: int = 2, height: float = 1.7, width: float = COLUMN, **options: Any
) -> tuple[Figure, list]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure((width, height * rows + 0.6), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for spare in axes[count:]:
        spare.set_visible(False)
    return figure, axes[:count]


def legend(figure: Figure, handles: dict[str, Any]) -> None:
    longest = max(map(len, handles), default=1)
    columns = max(1, min(4, int(figure.get_figwidth() * 17) // (longest + 6)))
    figure.set_figheight(figure.get_figheight() + 0.15 * -(-len(handles) // columns))
    labels = [f" {literal(name)}" for name in handles]  # a label that begins with _ would be dropped
    figure.legend(
        handles.values(), labels, loc="outside upper center", ncols=columns, handletextpad=0.1, columnspacing=1
    )


def log_axis(axis: Any, values: Any) -> None:
    """Plain numbers as ticks, and few enough for a narrow panel."""
    positive = values[values > 0]
    decades = np.log10(positive.max() / positive.min()) if len(positive) else 0
    subs = (1,) if decades > 1.8 else (1, 3) if decades > 0.9 else (1, 2, 3, 5) if decades > 0.45 else None
    if subs:
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        axis.set_major_locator(LogLocator(subs=subs, numticks=5 * len(subs)))
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())


def save(figure: Figure, stem: Path) -> None:
    """Write STEM.png, STEM.pdf and STEM.svg."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    for kind in ("png", "pdf", "svg"):
        with styled(), files.replacing(stem.with_name(f"{stem.name}.{kind}")) as aside:
            figure.savefig(aside, format=kind)
