"""The report's two figures of detail: each environment's sharpness, and the terms of each bound."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from domainbed_sharp.results.figures.plotting import COLOURS, legend, literal, log_axis, panels, series, styled
from domainbed_sharp.results.reading.run_data import TERMS


@styled()
def sharpness_over_training(checkpoints: pd.DataFrame, environments: list[str]) -> Figure:
    """For runs that share their test environment: each environment's mean sharpness, a panel for each algorithm."""
    target = checkpoints["test_env"].iloc[0]
    figure, axes = panels(checkpoints["algorithm"].nunique(), height=1.3, sharey=True)
    columns = [f"env{env}_relative_flatness" for env in range(len(environments))]
    handles = {}
    for ax, (name, part) in zip(axes, checkpoints.groupby("algorithm", sort=False), strict=True):
        means = part.reindex(columns=["step", *columns]).groupby("step").mean()
        for env, (column, label) in enumerate(zip(columns, environments, strict=True)):
            style = series(env) | {"linestyle": "--" if env == target else "-", "markevery": 0.2, "markersize": 2.5}
            (handles[f"{label}{' (target)' * int(env == target)}"],) = ax.plot(means[column].dropna(), **style)
        ax.set_title(textwrap.fill(literal(name), 24))
        log_axis(ax.yaxis, checkpoints.reindex(columns=columns).stack())
    figure.supxlabel("step", fontsize=8)
    figure.supylabel("relative_flatness", fontsize=8)
    legend(figure, handles)
    return figure


@styled()
def bound_terms(bounds: pd.DataFrame) -> Figure:
    """Each bound's mean terms and value against the mean observed `error`. The axis is linear up to 1."""
    bounds = bounds.dropna(subset="value")
    terms = pd.DataFrame(list(bounds["terms"]), index=bounds.index, columns=TERMS).groupby(bounds["bound"]).mean()
    values = bounds.groupby("bound")["value"].mean().sort_values(ascending=False)
    figure, (ax,) = panels(1, height=0.24 * len(values) + 0.3)
    rows = np.arange(len(values))
    handles = {"value": ax.barh(rows, values, 0.7, color="#DDDDDD")}
    for index, term in enumerate(TERMS):
        points = terms[term].reindex(values.index)
        if points.notna().any():
            (handles[term.replace("_", " ")],) = ax.plot(
                points, rows + 0.1 * (index - 2), linestyle="", **series(index)
            )
    handles["observed error"] = ax.axvline(bounds["error"].mean(), color="black", linestyle="--", linewidth=1)
    ax.axvline(1, color=COLOURS[-1], linewidth=0.6)
    ax.set_xscale("symlog", linthresh=1, linscale=max(2, np.log10(max(values.max(), 1))))
    far = [10.0**power for power in range(2, int(np.log10(max(values.max(), 1))) + 1, 2)]
    ax.set_xticks([0, 0.5, 1, *far], ["0", "0.5", "1", *(f"$10^{{{np.log10(x):.0f}}}$" for x in far)])
    ax.minorticks_off()
    ax.set_yticks(rows, [literal(name) for name in values.index])
    ax.set_xlabel("target error (vacuous from 1)")
    legend(figure, handles)
    return figure
