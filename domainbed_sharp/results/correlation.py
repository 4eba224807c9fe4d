"""Does a measure or a bound predict target accuracy?"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from domainbed_sharp.errors import UserError, unknown, warn
from domainbed_sharp.results import statistics
from domainbed_sharp.results.selection import highest, single

ALL = "all"
MIN_RUNS = 3  # in a group, for a τ
MIN_DRAWS = 8  # for an interval
COLLAPSED = 0.999  # share of the source examples predicted as one class


def one_per_run(frame: pd.DataFrame, step: str) -> pd.DataFrame:
    """Each run's last or iid-selected checkpoint, since its checkpoints are not independent samples.

    `flag` says "diverged" or "collapsed" for a run that would distort a correlation.
    """
    if step not in ("last", "iid"):
        raise UserError(unknown("step", step, ["last", "iid"]))
    runs = single(frame)
    runs = runs[runs["last"]] if step == "last" else highest(runs, "val_accuracy", ["run", "algorithm"])
    shares = runs.reindex(columns=["top_class_share", "top_class_share_clean"]).max(axis=1)
    diverged = runs["reason"].astype(str).str.contains("diverged")
    return runs.assign(flag=np.select([diverged, shares >= COLLAPSED], ["diverged", "collapsed"], ""))


def correlate(frame: pd.DataFrame, metrics: Sequence[str], *, step: str = "last") -> pd.DataFrame:
    """Kendall's τ of each metric with target accuracy, and with source validation accuracy held fixed.

    `scope` is "group" for one algorithm and test environment, "within" for the mean over those, "pooled" for
    the mean over test environments with the algorithms pooled, and "granulated" for grids.
    """
    for metric in metrics:
        if metric not in frame:
            raise UserError(unknown("metric", metric, frame.select_dtypes("float").columns))
    runs = one_per_run(frame, step)
    for row in runs[runs["flag"] != ""].itertuples():
        warn(f"{row.run} has {row.flag}, and is left out.")
    rows = [
        {"dataset": dataset, "metric": metric} | row
        for dataset, part in runs[runs["flag"] == ""].groupby("dataset", sort=False)
        for metric in metrics
        for row in _metric_rows(part[part[metric].notna()], metric)
    ]
    columns = ["dataset", "metric", "scope", "algorithm", "test_env", "n", "tau", "low", "high"]
    return pd.DataFrame(rows, columns=[*columns, "partial_tau", "partial_low", "partial_high"])


def _metric_rows(runs: pd.DataFrame, metric: str) -> Iterator[dict[str, Any]]:
    if runs.empty:
        return
    # One draw of seed and hyper-parameters recurs in every environment, so its runs are resampled together.
    runs = runs.assign(draw=runs.groupby(["trial_seed", "hparams_seed", _grid_points(runs)]).ngroup())
    runs = runs.iloc[np.lexsort((runs["test_env"], pd.factorize(runs["family"])[0]))]
    counts = statistics.resamples(runs["draw"].nunique())

    def taus(group: pd.DataFrame) -> tuple[Any, Any]:
        x, y, z = (group[name].to_numpy(float) for name in (metric, "accuracy", "val_accuracy"))
        xy, xz, yz = (statistics.kendall(a, b, counts[:, group["draw"]]) for a, b in ((x, y), (x, z), (y, z)))
        return xy, statistics.partial_kendall(xy, xz, yz)

    def row(groups: list[pd.DataFrame], values: list[tuple[Any, Any]]) -> dict[str, Any]:
        # Many resamples lose an algorithm of few draws, which would pull the interval towards the others.
        enough = all(group.groupby("family")["draw"].nunique().min() >= MIN_DRAWS for group in groups)
        result: dict[str, Any] = {"n": sum(map(len, groups))}
        for prefix, drawn in zip(("", "partial_"), zip(*values, strict=True), strict=True):
            found = statistics.bootstrap_interval(statistics.mean_of_defined(list(drawn)))
            low, high = (found.low, found.high) if enough else (math.nan, math.nan)
            result |= {f"{prefix}tau": found.mean, f"{prefix}low": low, f"{prefix}high": high}
        return result

    for scope, keys in (("within", ["family", "test_env"]), ("pooled", ["engine", "test_env"])):
        groups = [group for _, group in runs.groupby(keys, sort=False) if len(group) >= MIN_RUNS]
        values = [taus(group) for group in groups]
        if groups:
            yield {"scope": scope, "algorithm": ALL, "test_env": ALL} | row(groups, values)
        for group, value in zip(groups, values, strict=True) if scope == "within" else ():
            where = {"algorithm": group["family"].iloc[0], "test_env": group["test_env_name"].iloc[0]}
            yield {"scope": "group"} | where | row([group], [value])
    if not math.isnan(tau := granulated_tau(runs, metric)):
        yield {"scope": "granulated", "algorithm": ALL, "test_env": ALL, "n": len(runs), "tau": tau}


def _grid(runs: pd.DataFrame) -> pd.DataFrame:
    """A column for each --hparams setting, as text."""
    parsed = {text: json.loads(text) for text in runs["settings"].unique()}
    rows = [{k: repr(v) for k, v in parsed[text].items() if k.startswith("hparams.")} for text in runs["settings"]]
    return pd.DataFrame(rows, index=runs.index).fillna("")


def _grid_points(runs: pd.DataFrame) -> pd.Series:
    """Numbers the grid points of each algorithm from 0."""
    return runs.groupby("family")["algorithm"].transform(lambda labels: pd.factorize(labels)[0]).astype(int)


def granulated_tau(runs: pd.DataFrame, metric: str) -> float:
    """The mean over a grid's axes of the mean τ among runs that differ along that axis alone (Jiang et al., 2020)."""
    grid = _grid(runs)
    fixed = [runs[name] for name in ("family", "test_env", "trial_seed", "hparams_seed")]
    axes = []
    for axis in (name for name in grid if grid[name].nunique() > 1):
        lines = runs.groupby([*fixed, *(grid[name] for name in grid if name != axis)])
        taus = [
            statistics.kendall(line[metric].to_numpy(float), line["accuracy"].to_numpy(), np.ones((1, len(line))))
            for _, line in lines
            if len(line) > 1
        ]
        axes += [statistics.mean_of_defined(taus)] if taus else []
    return float(statistics.mean_of_defined(axes)[0]) if axes else math.nan
