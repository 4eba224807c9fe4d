"""Whole figures at a column's width, for `dbsharp plot` and the report: the panels of plots.py, under one legend."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.results.analysis.checkpoint_warnings import fixed_head_notes
from domainbed_sharp.results.analysis.comparison import comparisons
from domainbed_sharp.results.analysis.correlation import flag_warnings, one_per_run
from domainbed_sharp.results.analysis.declarations import of_fixed_head
from domainbed_sharp.results.analysis.frame import Results
from domainbed_sharp.results.analysis.selection import select, single
from domainbed_sharp.results.analysis.winners import varied_hparams
from domainbed_sharp.results.figures import mistakes, plots
from domainbed_sharp.results.figures.panel import shown_runs
from domainbed_sharp.results.figures.plotting import COLUMN, legend, literal, panels, styled
from domainbed_sharp.results.grouping.labels import chosen_labels
from domainbed_sharp.results.reading.metrics import MAIN_BOUND, SHARPNESS
from domainbed_sharp.store.warnings import WarningRecord

OF_MISTAKES = ("confusion", "reliability")
OF_ALL_RUNS = ("hparam", "scatter", "bounds")  # unless a selection rule is named


@dataclass(frozen=True)
class Options:
    dataset: str | None = None
    test_envs: Sequence[str] | None = None
    metrics: Sequence[str] | None = None
    algorithms: Sequence[str] | None = None
    hparam: Sequence[str] | None = None
    baseline: str = "ERM"
    selection: str | None = None
    step: str = "last"
    width: float = COLUMN

    @property
    def rule(self) -> str:
        return self.selection or "iid"


@styled()
def draw(kind: str, results: Results, options: Options) -> Figure:
    if options.step != "last" and (options.selection or kind not in OF_ALL_RUNS):
        raise UserError(f"Here --selection chooses the checkpoints of `plot {kind}`, so leave out --step.")
    frame = _chosen(kind, results, options)
    if kind in OF_MISTAKES:
        return _mistakes(kind, results, frame, options)
    frame, metrics = _with_metrics(kind, results, frame, options)
    if len(metrics) > 1 and kind in ("scatter", "terms"):
        raise UserError(f"`plot {kind}` shows one metric. Give one name to --metrics.")
    figure = _LAYOUTS[kind](frame, metrics, options)
    legend(figure)
    figure.align_ylabels()
    return figure


def remarks_on(kind: str, results: Results, options: Options) -> tuple[list[WarningRecord], list[WarningRecord]]:
    """The warnings about what the figure leaves out, and the notes on what it shows."""
    frame = _chosen(kind, results, options)
    notes = fixed_head_notes(frame, options.metrics or ())
    if kind == "forest":
        frame, metrics = _with_metrics(kind, results, frame, options)
        return comparisons(frame, options.baseline, options.rule, metrics)[1], notes
    of_all = kind in OF_ALL_RUNS and not options.selection
    return flag_warnings(one_per_run(frame, options.step)) if of_all else [], notes


def _chosen(kind: str, results: Results, options: Options) -> pd.DataFrame:
    frame = results.checkpoints
    if options.dataset or (len(results.environments) > 1 and kind != "scatter"):
        frame = frame[frame["dataset"] == results.dataset(options.dataset)]
    if not options.test_envs:
        return frame
    names, numbers = frame["test_env_name"], frame["test_env"].astype(str)
    for name in set(options.test_envs) - {*names, *numbers}:
        raise UserError(unknown("target", name, names.unique()))
    return frame[names.isin(options.test_envs) | numbers.isin(set(options.test_envs) - {*names})]


def _with_metrics(kind: str, results: Results, frame: pd.DataFrame, options: Options) -> tuple[pd.DataFrame, list[str]]:
    """Unasked, a figure shows no measure of a fixed head and no vacuous value: no error exceeds 100%."""
    if options.metrics:
        return frame, results.metrics(options.metrics)
    flat = results.sharpnesses[:1]
    usual = {
        "curves": ["accuracy", *flat, *(f"{name}@target" for name in flat)],
        "hparam": [*flat, "accuracy"],
        "scatter": flat,
        "forest": ["accuracy", *flat],
        "bounds": results.telling_bounds,
        "layers": [SHARPNESS, f"{SHARPNESS}@target"],
        "terms": [MAIN_BOUND],
    }[kind]
    frame = frame.assign(
        **{name: frame[name].mask(of_fixed_head(frame, name)) for name in results.metrics(None, usual)}
    )
    frame = frame.assign(**{name: frame[name].clip(upper=1) for name in usual}) if kind == "bounds" else frame
    metrics = [name for name in results.metrics(None, usual) if frame[name].notna().any()]
    if kind == "curves":  # a run that was measured afterwards has its sharpness at the last step alone
        metrics = [name for name in metrics if name == "accuracy" or frame.loc[~frame["last"], name].notna().any()]
    if not metrics:
        raise UserError(f"These runs have nothing that `plot {kind}` shows. `dbsharp measure` adds it.")
    return frame, metrics


def _mistakes(kind: str, results: Results, frame: pd.DataFrame, options: Options) -> Figure:
    if options.metrics:
        raise UserError(f"`plot {kind}` takes no --metrics.")
    groups = dict(list(select(frame, options.rule).groupby("algorithm")))
    if not (chosen := {label: groups[label] for label in chosen_labels(frame, options.algorithms) if label in groups}):
        raise UserError(f"`{options.rule}` chooses nothing here: it needs {results.needs(options.rule)}.")
    if kind == "reliability":
        return mistakes.reliability(chosen, [*frame["algorithm"].unique(), *frame["family"].unique()], options.width)
    return mistakes.confusion(chosen, results.classes(results.dataset(options.dataset), chosen), options.width)


def _stacked(plot: Callable, frame: pd.DataFrame, metrics: list[str], options: Options) -> Figure:
    """A panel for each metric, over one axis."""
    figure, axes = panels(len(metrics), 1, 1.45 if len(metrics) < 3 else 1.25, options.width, sharex=True)
    for ax, metric in zip(axes, metrics, strict=True):
        plot(frame, ax, metric=metric, algorithms=options.algorithms).label_outer()
    return figure


def _curves(frame: pd.DataFrame, metrics: list[str], options: Options) -> Figure:
    return _stacked(partial(plots.curves, selection=options.rule), frame, metrics, options)


def _layers(frame: pd.DataFrame, metrics: list[str], options: Options) -> Figure:
    return _stacked(partial(plots.layers, selection=options.rule), frame, metrics, options)


def _hparam(frame: pd.DataFrame, metrics: list[str], options: Options) -> Figure:
    if not options.hparam and len(varied := varied_hparams(frame, "family")) != 1:
        raise UserError(
            f"Name one or several hyper-parameters with --hparam. These vary: {', '.join(varied) or 'none'}."
        )
    plot = partial(plots.hparam, name=options.hparam or varied, step=options.step, selection=options.selection)
    return _stacked(plot, frame, metrics, options)


def _scatter(frame: pd.DataFrame, metrics: list[str], options: Options) -> Figure:
    """A panel for each dataset, or for each target of one (Zou et al., Figures 3, 5, 6 and 8)."""
    (metric,), several = metrics, frame["dataset"].nunique() > 1
    runs, when = shown_runs(frame, options.step, options.selection)
    runs = runs[runs.reindex(columns=[metric])[metric].notna()]
    if runs.empty:
        raise UserError(f"No sound run has {metric} {when}: each lacks it, diverged or collapsed.")
    labels = chosen_labels(frame, options.algorithms)
    runs = runs[runs["algorithm"].isin(labels)]
    names = list(runs["dataset"].unique() if several else runs.groupby("test_env")["test_env_name"].first())
    figure, axes = panels(
        len(names), _across(options, 1.6), 1.55 if names[1:] else 2, options.width, sharex=not several
    )
    plot = partial(plots.scatter, metric=metric, step=options.step, selection=options.selection)
    for ax, name in zip(axes, names, strict=True):
        if several:
            own = frame[frame["dataset"] == name]
            plot(own, ax, averaged=True, algorithms=[each for each in labels if (own["algorithm"] == each).any()])
        else:
            plot(frame, ax, test_env=name, algorithms=labels)
        title = textwrap.fill(literal(name if several else f"target {name}"), 22)
        ax.set_title(f"{title}\n{ax.get_title()}".strip())
    return _with_shared_labels(figure, axes, axes[0].get_ylabel())


def _terms(frame: pd.DataFrame, metrics: list[str], options: Options) -> Figure:
    targets = single(frame).groupby("test_env")["test_env_name"].first()
    height = 0.15 * _lines(frame, options) + 0.3
    figure, axes = panels(max(1, len(targets)), _across(options, 1.6), height, options.width, sharex=True)
    plot = partial(plots.terms, frame, bound=metrics[0], selection=options.rule, algorithms=options.algorithms)
    rows, columns = None, _across(options, 1.6)
    for index, (ax, name) in enumerate(zip(axes, targets, strict=False)):
        plot(ax, test_env=name).set_title(f"target {literal(name)}")
        before, rows = rows, [each.get_text() for each in ax.get_yticklabels()]
        ax.tick_params(labelleft=index % columns == 0 or rows != before)
    return _with_shared_labels(figure, axes, "")


def _bounds(frame: pd.DataFrame, metrics: list[str], options: Options) -> Figure:
    figure, axes = panels(len(metrics), _across(options, 1.6), 1.15 if len(metrics) > 1 else 1.8, options.width)
    plot = partial(plots.bounds, frame, step=options.step, selection=options.selection, algorithms=options.algorithms)
    for ax, name in zip(axes, metrics, strict=True):
        plot(ax, bound=name).set_title(literal(name))
    return _with_shared_labels(figure, axes, "bound or estimate (%)")


def _forest(frame: pd.DataFrame, metrics: list[str], options: Options) -> Figure:
    figure, axes = panels(len(metrics), 1, 0.16 * _lines(frame, options) + 0.2, options.width)
    for ax, metric in zip(axes, metrics, strict=True):
        plots.forest(
            frame, ax, metric=metric, baseline=options.baseline, selection=options.rule, algorithms=options.algorithms
        )
    return figure


def _lines(frame: pd.DataFrame, options: Options) -> int:
    return sum(1 + len(label) // 23 for label in chosen_labels(frame, options.algorithms))


def _across(options: Options, inches: float) -> int:
    return max(1, int(options.width / inches))


def _with_shared_labels(figure: Figure, axes: list, vertical: str) -> Figure:
    figure.supxlabel(textwrap.fill(axes[0].get_xlabel(), int(17 * figure.get_figwidth())), fontsize=8)
    if vertical:
        figure.supylabel(vertical, fontsize=8)
    for ax in axes:
        ax.set(xlabel="", ylabel="")
    return figure


_LAYOUTS = {
    "curves": _curves,
    "layers": _layers,
    "hparam": _hparam,
    "scatter": _scatter,
    "terms": _terms,
    "bounds": _bounds,
    "forest": _forest,
}
