"""Each algorithm against a baseline, paired by trial and test environment."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from domainbed_sharp.errors import UserError, unknown, warn
from domainbed_sharp.results.document import Document, Table, number
from domainbed_sharp.results.selection import select, uneven_searches
from domainbed_sharp.results.statistics import CONFIDENCE, holm, t_interval

DEFAULT_METRICS = ("accuracy", "relative_flatness")
FEW_TRIALS = 5  # below this, finding no difference says little


def compare(
    frame: pd.DataFrame, baseline: str = "ERM", *, selection: str = "iid", metrics: Sequence[str] = ("accuracy",)
) -> pd.DataFrame:
    """A row for each dataset, algorithm and metric: the mean difference from `baseline`, and its interval.

    The environments of one trial are not independent, so they are averaged first; the t interval is over
    trials. `p_holm` corrects for all the comparisons of one metric.
    """
    chosen = select(frame, selection)
    names = [*frame["algorithm"].unique(), *frame["algorithm_name"].unique()]
    if baseline not in names:
        raise UserError(unknown("baseline", baseline, names))
    for metric in metrics:
        if metric not in chosen:
            raise UserError(unknown("metric", metric, chosen.select_dtypes("float").columns))
    rows = [
        {"dataset": dataset, "algorithm": label, "baseline": base["algorithm"].iloc[0], "metric": metric} | paired
        for dataset, runs in chosen.groupby("dataset", sort=False)
        for label, own, base in _with_baselines(runs, baseline)
        for metric in metrics
        if (paired := _paired(own, base, metric))
    ]
    if not rows:
        raise UserError(
            f"Under `{selection}` no other algorithm shares a dataset, engine, trial and test environment with "
            f"{baseline}. Add its runs with another --input_dir, or choose another --baseline or --selection."
        )
    for sentence in uneven_searches(frame) if selection != "last" else ():
        warn(sentence)
    table = pd.DataFrame(rows)
    table["p_holm"] = table.groupby("metric")["p"].transform(lambda p: holm(p.to_numpy()))
    table["verdict"] = [_verdict(row) for row in table.itertuples()]
    return table


def _with_baselines(runs: pd.DataFrame, baseline: str) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """Where the baseline has several variants, an algorithm meets the one whose settings it shares."""
    groups = dict(list(runs.groupby("algorithm", sort=False)))
    bases = (
        [baseline] if baseline in groups else [k for k, g in groups.items() if g["algorithm_name"].iloc[0] == baseline]
    )
    settings = {label: json.loads(group["settings"].iloc[0]) for label, group in groups.items()}
    for label, own in groups.items():
        if label in bases or not bases:
            continue
        mine = settings[label]
        fitting = [b for b in bases if settings[b]["engine"] == mine["engine"]]
        if len(fitting) > 1:
            telling = {key for b in fitting for key in settings[b]}
            telling = {
                key for key in telling if any(settings[b].get(key) != settings[fitting[0]].get(key) for b in fitting)
            }
            fitting = [b for b in fitting if all(settings[b].get(key) == mine.get(key) for key in telling)]
        if len(fitting) != 1:
            warn(f"{label} is left out: no run of {baseline} has its engine and settings. Name one as in the tables.")
            continue
        theirs = settings[fitting[0]]
        differing = [key for key in mine if not key.startswith("hparams.") and mine[key] != theirs.get(key)]
        differing += [k for k in ("hparams.backbone", "hparams.frozen_features") if mine.get(k) != theirs.get(k)]
        if differing:
            warn(f"{label} and {fitting[0]} also differ in {', '.join(differing)}.")
        yield str(label), own, groups[fitting[0]]


def _paired(own: pd.DataFrame, base: pd.DataFrame, metric: str) -> dict[str, Any]:
    keys = ["trial_seed", "test_env"]
    differences = (own.set_index(keys)[metric] - base.set_index(keys)[metric]).dropna()
    if differences.empty:
        return {}
    # A trial that lacks an environment would average over other environments than the rest do.
    wide = differences.unstack()
    complete = (
        wide.dropna() if len(wide.dropna()) else wide.loc[:, wide.loc[wide.count(axis=1).idxmax()].notna()].dropna()
    )
    interval = t_interval(complete.mean(axis=1).to_numpy())
    return {
        "difference": interval.mean,
        "low": interval.low,
        "high": interval.high,
        "trials": len(complete),
        "environments": complete.shape[1],
        "incomplete_trials": len(wide) - len(complete),
        "wins": int((complete > 0).sum().sum()),
        "losses": int((complete < 0).sum().sum()),
        "ties": int((complete == 0).sum().sum()),
        "p": interval.p,
    }


def _verdict(row: Any) -> str:
    if row.p_holm < 1 - CONFIDENCE:
        return "higher" if row.difference > 0 else "lower"
    if row.trials < FEW_TRIALS:
        return "too few trials to tell"
    return "no spread to test" if math.isnan(row.p) else "no clear difference"


def comparison_tables(table: pd.DataFrame, selection: str) -> Document:
    document = Document()
    for (dataset, baseline), rows in table.groupby(["dataset", "baseline"], sort=False):
        sections = []
        for metric, part in rows.groupby("metric", sort=False):
            percent = metric in ("accuracy", "regret")
            lines = [
                [
                    row.algorithm,
                    number(row.difference, percent, signed=True),
                    "-"
                    if math.isnan(row.low)
                    else f"{number(row.low, percent, True)} to {number(row.high, percent, True)}",
                    f"{row.wins}/{row.ties}/{row.losses}",
                    "-" if math.isnan(row.p_holm) else f"{row.p_holm:.2g}",
                    row.verdict,
                    str(row.trials),
                ]
                for row in part.itertuples()
            ]
            sections.append((f"{metric}{' (points)' * percent}", lines))
        columns = ["Algorithm", "Δ", "95% interval", "Above/tied/below", "Holm p", "Verdict", "n"]
        document.tables.append(Table(f"{dataset}, against {baseline}, selection {selection}", columns, sections))
    document.notes = [
        "Δ is the algorithm minus the baseline, paired by trial and test environment. A trial's environments are "
        "averaged first; the t interval is over the n trials, and is not corrected.",
        "Above/tied/below counts the pairs: for accuracy, wins, ties and losses. The verdict follows Holm's p, "
        "corrected over every comparison of the metric.",
    ]
    if table["incomplete_trials"].any():
        document.notes.append("Trials in which a pair or its metric is missing are left out.")
    return document
