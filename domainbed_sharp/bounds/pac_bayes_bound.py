"""The PAC-Bayes bound for domain adaptation of Germain et al. (2013), for a Gaussian posterior on the head."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from domainbed_sharp.bounds.bound import (
    Bound,
    check_delta,
    head_arrays,
    head_logits,
    indices,
    matrix,
    squared_norms,
)
from domainbed_sharp.bounds.definition import Needs, defines
from domainbed_sharp.bounds.evidence import Evidence

PAC_BAYES = Bound("diagnostic", "target_inputs", "The best target posterior's two joint errors are 0.")
SIGMAS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
ALPHAS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
MIN_DRAWS = 20_000  # pairs of predictions for each sample and σ


def pac_bayes(
    source_features: ArrayLike,
    source_labels: ArrayLike,
    target_features: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    delta: float = 0.05,
) -> Bound:
    """Source Gibbs risk + `disagreement_limit`, at the best σ and α of a fixed grid that shares δ.

    The posterior is N((W, b), σ²I) and the prior N(0, σ²I). Rates under the posterior are simulated.
    """
    check_delta(delta)
    rows, offsets = head_arrays(weight, bias)
    source = matrix(source_features, "source_features", rows.shape[1])
    target = matrix(target_features, "target_features", rows.shape[1])
    labels = indices(source_labels, "source_labels", len(source), len(rows))
    n = min(len(source), len(target))
    if not n:
        return PAC_BAYES.missing()
    on_source, on_target = (gibbs_rates(source, rows, offsets, labels), gibbs_rates(target, rows, offsets))
    share = delta / (len(SIGMAS) * len(ALPHAS))
    options = []
    for sigma, (risk, source_rate), (_, target_rate) in zip(SIGMAS, on_source, on_target, strict=True):
        kl = (np.square(rows).sum() + np.square(offsets).sum()) / (2 * sigma**2)
        shift = abs(target_rate - source_rate)
        for alpha in ALPHAS:
            limit = disagreement_limit(shift, kl, n, alpha, share)
            parts = {"source_loss": risk, "shift": shift, "concentration": limit - shift}
            options.append((risk + limit, parts | {"kl": kl, "sigma": sigma, "alpha": alpha, "n": n}))
    return PAC_BAYES.of(*min(options, key=lambda option: option[0]))


def disagreement_limit(shift: float, kl: float, n: int, alpha: float, delta: float) -> float:
    """(2α/(1 − e^(−2α)))·(dis + (2·KL + ln(2/δ))/(nα) + 1) − 1."""
    return 2 * alpha / -math.expm1(-2 * alpha) * (shift + (2 * kl + math.log(2 / delta)) / (n * alpha) + 1) - 1


def gibbs_rates(features: NDArray, weight: NDArray, bias: NDArray, labels: NDArray | None = None) -> NDArray:
    """For each σ: a drawn head's error (NaN without labels), and how often two drawn heads disagree.

    A drawn head adds independent N(0, σ²(‖φ‖² + 1)) noise to each logit, so no weights need be drawn.
    """
    rows = np.tile(np.arange(len(features)), math.ceil(MIN_DRAWS / len(features)))
    logits = head_logits(features, weight, bias).astype(np.float32)[rows]
    noise = np.random.default_rng(0).standard_normal((2, *logits.shape), dtype=np.float32)
    noise *= np.sqrt(squared_norms(features) + 1)[rows, None]
    rates = []
    for sigma in SIGMAS:
        first, second = ((logits + sigma * draw).argmax(1) for draw in noise)
        rates.append((math.nan if labels is None else (first != labels[rows]).mean(), (first != second).mean()))
    return np.array(rates)


@defines(PAC_BAYES, Needs.HEAD)
def of_run(e: Evidence, env: int, loss: str) -> Bound:
    """Germain et al., for a Gaussian posterior on the head."""
    return pac_bayes(e.train.features, e.train.labels, e.target(env).features, *e.head, delta=e.delta)
