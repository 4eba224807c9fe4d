"""The look of every figure: colour-blind safe, and readable at a column's width."""

import io
import textwrap
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from domainbed_sharp.errors import UserError
from domainbed_sharp.store import outputs

COLUMN = 3.3  # inches
# Okabe and Ito's palette. Markers and dashes keep the series apart beyond eight.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
DASHES = ("-", "--", ":", "-.")
USUAL = ("SWAD", "SAM", "FAM", "MIRO", "CORAL", "SWA", "ERM", "Mixup")  # which have those colours in every figure
FORMATS = ("pdf", "svg", "png")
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
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "pdf.fonttype": 42,
    "savefig.dpi": 200,
}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE):
        yield


def series(index: int) -> dict[str, Any]:
    marker = MARKERS[(index + 3 * (index // len(COLOURS))) % len(MARKERS)]
    return {"color": COLOURS[index % len(COLOURS)], "marker": marker}


def looks(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Each algorithm's colour, marker and dashes. They follow from its name, unless another has that colour already.

    >>> looks(["ERM", "Mine"])["Mine"] == looks(["Mine", "SAM", "ERM"])["Mine"]
    True
    """
    # Black and grey are given out last, so that a user's own algorithm stands out.
    users, found, n = [0] * len(COLOURS), {}, len(COLOURS)
    for label in sorted(set(labels), key=lambda label: (label not in USUAL, label)):
        first = USUAL.index(label) if label in USUAL else zlib.crc32(label.encode(errors="replace"))
        colour = min(
            ((first + step) % n for step in range(n)),
            key=lambda each: users[each] + 0.5 * (USUAL[each] in ("ERM", "Mixup") and label != USUAL[each]),
        )
        found[label] = series(colour + n * users[colour]) | {"linestyle": DASHES[users[colour] % len(DASHES)]}
        users[colour] += 1
    return found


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


def legend(figure: Figure, handles: dict[str, Any] | None = None) -> None:
    """Put a legend above the panels. Without `handles` it takes the place of their own legends."""
    named = dict(zip(legend_labels(handles), handles.values(), strict=True)) if handles else {}
    for ax in figure.axes if handles is None else ():
        if own := ax.get_legend():
            artists, texts = ax.get_legend_handles_labels()
            named |= dict(zip(texts, artists, strict=True))
            own.remove()
    if not named:
        return
    room = int(figure.get_figwidth() * 17)  # characters
    labels = [textwrap.fill(label, room - 6) for label in named]
    columns = max(1, min(int(figure.get_figwidth() * 1.25), room // (max(map(len, labels)) + 5)))
    lines = len(labels) + sum(label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.15 * -(-lines // columns))
    options = {"handletextpad": 0.1, "columnspacing": 1, "handlelength": 2.4, "labelspacing": 0.3}
    figure.legend(named.values(), labels, loc="outside upper center", ncols=columns, **options)


def legend_labels(names: Iterable[str]) -> list[str]:
    return [f" {literal(name)}" for name in names]  # a label that begins with _ would be dropped


def log_axis(axis: Any, values: Any) -> None:
    """Plain numbers as ticks, and few enough for a narrow panel."""
    values = values.dropna()
    decades = np.log10(values.max() / values.min()) if len(values) and values.min() > 0 else 0
    subs = (1,) if decades > 1.8 else (1, 3) if decades > 0.9 else (1, 2, 3, 5) if decades > 0.45 else None
    if subs:
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        axis.set_major_locator(LogLocator(subs=subs, numticks=5 * len(subs)))
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())


def save(figure: Figure, stem: Path, kinds: Iterable[str] = FORMATS) -> None:
    """Write STEM.pdf, STEM.svg and STEM.png, or none of them."""
    paths = [stem.with_name(f"{stem.name}.{kind}") for kind in kinds]
    for path in paths:
        outputs.check_replaceable(path)
    for path in paths:
        save_as(figure, path)


def save_as(figure: Figure, path: Path) -> None:
    outputs.write(path, encoded(figure, format_of(path)))


def encoded(figure: Figure, kind: str, dpi: int | None = None) -> bytes:
    content = io.BytesIO()
    with styled():
        figure.savefig(content, format=kind, dpi=dpi, metadata={"Creator": outputs.SIGN})
    return content.getvalue()


def format_of(path: Path) -> str:
    if (kind := path.suffix[1:].lower()) not in FORMATS:
        raise UserError(f"--output must end in .pdf, .svg or .png, and {path} does not.")
    return kind
