"""An exact upper limit on the errors in a population, from a random sample of each of its strata.

The errors k₁ and k₂ in two samples are independent and hypergeometric, given the errors K₁ and K₂ in their strata.
Order the outcomes by a statistic T that rises in both. The limit is the largest K₁ + K₂ under which an outcome no
higher than the observed one has probability over δ (Buehler, 1957). That holds for any T. Ours is the upper end of the
profile likelihood interval, which gains from a stratum that is nearly all right or all wrong.
"""

from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, ndtri, rel_entr

from domainbed_sharp.bounds.bound import Bound, check_delta
from domainbed_sharp.bounds.concentration import clopper_pearson, hypergeometric_limit
from domainbed_sharp.errors import UserError

STRATIFIED = Bound("certificate", "target_labels")
GRID = 2000  # values of K in each stratum; a larger stratum rounds the limit up, by at most 1/GRID
MAX_LABELS = 20_000


class Stratum(NamedTuple):
    errors: int
    labelled: int
    size: int


def stratified(errors: Sequence[int], labelled: Sequence[int], sizes: Sequence[int], delta: float = 0.05) -> Bound:
    """The share of errors in all the strata together. Each argument has a count for each stratum.

    The numbers to label must be fixed before any label is seen. A stratum without labels counts as all wrong.
    More than two strata are taken in pairs, which share δ.

    >>> round(stratified([0, 10], [40, 10], [600, 400]).value, 3), round(stratified([20], [50], [1000]).value, 3)
    (0.441, 0.523)
    """
    check_delta(delta)
    strata = _checked(errors, labelled, sizes)
    if not (size := sum(sizes)):
        return STRATIFIED.missing()
    most = most_errors(strata, delta)
    estimate = sum(each.size * (each.errors / each.labelled if each.labelled else 1) for each in strata) / size
    terms = {"sample_loss": estimate, "concentration": most / size - estimate, "n": sum(labelled), "most_errors": most}
    return STRATIFIED.of(most / size, terms)


def _checked(errors: Sequence[int], labelled: Sequence[int], sizes: Sequence[int]) -> list[Stratum]:
    rows = list(zip(errors, labelled, sizes, strict=False))
    whole = all(isinstance(count, Real) and count % 1 == 0 for row in rows for count in row)
    if not (len(errors) == len(labelled) == len(sizes) and whole and all(0 <= k <= n <= size for k, n, size in rows)):
        raise UserError("Give each stratum three whole numbers, with 0 <= errors <= labelled <= size.")
    if sum(labelled) > MAX_LABELS:
        raise UserError(f"A stratified sample may have {MAX_LABELS:,} labels. Beyond that, use `binomial`.")
    return [Stratum(*map(int, row)) for row in rows]


def most_errors(strata: Sequence[Stratum], delta: float, grid: int = GRID) -> int:
    sampled = [each for each in strata if 0 < each.labelled < each.size]
    most = sum(each.errors if each.labelled else each.size for each in strata if each not in sampled)
    pairs = [sampled[start : start + 2] for start in range(0, len(sampled), 2)]
    for first, *second in pairs:
        share = delta / len(pairs)
        most += _of_pair(first, second[0], share, grid) if second else hypergeometric_limit(*first, share)
    return most


def domain_limit(strata: Sequence[Stratum], delta: float, grid: int = GRID) -> float:
    """The limit for the domain that the population is a random sample of.

    Part of δ pays for the step from one to the other.
    """
    labelled, size = sum(each.labelled for each in strata), sum(each.size for each in strata)
    step = delta if labelled == size else delta * (labelled / size) ** 0.5 / 2
    return clopper_pearson(most_errors(strata, delta - step, grid), size, step)


def _of_pair(first: Stratum, second: Stratum, delta: float, grid: int) -> int:
    highest = _boundary(first, second, delta)
    (chances, tops), (others, other_tops) = _chances(first, grid), _chances(second, grid)
    below = np.where(highest >= 0, others.cumsum(1)[:, highest], 0)
    possible = chances @ below.T > delta * (1 - 1e-6)  # so that rounding errs upwards
    return int(np.add.outer(tops, other_tops)[possible].max())


def _chances(stratum: Stratum, grid: int) -> tuple[NDArray, NDArray]:
    """For each K of a grid, the probability of each k; and the largest K that it stands for and the sample allows."""
    errors, n, size = stratum
    counts, most = np.unique(np.linspace(0, size, grid + 1).astype(np.int64)), size - (n - errors)
    tops = np.minimum(np.append(counts[1:] - 1, size), most)[counts <= most]
    counts, k = counts[counts <= most, None], np.arange(n + 1)
    return np.exp(_log_choose(counts, k) + _log_choose(size - counts, n - k) - _log_choose(size, n)), tops


def _log_choose(n: NDArray | int, k: NDArray | int) -> NDArray:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(np.maximum(n - k + 1, 0))  # infinite at 0, so the chance is 0


def _boundary(first: Stratum, second: Stratum, delta: float) -> NDArray:
    """For each k₁, the largest k₂ whose outcome is no higher than the observed one, or -1."""
    observed = _order(np.array([[first.errors], [second.errors]]), first, second, delta)[0] + 1e-9
    k1 = np.arange(first.labelled + 1)
    low, high = np.full(len(k1), -1), np.full(len(k1), second.labelled)
    while (low < high).any():
        middle = np.maximum((low + high + 1) // 2, 0)
        inside = _order(np.stack([k1, middle]), first, second, delta) <= observed
        low, high = np.where(inside, middle, low), np.where(inside, high, middle - 1)
    return low


def _order(errors: NDArray, first: Stratum, second: Stratum, delta: float) -> NDArray:
    """T for each column of `errors`: the largest error rate whose binomial likelihood ratio stays within a level.

    With a multiplier λ, each rate p solves n(p − p̂) = λwp(1 − p), where w is its stratum's share. A sample that is
    much of its stratum counts as a larger one.
    """
    _, labelled, sizes = np.array([first, second], float).T[:, :, None]
    seen, n, weights = errors / labelled, labelled * sizes / (sizes - labelled), sizes / sizes.sum()
    level = max(ndtri(delta) ** 2, 0.25) / 2
    low, high = np.full(errors.shape[1], -20.0), np.full(errors.shape[1], 40.0)  # ln λ
    for _ in range(50):
        pull = np.exp(middle := (low + high) / 2) * weights / n
        root = np.sqrt((1 - pull) ** 2 + 4 * pull * seen)
        # Each form where nothing cancels in it.
        rates = np.where(pull > 1, (pull - 1 + root) / (2 * pull), 2 * seen / np.maximum(1 - pull + root, 1e-300))
        rates = np.where(seen == 1, 1, np.minimum(rates, 1))
        within = (n * (rel_entr(seen, rates) + rel_entr(1 - seen, 1 - rates))).sum(0) <= level
        low, high = np.where(within, middle, low), np.where(within, high, middle)
    return (weights * rates).sum(0)
