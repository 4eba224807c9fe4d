"""Figures of one dataset's runs. Sharpness is shown raw, on a logarithmic axis, with no scales aligned."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from domainbed_sharp.results.plotting import COLOURS, legend, literal, log_axis, panels, series, styled
from domainbed_sharp.results.run_data import TERMS


@styled()
def sharpness_against_accuracy(runs: pd.DataFrame, metric: str = "relative_flatness") -> Figure:
    """A point for each row of `runs`, and a panel for each test environment (Zou et al., Figures 3, 5, 6, 8)."""
    runs = runs[runs[metric].notna()]
    algorithms = list(runs["family"].unique())
    figure, axes = panels(runs["test_env"].nunique(), height=1.3, sharex=True)
    handles = {}
    for ax, (_, part) in zip(axes, runs.groupby("test_env"), strict=True):
        for name, own in part.groupby("family", sort=False):
            style = series(algorithms.index(name))
            (handles[str(name)],) = ax.plot(own[metric], 100 * own["accuracy"], linestyle="", alpha=0.8, **style)
        ax.set_title(f"target {literal(part['test_env_name'].iloc[0])}")
        log_axis(ax.xaxis, runs[metric])
    figure.supxlabel(literal(metric), fontsize=8)
    figure.supylabel("target accuracy (%)", fontsize=8)
    legend(figure, handles)
    return figure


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


@styled()
def forest(comparison: pd.DataFrame) -> Figure:
    """The rows of `compare` for one dataset: each difference with its 95% interval."""
    algorithms = list(comparison["algorithm"].unique())
    figure, axes = panels(comparison["metric"].nunique(), height=0.25 * len(algorithms) + 0.3, sharey=True)
    for ax, (metric, part) in zip(axes, comparison.groupby("metric", sort=False), strict=True):
        scale = 100 if metric == "accuracy" else 1
        rows = [algorithms.index(name) for name in part["algorithm"]]
        ax.axvline(0, color=COLOURS[-1], linewidth=0.8)
        ax.hlines(rows, scale * part["low"], scale * part["high"], color=COLOURS[0])
        ax.plot(scale * part["difference"], rows, linestyle="", **series(0))
        ax.set_xlabel("accuracy (points)" if metric == "accuracy" else literal(metric))
        ax.set_yticks(range(len(algorithms)), [textwrap.fill(literal(name), 22) for name in algorithms])
        ax.set_ylim(len(algorithms) - 0.5, -0.5)
    figure.suptitle(f"difference from {literal(' or '.join(comparison['baseline'].unique()))}", fontsize=8)
    return figure
