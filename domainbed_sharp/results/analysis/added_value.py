"""What a measure tells about target accuracy beyond validation accuracy and entropy, which cost nothing."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from domainbed_sharp.results.analysis.correlation import MIN_DRAWS, with_draws
from domainbed_sharp.results.analysis.selection import searched
from domainbed_sharp.results.analysis.statistics import Interval

FREE = ("val_accuracy", "entropy")
MIN_LEFT = 4  # draws, beyond the numbers that are fitted to each group
CURVED = 20  # runs in a group, from which on the squares are fitted too: accuracy may peak at a middling entropy
# Ranks leave a trace of their values, which many runs would detect. So with these runs to spare in a group, the values
# are fitted too: the first number holds below LARGE runs in all, and the second from there on.
ROOMY, LARGE = (8, 6), 50
LEVEL = 0.96  # of the approximate interval, so that it covers 95% of the time
GROUP = ["family", "test_env", "cohort"]


def added_values(runs: pd.DataFrame, metrics: Sequence[str], against: str = "accuracy") -> pd.DataFrame:
    """From the rows of `one_per_run`, each metric gets a row with the scope "added", and one "gain" for each target."""
    runs, rows = searched(runs).reset_index(drop=True), list[dict[str, Any]]()
    for dataset, sound in runs[runs["flag"] == ""].groupby("dataset", sort=False):
        for metric in metrics:
            free = [
                name for name in FREE if name not in (metric, against) and name in sound and sound[name].notna().any()
            ]
            columns = list(dict.fromkeys([against, metric, *free]))
            if (own := sound[np.isfinite(sound[columns].to_numpy(float)).all(1)]).empty:
                continue
            own, about = with_draws(own, metric), {"dataset": dataset, "metric": metric}
            found, n = partial_correlation(own, metric, free, against)
            rows.append(about | {"scope": "added", "n": n, "value": found.mean, "low": found.low, "high": found.high})
            for env, gain in gains(own, metric) if against == "accuracy" else ():
                rows.append(about | {"scope": "gain", "test_env": env, "value": gain})
    return pd.DataFrame(rows, columns=["dataset", "metric", "scope", "test_env", "n", "value", "low", "high"])


def _ranks(runs: pd.DataFrame, groups: NDArray, columns: list[str]) -> NDArray:
    """The ranks within each group, as quantiles of the normal distribution."""
    from scipy.special import ndtri

    grouped = pd.DataFrame(runs[columns].to_numpy(float)).groupby(groups)
    return ndtri((grouped.rank().to_numpy() - 0.5) / np.bincount(groups)[groups, None])


def partial_correlation(
    runs: pd.DataFrame, metric: str, free: list[str], against: str = "accuracy"
) -> tuple[Interval, int]:
    """The correlation of the ranks within each algorithm and target, once trial and `free` are regressed out.

    A draw recurs on every target, so the standard error sums over draws. Each term is enlarged by its leverage,
    since a residual is smaller than the error that it stands for. Returns the number of runs too.
    """
    from scipy.special import stdtrit

    groups = runs.groupby(GROUP, sort=False).ngroup().to_numpy()
    ranks, trials = _ranks(runs, groups, [against, metric, *free]), runs["trial_seed"].to_numpy()
    values = runs[free].to_numpy(float)
    values = np.where([name == "entropy" for name in free], np.log(values.clip(1e-12)), values)
    residuals, spare, fitted = np.zeros((len(runs), 2)), np.zeros(len(runs)), 0
    for rows in (np.flatnonzero(groups == group) for group in range(groups.max() + 1)):
        seeds, counts = np.unique(trials[rows], return_counts=True)
        powers = [ranks[rows, 2:] ** power for power in ((1, 2) if len(rows) >= CURVED else (1,))]
        design = np.column_stack([np.ones(len(rows)), trials[rows, None] == seeds[counts > 1], *powers])
        if len(rows) - np.linalg.matrix_rank(design) >= ROOMY[len(runs) >= LARGE]:
            design = np.column_stack([design, values[rows]])
        basis, sizes, _ = np.linalg.svd(design, full_matrices=False)
        if (basis := basis[:, sizes > 1e-9]).shape[1] + 1 < len(rows):
            residuals[rows] = ranks[rows, :2] - basis @ (basis.T @ ranks[rows, :2])
            spare[rows], fitted = 1 - (basis**2).sum(1), max(fitted, basis.shape[1])
    used, norms = spare > 1e-9, np.linalg.norm(residuals, axis=0)
    if not used.any() or norms[0] < 1e-9:
        return Interval(math.nan), int(used.sum())
    x, y = (residuals[used] / norms).T if norms[1] > 1e-9 else np.zeros((2, used.sum()))
    value, draws = float(x @ y), pd.factorize(runs["draw"].to_numpy()[used])[0]
    if (n_draws := draws.max() + 1) < max(MIN_DRAWS, fitted + MIN_LEFT):
        return Interval(value), len(x)
    terms = np.bincount(draws, (x * y - value * (x**2 + y**2) / 2) / spare[used])
    half = stdtrit(n_draws - fitted - 1, (1 + LEVEL) / 2) * np.linalg.norm(terms)
    # On Fisher's scale, which keeps the interval between −1 and 1.
    inside = min(abs(value), 1 - 1e-12) * np.sign(value)
    low, high = np.tanh(np.arctanh(inside) + np.array([-half, half]) / (1 - inside**2))
    return Interval(value, low, high), len(x)


def gains(runs: pd.DataFrame, metric: str) -> Iterator[tuple[str, float]]:
    """For each target, what it gains to choose a trial's run by the metric too, and not by validation alone.

    The weights of the two ranks are fitted on the other targets.
    """
    cells = runs.groupby([*GROUP, "trial_seed"], sort=False).ngroup().to_numpy()
    ranks = _ranks(runs, cells, ["accuracy", "val_accuracy", metric])
    names, accuracy = runs["test_env_name"].to_numpy(), runs["accuracy"].to_numpy(float)
    choice = np.bincount(cells)[cells] > 1
    for name in pd.unique(names[choice]) if len(set(names[choice])) > 1 else ():
        own, others = choice & (names == name), choice & (names != name)
        weights = np.linalg.lstsq(ranks[others, 1:], ranks[others, 0], rcond=None)[0]
        both, alone = (_chosen(score, accuracy[own], cells[own]) for score in (ranks[own, 1:] @ weights, ranks[own, 1]))
        yield name, both - alone


def _chosen(score: NDArray, accuracy: NDArray, cells: NDArray) -> float:
    """The mean over the cells, of the accuracy of the runs that tie for the highest score."""
    cells = pd.factorize(cells)[0]
    highest = np.full(cells.max() + 1, -np.inf)
    np.maximum.at(highest, cells, score)
    best = score >= highest[cells] - 1e-12
    return float(np.mean(np.bincount(cells, accuracy * best) / np.bincount(cells, best)))
