"""The stratified limit, against every outcome of small populations."""

from fractions import Fraction
from itertools import product
from math import comb, prod

import numpy as np
import pytest
from scipy.special import rel_entr
from scipy.stats import binom, norm

from domainbed_sharp import UserError, bounds
from domainbed_sharp.bounds import sampling
from domainbed_sharp.bounds.concentration import hypergeometric_limit
from domainbed_sharp.bounds.stratified_bound import Stratum, _order, domain_limit, most_errors

DESIGNS = [
    ((5, 3), (12, 9)),
    ((6, 1), (30, 4)),
    ((2, 4), (7, 25)),
    ((3, 0), (8, 3)),
    ((4, 3), (9, 3)),
    ((4, 0), (9, 0)),
]
DESIGNS += [((2, 2, 2), (5, 6, 4)), ((3, 2, 1), (7, 2, 6))]


def outcomes(counts):
    return list(product(*(range(count + 1) for count in counts)))


def chance(errors, labelled, wrong, sizes):
    parts = zip(errors, labelled, wrong, sizes, strict=True)
    return prod(Fraction(comb(K, k) * comb(N - K, n - k), comb(N, n)) for k, n, K, N in parts)


def limits(labelled, sizes, delta, **options):
    return {k: most_errors(list(map(Stratum, k, labelled, sizes)), delta, **options) for k in outcomes(labelled)}


@pytest.mark.parametrize(("labelled", "sizes"), DESIGNS)
@pytest.mark.parametrize(("delta", "grid"), [(0.05, 2000), (0.3, 2000), (0.1, 4)])
def test_it_covers_every_population_and_never_falls(labelled, sizes, delta, grid):
    found = limits(labelled, sizes, delta, grid=grid)
    for wrong in outcomes(sizes):
        assert sum(chance(k, labelled, wrong, sizes) for k, most in found.items() if most < sum(wrong)) <= delta
    for k, index in product(found, range(len(sizes))):
        assert sum(k) <= found[k] <= found.get((*k[:index], k[index] + 1, *k[index + 1 :]), sum(sizes))


@pytest.mark.parametrize(("labelled", "sizes"), DESIGNS[:3])
def test_it_is_buehlers_limit(labelled, sizes):
    strata = list(map(Stratum, (0, 0), labelled, sizes))
    order = {k: _order(np.array(k)[:, None], *strata, 0.05)[0] for k in outcomes(labelled)}
    for k, found in limits(labelled, sizes, 0.05).items():
        lower = [each for each in order if order[each] <= order[k] + 1e-9]
        allowed = outcomes([size - n + errors for errors, n, size in zip(k, labelled, sizes, strict=True)])
        assert found == max(
            sum(K) for K in allowed if sum(chance(e, labelled, K, sizes) for e in lower) >= Fraction(1, 20)
        )


@pytest.mark.parametrize("errors", [(0, 0), (0, 10), (3, 9), (20, 2), (40, 5)])
def test_the_order_is_the_profile_likelihoods_upper_end(errors):
    seen, n = np.array(errors) / (40, 10), np.array([40 / (1 - 40 / 600), 10 / (1 - 10 / 400)])
    rates = np.linspace(0, 1, 1501)
    costs = [size * (rel_entr(p, rates) + rel_entr(1 - p, 1 - rates)) for p, size in zip(seen, n, strict=True)]
    expected = np.add.outer(0.6 * rates, 0.4 * rates)[np.add.outer(*costs) <= norm.ppf(0.95) ** 2 / 2].max()
    found = _order(np.array(errors)[:, None], Stratum(0, 40, 600), Stratum(0, 10, 400), 0.05)[0]
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("rates", [(0.3, 0.1, 0.9), (0.5, 0.5, 0.5), (0.1, 0.3, 1.0), (0.4, 0.02, 0.6)])
def test_the_domains_limit_covers_over_every_folder_and_sample(rates):
    (share, first, second), size, missed = rates, 14, 0
    for disagreeing in range(size + 1):
        sizes = size - disagreeing, disagreeing
        labelled = sampling.allocation(6, *sizes, trusted=True)
        for k in outcomes(labelled):
            if domain_limit(list(map(Stratum, k, labelled, sizes)), 0.2) < (1 - share) * first + share * second:
                missed += binom.pmf(disagreeing, size, share) * binom.pmf(k, labelled, (first, second)).prod()
    assert missed <= 0.2


def test_a_large_population_is_rounded_up_a_little():
    strata = [Stratum(3, 40, 5000), Stratum(9, 10, 3000)]
    assert 0 <= most_errors(strata, 0.05, grid=500) - most_errors(strata, 0.05, grid=5000) <= 8000 / 500
    assert bounds.stratified([7], [50], [900]).value == hypergeometric_limit(7, 50, 900, 0.05) / 900
    assert bounds.stratified([0], [0], [0]).value is None
    with pytest.raises(UserError, match="errors <= labelled"):
        bounds.stratified([3], [2], [9])


@pytest.mark.parametrize("seed", range(50))
def test_the_labels_fit_the_strata(seed):
    generator = np.random.default_rng(seed)
    n, *sizes = generator.integers([1, 0, 0], [20, 30, 30]).tolist()
    if any(sizes):
        found = sampling.allocation(n, *sizes, trusted=seed % 2)
        assert sum(found) == min(n, sum(sizes))
        assert all((n > 1 and size > 0) <= count <= size for count, size in zip(found, sizes, strict=True))


@pytest.mark.parametrize("wrong", [(10, 190), (120, 80)])
def test_the_expected_slack_is_the_mean_over_every_sample(wrong):
    labelled, sizes = (16, 4), (300, 200)
    exact = sum(chance(k, labelled, wrong, sizes) * most for k, most in limits(labelled, sizes, 0.05).items())
    found = sampling.expected_slack(labelled, sizes, np.divide(wrong, sizes), 0.05)
    assert found == pytest.approx((exact - sum(wrong)) / 500, rel=0.08)
