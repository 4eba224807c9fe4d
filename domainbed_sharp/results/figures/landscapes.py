"""The figures of `dbsharp landscape`, from the rows of landscape.csv. Each domain of a role weighs the same."""

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from domainbed_sharp.results.figures.plotting import COLUMN, legend, log_axis, looks, panels, styled

ROLES = ("source", "target")


def _means(table: pd.DataFrame, role: str, keys: list[str]) -> pd.DataFrame:
    """NaN, and so a gap in the figure, wherever one domain's loss is not finite."""
    own = table[table["role"] == role].astype({"loss": float, "error": float})
    means = own.groupby(keys, sort=False)[["loss", "error"]].agg(lambda values: np.mean(values.to_numpy()))
    return means.where(np.isfinite(means))


@styled()
def radius_figure(table: pd.DataFrame) -> Figure:
    figure, axes = panels(2, height=1.4, sharey=True)
    every, handles, rises = looks(table["run"].unique()), {}, []
    for ax, role in zip(axes, ROLES, strict=True):
        for run, own in table.groupby("run", sort=False):
            losses = _means(own, role, ["radius", "direction"])["loss"].unstack()
            rise = losses - losses.loc[0]
            mean, low, high = (getattr(rise, how)(axis=1, skipna=False) for how in ("mean", "min", "max"))
            (handles[run],) = ax.plot(mean, markersize=2.5, **every[run])
            ax.fill_between(
                rise.index, low, high, color=every[run]["color"], alpha=0.3 / len(every) ** 0.7, linewidth=0
            )
            rises += list(mean.dropna())
        ax.set(title=role, xlabel="radius")
    if max(rises, default=0) > 30:  # a loss that explodes would flatten everything before it
        axes[0].set_yscale("symlog", linthresh=1)
    axes[0].set_ylabel("rise in loss")
    legend(figure, handles)
    return figure


@styled()
def line_figure(table: pd.DataFrame, names: list[str]) -> Figure:
    figure, axes = panels(4, height=1.05, sharex=True)
    every, handles = looks(names), {}
    for column, role in enumerate(ROLES):
        means = _means(table, role, ["x"]) * [1, 100]
        for ax, value in zip(axes[column::2], ("loss", "error"), strict=True):
            ax.plot(means[value], color="#777777", marker=".", markersize=3)
            for x, name in enumerate(names):
                (handles[name],) = ax.plot(x, means[value].get(x), **every[name] | {"markersize": 5, "linestyle": ""})
        log_axis(axes[column].yaxis, means["loss"].dropna())
        axes[column].set_title(role)
        axes[column + 2].set_xlabel("position on the line")
    axes[0].set_ylabel("loss")
    axes[2].set_ylabel("error (%)")
    legend(figure, handles)
    return figure


@styled()
def plane_figure(table: pd.DataFrame, places: dict[str, tuple[float, float]]) -> Figure:
    figure, axes = panels(2, height=1.55, width=COLUMN, sharey=True)
    every, handles = looks(places), {}
    for ax, role in zip(axes, ROLES, strict=True):
        losses = _means(table, role, ["y", "x"])["loss"].unstack()
        finite = losses.stack().dropna().clip(lower=1e-6)
        if finite.nunique() > 1:
            # The highest tenth shares a colour, so that a steep corner leaves the valley its contours.
            levels = np.geomspace(finite.min(), max(finite.quantile(0.9), finite.min() * 1.001), 13)
            values = np.ma.masked_invalid(losses.clip(lower=1e-6))
            filled = ax.contourf(
                losses.columns, losses.index, values, levels, norm=LogNorm(), cmap="cividis_r", extend="max"
            )
            bar = figure.colorbar(
                filled, ax=ax, location="bottom", ticks=levels[::6], format=StrMethodFormatter("{x:.3g}")
            )
            bar.set_label("loss")
            bar.ax.xaxis.set_minor_formatter(NullFormatter())
            bar.minorticks_off()
        for name, place in places.items():
            look = every[name] | {"linestyle": "", "markersize": 5, "markeredgecolor": "white", "markeredgewidth": 0.6}
            (handles[name],) = ax.plot(*place, **look)
        ax.set_title(role)
    axes[0].set_ylabel("distance in the weights" if len(places) > 1 else "radius")
    legend(figure, handles)
    return figure
