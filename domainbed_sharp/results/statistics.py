"""Intervals and rank correlations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95
N_RESAMPLES = 1000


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


def resamples(n: int) -> NDArray:
    """How often each of n units is drawn: a first row of ones for the sample itself, then the bootstrap's."""
    return np.vstack([np.ones(n), np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), N_RESAMPLES)])


def kendall(x: NDArray, y: NDArray, counts: NDArray) -> NDArray:
    """Kendall's τ-b of the sample that repeats each point `counts` times, for each row of `counts`."""
    signs_x, signs_y = (np.sign(v[:, None] - v) for v in (x, y))
    concordance, untied_x, untied_y = (
        ((counts @ pairs) * counts).sum(1) for pairs in (signs_x * signs_y, np.abs(signs_x), np.abs(signs_y))
    )
    return _quotient(concordance, np.sqrt(untied_x * untied_y))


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
    """From a statistic of each row of `resamples`: its value, and the percentile interval."""
    drawn = values[1:][np.isfinite(values[1:])]
    if len(drawn) < N_RESAMPLES / 2 or np.ptp(drawn) == 0:
        return Interval(values[0])
    low, high = np.quantile(drawn, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Interval(values[0], low, high)
