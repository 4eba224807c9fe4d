"""The figures of `plot confusion` and `plot reliability`, for the checkpoints that a rule has selected."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from domainbed_sharp.results.analysis import classes
from domainbed_sharp.results.figures.plotting import legend, literal, looks, panels

MAX_CLASSES = 20  # in a matrix; of more, those that take part in most mistakes are shown
MIN_BIN = 10  # examples, below which a bin's accuracy is only noise


def confusion(chosen: dict[str, pd.DataFrame], names: Sequence[str], width: float) -> Figure:
    matrices = {label: classes.confusion(own) for label, own in chosen.items()}
    total = pd.concat(matrices.values()).groupby(level=0).sum().sort_index(axis=1)
    wrong = total.sum(axis=0) + total.sum(axis=1) - 2 * np.diag(total)
    shown = sorted(wrong.sort_values(ascending=False, kind="stable").index[:MAX_CLASSES])
    columns = max(1, min(len(matrices), int(width / 3)))
    figure, axes = panels(len(matrices), columns, 0.88 * min(width / columns, 4.5), width)
    ticks = [literal(_short(names[label] if label < len(names) else str(label))) for label in shown]
    for ax, (label, counts) in zip(axes, matrices.items(), strict=True):
        shares = (100 * counts.div(counts.sum(axis=1), axis=0)).reindex(index=shown, columns=shown).to_numpy()
        ax.imshow(shares, cmap="Blues", vmin=0, vmax=100)
        for (row, column), share in np.ndenumerate(shares):
            if share >= 0.5:
                style = {"color": "white" if share > 55 else "black", "fontsize": 7 if len(shown) <= 10 else 4.5}
                ax.text(column, row, f"{share:.0f}", ha="center", va="center", **style)
        size = 7 if len(shown) <= 10 else 5.5
        ax.set_xticks(range(len(shown)), ticks, rotation=45, ha="right", rotation_mode="anchor", fontsize=size)
        ax.set_yticks(range(len(shown)), ticks, fontsize=size)
        part = f"\n{len(shown)} most confused of {len(total)} classes" if len(shown) < len(total) else ""
        ax.set(title=textwrap.fill(literal(label), 40) + part, xlabel="predicted (% of the row)", ylabel="true class")
    return figure


def _short(name: str) -> str:
    return name if len(name) <= 18 else f"{name[:10]}…{name[-7:]}"


def reliability(chosen: dict[str, pd.DataFrame], labels: Sequence[str], width: float) -> Figure:
    """`labels` are all the sweep's, so that each keeps its colour."""
    figure, (curve, shares) = panels(2, 1, 1.35, width, sharex=True, height_ratios=[3, 1])
    curve.plot([0, 100], [0, 100], color="#777777", linestyle="--", linewidth=0.8)
    handles = {}
    for label, own in chosen.items():
        bins, look = classes.reliability(own), looks(labels)[label]
        full = bins[bins["n"] >= min(MIN_BIN, bins["n"].max())]
        (handles[label],) = curve.plot(100 * full["confidence"], 100 * full["accuracy"], **look)
        shares.plot(100 * bins["confidence"], 100 * bins["n"] / bins["n"].sum(), **look | {"markersize": 2})
    curve.set(ylabel="target accuracy (%)", xlim=(0, 102), ylim=(-2, 102))
    shares.set(xlabel="confidence (%)", ylabel="examples (%)")
    legend(figure, handles)
    return figure
