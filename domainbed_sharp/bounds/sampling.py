"""How many pictures of each stratum to label, and what slack to expect from them."""

from collections.abc import Sequence

import numpy as np

from domainbed_sharp.bounds.stratified_bound import Stratum, most_errors

# Where a good judge disagrees, the model is nearly always wrong, so labels can hardly raise that stratum's error.
DISAGREEMENT_WEIGHT = 0.4
OUTCOMES = 21


def allocation(n: int, agreeing: int, disagreeing: int, trusted: bool) -> tuple[int, int]:
    """The labels for the pictures on which the judge agrees, and for the others. Each stratum gets one if it can.

    >>> allocation(50, 600, 400, False), allocation(50, 600, 400, True), allocation(50, 3, 997, True)
    ((30, 20), (39, 11), (1, 49))
    """
    n, weight = min(n, agreeing + disagreeing), disagreeing * (DISAGREEMENT_WEIGHT if trusted else 1)
    second = round(n * weight / (agreeing + weight))
    second = min(max(second, 1), n - 1) if n > 1 and agreeing else second
    second = min(max(second, n - agreeing), disagreeing)
    return n - second, second


def expected_slack(labelled: Sequence[int], sizes: Sequence[int], rates: Sequence[float], delta: float) -> float:
    """The folder's limit minus its error, if the strata have these error rates: a mean over outcomes of all ranks."""
    from scipy.stats import binom

    ranks, slack = (np.arange(OUTCOMES) + 0.5) / OUTCOMES, []
    for row in zip(ranks, ranks[np.arange(OUTCOMES) * 8 % OUTCOMES], strict=True):
        strata = [
            Stratum(int(binom.ppf(q, n, p)), n, size)
            for q, n, p, size in zip(row, labelled, rates, sizes, strict=False)
        ]
        seen = sum(
            each.size * (each.errors / each.labelled if each.labelled else p)
            for each, p in zip(strata, rates, strict=True)
        )
        slack.append((most_errors(strata, delta, grid=500) - seen) / sum(sizes))
    return float(np.mean(slack))
