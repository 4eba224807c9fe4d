"""The figures of `dbsharp plot`. Each draws the rows of `load_results` for one dataset on an axes, and returns it.

`algorithms` chooses and orders the rows. Choosing them there, and not in the frame, keeps each one's colour.
"""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.results.analysis import statistics
from domainbed_sharp.results.analysis.comparison import comparisons
from domainbed_sharp.results.analysis.declarations import is_unsound, quantity_of
from domainbed_sharp.results.analysis.selection import select, trained
from domainbed_sharp.results.analysis.winners import PREFIX
from domainbed_sharp.results.figures import panel
from domainbed_sharp.results.figures.panel import GREY, Names, dots, finished, label_axis, prepared, scaled, series
from domainbed_sharp.results.figures.parts import layers, terms
from domainbed_sharp.results.figures.plotting import literal, log_axis, styled
from domainbed_sharp.results.grouping.labels import chosen_labels

__all__ = ["bounds", "curves", "forest", "hparam", "layers", "scatter", "terms"]
FEW_VALUES = 4  # of a hyper-parameter, for each to get a tick
_DRAW = ["algorithm", "trial_seed", "hparams_seed"]
_RING: Any = {"marker": "o", "linestyle": "", "markersize": 5, "markeredgewidth": 0.7, "markerfacecolor": "none"}


@styled()
def curves(
    frame: pd.DataFrame,
    ax: Axes | None = None,
    *,
    metric: str = "accuracy",
    selection: str = "iid",
    algorithms: Names = None,
) -> Axes:
    """A metric over training, for the runs that `selection` chooses: the mean and its standard error over trials."""
    (frame, ax, metric), handles, steps = prepared(frame, ax, metric), {}, set[int]()
    quantity, keys = quantity_of(frame, metric), ["run", "test_env"]
    chosen = frame.filter([*keys, "algorithm", "trial_seed", "step", metric]).merge(select(frame, selection)[keys])
    for label, own, look in series(frame, chosen, metric, algorithms):
        # Only the steps that all its runs have, or the curve would jump where one drops out.
        by_run = own.pivot_table(metric, ["trial_seed", "test_env"], "step").dropna(axis=1)
        trials = scaled(by_run, quantity).groupby("trial_seed").mean()
        handles[label] = panel.with_band(ax, trials, look | {"markevery": max(1, trials.shape[1] // 6)})
        steps.add(trials.shape[1])
    if max(steps, default=2) < 2:
        raise UserError(
            f"The runs share {metric} at one step at most, so it has no curve. `table` and `plot scatter` show it."
        )
    label_axis(ax.yaxis, metric, quantity, chosen.loc[chosen["step"] > 0, metric])  # an untrained model is flat by far
    ax.set_xlabel("step")
    return finished(ax, handles, metric)


@styled()
def hparam(
    frame: pd.DataFrame,
    ax: Axes | None = None,
    *,
    name: str | Sequence[str],
    metric: str | None = None,
    step: str = "last",
    selection: str | None = None,
    algorithms: Names = None,
) -> Axes:
    """A metric against the hyper-parameter `name`. A small point is one trial of one draw, averaged over its targets.

    Of several names, each algorithm takes the one that varies most in its runs. Where values repeat, a line joins
    their means. An algorithm without such a hyper-parameter is a level line, over the draws that the others have.
    """
    (frame, ax, metric), handles, names = prepared(frame, ax, metric), {}, [name] if isinstance(name, str) else name
    for each in (each for each in names if PREFIX + each not in frame):
        raise UserError(unknown("hyper-parameter", each, [c.removeprefix(PREFIX) for c in frame if PREFIX in c]))
    quantity, (runs, when) = quantity_of(frame, metric), panel.shown_runs(frame, step, selection)
    runs = trained(runs)
    values, ticks = _positions(runs, [PREFIX + each for each in names])
    runs = runs.assign(x=values, unsound=is_unsound(runs))
    if not selection and values.notna().any():  # the mean of a random search is no baseline for a grid at the defaults
        runs = runs[runs["hparams_seed"].isin(runs.loc[values.notna(), "hparams_seed"])]
    for label, own, look in series(frame, runs, metric, algorithms, by="family"):
        if own["x"].isna().all():
            level = scaled(own.loc[~own["unsound"], metric].mean(), quantity)
            handles[label] = ax.axhline(level, color=look["color"], linestyle=look["linestyle"], linewidth=0.8)
            continue
        points = _over_targets(own.dropna(subset="x"), [metric], ["x", *_DRAW])
        points = _without_unsound(ax, points.assign(y=scaled(points[metric], quantity)), look)
        means = points.groupby("x")["y"].mean()
        joined = len(means) < len(points) * 0.7 or own["hparams_seed"].nunique() == 1
        (handles[label],) = ax.plot(
            points["x"], points["y"], **dots(look, markersize=2, alpha=0.4) if joined else dots(look)
        )
        if joined:
            (handles[label],) = ax.plot(means, **look)
    label_axis(ax.yaxis, metric, quantity, runs[metric])
    _value_axis(ax, runs["x"].dropna(), ticks)
    ax.set_xlabel(f"{literal(' or '.join(names))}, {when}")
    return finished(ax, handles | _ring(ax), metric)


def _positions(runs: pd.DataFrame, columns: list[str]) -> tuple[pd.Series, list[str]]:
    """Each run's place on the axis, and the names of the places if the values are no numbers."""
    values = pd.Series(np.nan, runs.index, dtype=object)
    for _, own in runs.groupby("family"):
        values[own.index] = own[own[columns].nunique().idxmax()]
    known = values.dropna().infer_objects()
    if pd.api.types.is_numeric_dtype(known) and not pd.api.types.is_bool_dtype(known):
        return values.astype(float), []
    places, names = pd.factorize(known.astype(str), sort=True)
    return pd.Series(places, known.index).reindex(runs.index), list(names)


def _over_targets(runs: pd.DataFrame, columns: list[str], keys: list[str]) -> pd.DataFrame:
    """A draw that lacks a target would average over easier or harder ones than the rest, and is left out."""
    groups = runs.groupby(keys, sort=False)
    means = groups[columns].mean().assign(unsound=groups["unsound"].any())
    return means[groups.size() == groups.size().max()].reset_index()


def _without_unsound(ax: Axes, points: pd.DataFrame, look: panel.Look) -> pd.DataFrame:
    """Draws the models that have learnt nothing as rings, and returns the others."""
    if len(unsound := points[points["unsound"]]):
        ax.plot(unsound["x"], unsound["y"], color=look["color"], **_RING)
    return points[~points["unsound"]]


def _ring(ax: Axes) -> dict[str, Any]:
    """Add the ring of a model near chance to the legend, if there is such a model."""
    drawn = any(line.get_markerfacecolor() == _RING["markerfacecolor"] for line in ax.lines)
    return {"near chance": ax.plot([], [], color=GREY, **_RING)[0]} if drawn else {}


def _value_axis(ax: Axes, values: pd.Series, names: list[str]) -> None:
    distinct = np.unique(values)
    if names:
        ax.set_xticks(range(len(names)), list(map(literal, names)))
    elif len(distinct) and distinct[0] == 0 and len(distinct) > 2 and distinct[-1] > 30 * distinct[1]:
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(distinct[1])))
    else:
        log_axis(ax.xaxis, values)
        if len(distinct) <= FEW_VALUES:
            ax.set_xticks(distinct, [f"{each:.3g}" for each in distinct])
            ax.set_xticks([], minor=True)


@styled()
def scatter(
    frame: pd.DataFrame,
    ax: Axes | None = None,
    *,
    metric: str | None = None,
    step: str = "last",
    selection: str | None = None,
    test_env: str | None = None,
    averaged: bool = False,
    algorithms: Names = None,
) -> Axes:
    """Sharpness against target accuracy, with each algorithm's mean, its 95% intervals over trials, and Kendall's τ.

    A small point is a run, and with several targets each one's mean is subtracted. If they are `averaged`, it is one
    trial's mean over the targets that all the algorithms have.
    """
    (frame, ax, metric), handles, drawn = prepared(frame, ax, metric), dict[str, Any](), []
    quantity, (runs, when) = quantity_of(frame, metric), panel.shown_runs(frame, step, selection)
    whole, runs = runs.get(metric), runs if test_env is None else runs[runs["test_env_name"] == test_env]
    if averaged:
        runs = runs[runs["algorithm"].isin(chosen_labels(frame, algorithms))]
        runs = runs[runs.groupby("test_env")["algorithm"].transform("nunique") == runs["algorithm"].nunique()]
    centred = runs["test_env"].nunique() > 1 and not averaged
    offset = runs.groupby("test_env")["accuracy"].transform("mean") if centred else 0
    runs = runs.assign(y=100 * (runs["accuracy"] - offset), unsound=is_unsound(runs))
    for label, own, look in series(frame, runs, metric, algorithms, by=_points_by(frame)):
        own = own.assign(x=scaled(own[metric], quantity))
        own = _over_targets(own, ["x", "y"], _DRAW[:2] if selection else _DRAW) if averaged else own
        drawn.append(own := _without_unsound(ax, own, look))
        ax.plot(own["x"], own["y"], **dots(look, markersize=2.4, alpha=0.4))
        handles[label] = _mean_point(ax, own.groupby("trial_seed")[["x", "y"]].mean(), look)
    finished(ax, handles | _ring(ax), metric)
    points = pd.concat(drawn)
    label_axis(ax.xaxis, metric, quantity, points["x"] if averaged else whole)
    ax.set_xlabel(f"{ax.get_xlabel()}, {when}")
    ax.set_ylabel("accuracy minus the target's mean (points)" if centred else "target accuracy (%)")
    if len(points) > 2:
        (tau,) = statistics.kendall(points["x"].to_numpy(), points["y"].to_numpy(), np.ones((1, len(points))))
        ax.set_title("" if np.isnan(tau) else f"τ = {tau:+.2f}".replace("-", "−"))
    return ax


def _mean_point(ax: Axes, trials: pd.DataFrame, look: panel.Look) -> Any:
    style = dots(look, markersize=5.5, alpha=1, markeredgewidth=0.5, markeredgecolor="white", zorder=3)
    if trials.empty:
        return ax.plot([], [], **style)[0]
    x, y = (statistics.t_interval(trials[name].to_numpy()) for name in "xy")
    ax.plot(
        [x.low, x.high, np.nan, x.mean, x.mean],
        [y.mean, y.mean, np.nan, y.low, y.high],
        color=look["color"],
        linewidth=0.7,
    )
    return ax.plot(x.mean, y.mean, **style)[0]


def _points_by(frame: pd.DataFrame) -> str:
    """The rows of a large grid are drawn alike."""
    return "algorithm" if frame["algorithm"].nunique() <= 16 else "family"


@styled()
def bounds(
    frame: pd.DataFrame,
    ax: Axes | None = None,
    *,
    bound: str = "disagreement",
    step: str = "last",
    selection: str | None = None,
    algorithms: Names = None,
) -> Axes:
    """A bound against the true error, a point for each run. It covers the runs above the dashed line."""
    (frame, ax, bound), handles = prepared(frame, ax, bound), {}
    runs, when = panel.shown_runs(frame, step, selection)
    for label, own, look in series(frame, runs, bound, algorithms, by=_points_by(frame)):
        (handles[label],) = ax.plot(100 * (1 - own["accuracy"]), 100 * own[bound], **dots(look, markersize=3))
    errors = 100 * (1 - np.linspace(runs["accuracy"].min(), runs["accuracy"].max()))
    ax.plot(errors, errors, color=GREY, linestyle="--", linewidth=0.8)
    if runs[bound].max() > 20:
        ax.set_yscale("log")
        ax.minorticks_off()
    if runs[bound].max() > 1:
        ax.axhline(100, color=GREY, linewidth=0.6)  # from where it is vacuous
    ax.set(xlabel=f"target error (%), {when}", ylabel=f"{literal(bound)} (%)")
    return finished(ax, handles, bound)


@styled()
def forest(
    frame: pd.DataFrame,
    ax: Axes | None = None,
    *,
    metric: str = "accuracy",
    baseline: str = "ERM",
    selection: str = "iid",
    algorithms: Names = None,
) -> Axes:
    """Each algorithm minus the baseline, with the 95% interval over trials that `compare` gives."""
    frame, ax, metric = prepared(frame, ax, metric)
    quantity, every = quantity_of(frame, metric), panel.looks(frame)
    pairs = comparisons(frame, baseline, selection, [metric])[0].set_index("algorithm")
    labels = [label for label in chosen_labels(frame, algorithms) if label in pairs.index]
    ax.axvline(0, color=GREY, linewidth=0.8)
    for row, label in enumerate(labels):
        mean, low, high = scaled(pairs.loc[label, ["difference", "low", "high"]], quantity)
        ax.plot([low, high], [row, row], color=every[label]["color"])
        ax.plot(mean, row, **every[label])
    unsound = {label: f"{label} (near chance)" for label in pairs.index[pairs["doubt"] == "near_chance"]}
    panel.name_rows(ax, [unsound.get(label, label) for label in labels])
    difference = f"Δ {panel.title(metric, quantity)} from {baseline}"
    difference = f"{difference} (points)" if quantity.percent else quantity.with_unit(difference)
    ax.set_xlabel(textwrap.fill(literal(difference), 48))
    return ax
