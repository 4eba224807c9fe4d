"""How far a sample's frequencies can lie from the truth."""

import bisect
import math

from scipy.optimize import brentq
from scipy.special import betainccinv, rel_entr

from domainbed_sharp.measures.losses import Tally


def clopper_pearson(k: int, n: int, delta: float) -> float:
    """The largest rate at which k or fewer events in n draws have probability delta.

    >>> round(clopper_pearson(0, 100, 0.05), 4)
    0.0295
    """
    return 1.0 if k >= n else float(betainccinv(k + 1, n - k, delta))


def hypergeometric_limit(k: int, n: int, population: int, delta: float) -> int:
    """The most events in a population at which k or fewer in n draws without replacement have probability over delta.

    >>> hypergeometric_limit(0, 75, 1000, 0.05), hypergeometric_limit(3, 20, 20, 0.05)
    (37, 3)
    """
    from scipy.stats import hypergeom

    counts = range(k, population - (n - k) + 1)
    return counts[bisect.bisect(counts, False, key=lambda count: hypergeom.cdf(k, population, count, n) <= delta) - 1]


def kl_upper(mean: float, n: int, delta: float) -> float:
    """The largest q with kl(mean ‖ q) ≤ ln(1/δ)/n: Hoeffding's bound for the mean of values in [0, 1]."""

    def excess(q: float) -> float:
        return rel_entr(mean, q) + rel_entr(1 - mean, 1 - q) + math.log(delta) / n

    top = 1 - 1e-15
    return 1.0 if mean >= top or not delta or excess(top) <= 0 else brentq(excess, mean, top)


def mean_upper(tally: Tally, delta: float) -> float:
    """An upper confidence limit of the expected loss."""
    if tally.max_loss is None:
        return clopper_pearson(int(tally.counts[1]), tally.n, delta)
    return tally.max_loss * kl_upper(tally.mean / tally.max_loss, tally.n, delta)


def multinomial_radius(n_cells: int, n: int, delta: float) -> float:
    """B(K, n, δ) ≥ ‖frequencies − probabilities‖₁ with probability 1 − δ (Bretagnolle, Huber and Carol)."""
    return math.sqrt((2 * n_cells * math.log(2) + 2 * math.log(1 / delta)) / n)
