"""Intervals and rank correlations."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95
N_RESAMPLES = 1000
EXACT_UNITS = 200  # with more, a resample's τ is taken to first order, whose error falls as 1 / units
FEW_POINTS = 200  # up to which it is fastest to form every pair


class Interval(NamedTuple):
    mean: float
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan


def t_interval(values: Sequence[float] | NDArray) -> Interval:
    """Student's interval and two-sided p for the mean. Values without any spread give neither."""
    from scipy.special import stdtr, stdtrit

    n, mean = len(values), float(np.mean(values))
    stderr = float(np.std(values, ddof=1)) / math.sqrt(n) if n > 1 else 0.0
    if stderr <= 1e-12 * abs(mean):
        return Interval(mean)
    half = stdtrit(n - 1, (1 + CONFIDENCE) / 2) * stderr
    return Interval(mean, mean - half, mean + half, 2 * stdtr(n - 1, -abs(mean) / stderr))


def holm(p: NDArray) -> NDArray:
    """Holm's adjustment for many comparisons. A NaN stays one, and is not counted.

    >>> holm(np.array([0.01, 0.04, 0.03])).round(2).tolist()
    [0.03, 0.06, 0.06]
    """
    order = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted = np.full(len(p), math.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


@lru_cache(maxsize=1)
def resamples(n: int) -> NDArray:
    """How often each of n units is drawn: a first row of ones for the sample itself, then the bootstrap's."""
    counts, generator = np.ones((1 + N_RESAMPLES, n), np.float32), np.random.default_rng(0)
    for row in counts[1:]:
        row[:] = generator.multinomial(n, np.full(n, 1 / n))
    return counts


def kendall(x: NDArray, y: NDArray, counts: NDArray, units: NDArray | None = None) -> NDArray:
    """Kendall's τ-b of the sample that repeats each point as often as its unit, for each row of `counts`.

    By default each point is a unit of its own. With many units, the first row of `counts` must be all ones.
    """
    units = np.arange(len(x)) if units is None else units
    used, units = np.unique(units, return_inverse=True)
    ranks = [np.unique(values, return_inverse=True)[1] for values in (x, y)]
    exact = len(used) <= EXACT_UNITS
    if exact and len(x) <= FEW_POINTS:
        return _from_all_pairs(ranks, counts[:, used[units]])
    weights = np.eye(len(used))[units] if exact else np.ones((len(x), 1))
    sums, drawn = [], counts[:, used].astype(float) if exact else counts
    for by_point in (_concordance(ranks[0], ranks[1], weights), *(_untied(rank, weights) for rank in ranks)):
        by_unit = _totals(units, by_point)
        if exact:
            sums.append(np.einsum("ij,ij->i", drawn @ by_unit, drawn))
        else:
            slopes = np.zeros(counts.shape[1], np.float32)
            slopes[used] = by_unit[:, 0]
            linear = (counts @ slopes).astype(float)
            sums.append(by_unit.sum() + 2 * (linear - linear[0]))
    return _quotient(sums[0], np.sqrt((sums[1] * sums[2]).clip(0)))


def _from_all_pairs(ranks: list[NDArray], counts: NDArray) -> NDArray:
    """Kendall's τ-b of a few points, for which single precision holds every sum exactly."""
    a, b = (np.sign(rank[:, None] - rank).astype(np.float32) for rank in ranks)
    drawn = counts.astype(np.float32, copy=False)
    sums = [np.einsum("ij,ij->i", drawn @ pairs, drawn).astype(float) for pairs in (a * b, a * a, b * b)]
    return _quotient(sums[0], np.sqrt(sums[1] * sums[2]))


def _totals(groups: NDArray, weights: NDArray) -> NDArray:
    """The sum of the rows of each group. The groups are numbered from 0, and none is empty."""
    order = np.argsort(groups, kind="stable")
    return np.add.reduceat(weights[order], np.searchsorted(groups[order], np.arange(groups.max() + 1)))


def _untied(rank: NDArray, weights: NDArray) -> NDArray:
    return weights.sum(0) - _totals(rank, weights)[rank]


def _concordance(x: NDArray, y: NDArray, weights: NDArray) -> NDArray:
    """For each point i, Σ_j weights_j sign(x_i − x_j) sign(y_i − y_j), without forming the pairs.

    A pair is counted at the highest bit in which its ranks in x differ. There the two lie in sibling blocks, so
    each point needs only the weight above and below its y in the sibling of its block.
    """
    total, span, order = np.zeros_like(weights), y.max() + 1, np.lexsort((y, x))
    for bit in range(int(x.max()).bit_length()):
        keys = (x >> bit) * span + y
        order = order[np.argsort(keys[order], kind="stable")]  # which merges runs that are sorted already
        keys = keys[order]
        running = np.vstack([np.zeros_like(weights[:1]), weights[order].cumsum(0)])
        block, height = np.divmod(keys, span)
        sibling = (block ^ 1) * span
        start, below, above, end = (
            running[np.searchsorted(keys, sibling + at)] for at in (0, height, height + 1, span)
        )
        total[order] += (below - start + above - end) * (2 * (block & 1) - 1)[:, None]
    return total


def partial_kendall(xy: NDArray, xz: NDArray, yz: NDArray) -> NDArray:
    """Kendall's partial τ of x and y with z held fixed. A constant z leaves τ as it is."""
    xz, yz = np.nan_to_num(xz), np.nan_to_num(yz)
    return _quotient(xy - xz * yz, np.sqrt(((1 - xz**2) * (1 - yz**2)).clip(0)))


def _quotient(top: NDArray, bottom: NDArray) -> NDArray:
    return np.divide(top, bottom, out=np.full(len(top), math.nan), where=bottom > 1e-7)


def mean_of_defined(rows: list[NDArray]) -> NDArray:
    stacked = np.array(rows)
    return _quotient(np.nansum(stacked, 0), np.isfinite(stacked).sum(0).astype(float))


def bootstrap_interval(values: NDArray) -> Interval:
    """The value and the percentile interval, from a statistic of each row of `resamples`."""
    drawn = values[1:][np.isfinite(values[1:])]
    if len(drawn) < N_RESAMPLES / 2 or np.ptp(drawn) == 0:
        return Interval(values[0])
    low, high = np.quantile(drawn, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Interval(values[0], low, high)
