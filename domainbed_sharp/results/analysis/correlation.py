"""Does a measure or a bound predict target accuracy, or another metric?"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.results.analysis import statistics
from domainbed_sharp.results.analysis.checkpoint_warnings import about_checkpoints, unsound_models
from domainbed_sharp.results.analysis.checkpoints import COLLAPSED
from domainbed_sharp.results.analysis.declarations import how_measured, settings_by_row
from domainbed_sharp.results.analysis.frame import with_warnings
from domainbed_sharp.results.analysis.lookup import looked_up
from domainbed_sharp.results.analysis.selection import SELECTED, eligible, highest, searched, single
from domainbed_sharp.results.grouping.comparability import cohorts, stated
from domainbed_sharp.store.warnings import WarningRecord

ALL = "all"
MIN_RUNS = 3  # in a group, for a τ
MIN_DRAWS = 8  # for an interval


def one_per_run(frame: pd.DataFrame, step: str) -> pd.DataFrame:
    """Each run's last or iid-selected checkpoint, since its checkpoints are not independent samples.

    `flag` says "diverged" or "collapsed" for a run that would distort a correlation.
    """
    if step not in ("last", "iid"):
        raise UserError(unknown("step", step, ["last", "iid"]))
    runs = single(
        frame[frame["last"]]
        if step == "last"
        else highest(eligible(frame), "val_accuracy", ["run", "algorithm", "test_env"])
    )
    shares = runs.reindex(columns=["top_class_share", "top_class_share_clean"]).max(axis=1)
    diverged = runs.reindex(columns=["diverged"], fill_value=False)["diverged"].astype(bool)
    return runs.copy().assign(flag=np.select([diverged, shares >= COLLAPSED], ["diverged", "collapsed"], ""))


def survivor_warnings(frame: pd.DataFrame) -> list[WarningRecord]:
    cause = "The search was cut, so the runs that reached their last step were selected by their validation score."
    cut = frame[frame["cut"]] if "cut" in frame else frame.iloc[:0]
    return about_checkpoints("survivors", cause, "That narrows their range, and can hide or make a correlation.", cut)


def correlate(
    frame: pd.DataFrame, metrics: Sequence[str], *, step: str = "last", against: str = "accuracy"
) -> pd.DataFrame:
    """Kendall's τ of each metric with `against`, and with source validation accuracy held fixed.

    `scope` is "group" for one algorithm and test environment, "within" for the mean over those, "pooled" for
    the mean over test environments with the algorithms pooled, and "granulated" for grids.
    """
    runs = one_per_run(looked_up(frame, [*metrics, against]), step)
    return with_warnings(correlations(runs, metrics, against), [*flag_warnings(runs), *survivor_warnings(frame)], frame)


def flag_warnings(runs: pd.DataFrame) -> list[WarningRecord]:
    found = unsound_models(runs[runs["flag"] == ""])
    for flag, what in (("diverged", "diverged"), ("collapsed", "collapsed to one class")):
        cause = f"Runs that {what} are left out of the correlations and of their figures."
        found += about_checkpoints(flag, cause, "Narrow the search if they are many.", runs[runs["flag"] == flag])
    return found


def correlations(runs: pd.DataFrame, metrics: Sequence[str], against: str = "accuracy") -> pd.DataFrame:
    """The correlations among the rows of `one_per_run`."""
    for metric in {*metrics, against} & {*SELECTED} - {*runs}:
        raise UserError(f"{metric} belongs to a selection rule and not to a run, so it cannot be correlated.")
    taken: dict[tuple, Any] = {}
    runs = searched(runs).reset_index(drop=True)
    rows = [
        {"dataset": dataset, "metric": metric} | row
        for dataset, part in runs[runs["flag"] == ""].groupby("dataset", sort=False)
        for metric in metrics
        for row in _metric_rows(part[part[metric].notna() & part[against].notna()], metric, against, taken)
    ]
    columns = ["dataset", "metric", "scope", "algorithm", "test_env", "n", "tau", "low", "high"]
    return pd.DataFrame(rows, columns=[*columns, "partial_tau", "partial_low", "partial_high"])


def with_draws(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """The runs in order, each with its `draw` and the `cohort` inside which it may be ranked.

    One draw of seed and hyper-parameters recurs in every environment, so its runs are not independent.
    """
    runs = runs.assign(draw=runs.groupby(["trial_seed", "hparams_seed", _grid_points(runs)]).ngroup())
    runs = runs.iloc[np.lexsort((runs["test_env"], pd.factorize(runs["family"])[0]))]
    return runs.assign(cohort=_cohorts(runs, metric))


def _metric_rows(runs: pd.DataFrame, metric: str, against: str, taken: dict[tuple, Any]) -> Iterator[dict[str, Any]]:
    """`taken` keeps each τ, since the metrics share one, and the scopes often share their groups."""
    if runs.empty:
        return
    runs = with_draws(runs, metric)
    counts = statistics.resamples(runs["draw"].nunique())

    def taus(group: pd.DataFrame) -> tuple[Any, Any]:
        def tau(a: str, b: str) -> Any:
            draws = group["draw"].to_numpy()
            key = a, b, counts.shape, group.index.to_numpy().tobytes(), draws.tobytes()
            if key not in taken:
                taken[key] = statistics.kendall(group[a].to_numpy(float), group[b].to_numpy(float), counts, draws)
            return taken[key]

        xy, xz, yz = tau(metric, against), tau(metric, "val_accuracy"), tau(against, "val_accuracy")
        return xy, statistics.partial_kendall(xy, xz, yz)

    def row(groups: list[pd.DataFrame], values: list[tuple[Any, Any]]) -> dict[str, Any]:
        # Many resamples lose an algorithm of few draws, which would pull the interval towards the others.
        enough = all(group["n_draws"].to_numpy().min() >= MIN_DRAWS for group in groups)
        result: dict[str, Any] = {"n": sum(map(len, groups))}
        for prefix, drawn in zip(("", "partial_"), zip(*values, strict=True), strict=True):
            found = statistics.bootstrap_interval(statistics.mean_of_defined(list(drawn)))
            low, high = (found.low, found.high) if enough else (math.nan, math.nan)
            result |= {f"{prefix}tau": found.mean, f"{prefix}low": low, f"{prefix}high": high}
        return result

    for scope, keys in (("within", ["family", "test_env"]), ("pooled", ["engine", "test_env"])):
        keys = [*keys, "cohort"]
        narrow = runs[list({*keys, "family", "test_env_name", "draw", metric, against, "val_accuracy"})]
        narrow = narrow.assign(n_draws=runs.groupby(list({*keys, "family"}))["draw"].transform("nunique"))
        groups = [group for _, group in narrow.groupby(keys, sort=False) if len(group) >= MIN_RUNS]
        values = [taus(group) for group in groups]
        if groups:
            yield {"scope": scope, "algorithm": ALL, "test_env": ALL} | row(groups, values)
        for group, value in zip(groups, values, strict=True) if scope == "within" else ():
            where = {"algorithm": group["family"].iloc[0], "test_env": group["test_env_name"].iloc[0]}
            yield {"scope": "group"} | where | row([group], [value])
    if not math.isnan(tau := granulated_tau(runs, metric, against)):
        yield {"scope": "granulated", "algorithm": ALL, "test_env": ALL, "n": len(runs), "tau": tau}


def _cohorts(runs: pd.DataFrame, metric: str) -> np.ndarray:
    """Runs are ranked together only if they had the same data, and the metric was measured on them in the same way."""
    data = {
        label: stated({"data": own["data"]} if "data" in own else {}) for label, own in settings_by_row(runs).items()
    }
    declared = runs.reindex(columns=["algorithm", "quantities"]).astype(object).fillna("{}")
    pairs = list(declared.itertuples(index=False, name=None))
    kinds = list(dict.fromkeys(pairs))
    found = dict(zip(kinds, cohorts(data[label] | how_measured(text, metric) for label, text in kinds), strict=True))
    return np.array([found[pair] for pair in pairs])


def _grid(runs: pd.DataFrame) -> pd.DataFrame:
    """A column for each --hparams setting, as text."""
    settings = settings_by_row(runs)
    points = {
        label: {k: repr(v) for k, v in own.items() if k.startswith("hparams.")} for label, own in settings.items()
    }
    return pd.DataFrame.from_dict(points, "index").reindex(runs["algorithm"]).fillna("").set_axis(runs.index)


def _grid_points(runs: pd.DataFrame) -> pd.Series:
    """Numbers the grid points of each algorithm from 0."""
    rows = runs[["family", "algorithm"]].drop_duplicates("algorithm").set_index("algorithm")
    return runs["algorithm"].map(rows.groupby("family").cumcount()).astype(int)


def granulated_tau(runs: pd.DataFrame, metric: str, against: str) -> float:
    """The mean over a grid's axes of the mean τ among runs that differ along that axis alone (Jiang et al., 2020)."""
    if runs["algorithm"].nunique() == runs["family"].nunique():
        return math.nan
    grid = _grid(runs)
    fixed = [runs[name] for name in ("family", "test_env", "trial_seed", "hparams_seed", "cohort")]
    axes = []
    for axis in (name for name in grid if grid[name].nunique() > 1):
        lines = runs.groupby([*fixed, *(grid[name] for name in grid if name != axis)])
        taus = [
            statistics.kendall(line[metric].to_numpy(float), line[against].to_numpy(), np.ones((1, len(line))))
            for _, line in lines
            if len(line) > 1
        ]
        axes += [statistics.mean_of_defined(taus)] if taus else []
    return float(statistics.mean_of_defined(axes)[0]) if axes else math.nan
