"""What the panels of every figure share: their runs, their series, their axes and their legend."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from domainbed_sharp.errors import UserError
from domainbed_sharp.results.analysis.correlation import one_per_run
from domainbed_sharp.results.analysis.declarations import of_fixed_head
from domainbed_sharp.results.analysis.lookup import looked_up, sharpnesses
from domainbed_sharp.results.analysis.selection import select
from domainbed_sharp.results.figures import plotting
from domainbed_sharp.results.figures.plotting import literal, log_axis
from domainbed_sharp.results.grouping.labels import chosen_labels
from domainbed_sharp.results.reading.metrics import PLACES, Address
from domainbed_sharp.store.quantities import Quantity

Names = Sequence[str] | None
Look = dict[str, Any]
GREY = "#777777"


def prepared(frame: pd.DataFrame, ax: Axes | None, metric: str | None) -> tuple[pd.DataFrame, Axes, str]:
    """The frame with the metric's column, the axes, and the metric, which is by default the sharpness."""
    if frame["dataset"].nunique() != 1:
        raise UserError(f"A panel shows one dataset. Choose among: {', '.join(frame['dataset'].unique())}.")
    if metric is None:
        if not (usual := sharpnesses(frame)):
            raise UserError("These runs have no sharpness of their trained weights. `dbsharp measure` adds it.")
        frame = frame[~of_fixed_head(frame, metric := usual[0])]
    return looked_up(frame, [metric]), plotting.panels(1)[1][0] if ax is None else ax, metric


def shown_runs(frame: pd.DataFrame, step: str, selection: str | None) -> tuple[pd.DataFrame, str]:
    """The checkpoints of a table under `selection`, or else each run's that `correlate` takes; and that in words."""
    if selection:
        return select(frame, selection), f"under {selection} selection"
    return one_per_run(frame, step).query("flag == ''"), f"at each run's {step} step"


def looks(frame: pd.DataFrame) -> dict[str, Look]:
    """A name has one look among the rows and the families, also in a part of the sweep that lacks other names."""
    return plotting.looks([*frame.attrs.get("names", ()), *frame["algorithm"].unique(), *frame["family"].unique()])


def series(
    frame: pd.DataFrame, rows: pd.DataFrame, metric: str, algorithms: Names, by: str = "algorithm"
) -> Iterator[tuple[str, pd.DataFrame, Look]]:
    if metric not in rows:
        raise UserError(f"{metric} belongs to a selection rule, so this figure cannot show it.")
    every, labels = looks(frame), chosen_labels(frame, algorithms)
    groups = dict(list(rows[rows["algorithm"].isin(labels) & rows[metric].notna()].groupby(by)))
    for label in frame.drop_duplicates("algorithm").set_index("algorithm", drop=False).loc[labels, by].unique():
        if label in groups:
            yield label, groups[label], every[label]


def dots(look: Look, **changes: Any) -> Look:
    found: Look = look | {"linestyle": "", "alpha": 0.8, "markeredgewidth": 0, "markersize": 3.8} | changes
    return found | {
        "markersize": found["markersize"] * {"*": 1.6, "X": 1.2, "P": 1.2, "D": 0.85}.get(found["marker"], 1)
    }


def with_band(ax: Axes, trials: pd.DataFrame, look: Look) -> Any:
    """The line of the mean of each column, and DomainBed's standard error around it."""
    mean, error = trials.mean(), trials.std(ddof=0) / len(trials) ** 0.5
    ax.fill_between(mean.index, mean - error, mean + error, color=look["color"], alpha=0.15, linewidth=0)
    return ax.plot(mean, **look)[0]


def name_rows(ax: Axes, labels: Sequence[str]) -> None:
    ax.set_yticks(range(len(labels)), [textwrap.fill(literal(label), 22) for label in labels])
    ax.set_ylim(len(labels) - 0.5, -0.5)


def scaled(values: Any, quantity: Quantity) -> Any:
    return 100 * values if quantity.percent else values


def title(metric: str, quantity: Quantity) -> str:
    address, own = Address.of(metric), quantity.title
    own = (own[:1].lower() + own[1:] if own[1:2].islower() else own) or metric
    if address.where or address.term or not quantity.where:
        return own
    return f"{own} on {PLACES['val']}" if quantity.held_out else f"{quantity.split} {own}"


def label_axis(axis: Any, metric: str, quantity: Quantity, values: pd.Series) -> None:
    axis.set_label_text(literal(quantity.with_unit(title(metric, quantity))))
    if not quantity.percent and values.max() > 10 * values.min():
        log_axis(axis, values)


def finished(ax: Axes, handles: dict[str, Any], metric: str) -> Axes:
    """Add a legend beside the axes, where it hides nothing."""
    if not handles:
        raise UserError(f"None of these runs has {metric} at the steps that the figure shows.")
    labels = plotting.legend_labels(handles)
    for artist, label in zip(handles.values(), labels, strict=True):
        artist.set_label(label)
    wrapped = [textwrap.fill(label, 20, subsequent_indent=" ") for label in labels]
    ax.legend(handles.values(), wrapped, loc="center left", bbox_to_anchor=(1, 0.5), handletextpad=0.1)
    return ax
