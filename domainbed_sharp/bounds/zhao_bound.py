"""The uniform bound that Zou et al. compare with: Zhao et al. (2018), their Proposition C.6."""

import math
import warnings

import numpy as np
from numpy.typing import ArrayLike, NDArray

from domainbed_sharp.bounds.bound import Bound, check_delta, matrix
from domainbed_sharp.bounds.definition import Needs, defines
from domainbed_sharp.bounds.evidence import Evidence
from domainbed_sharp.measures.losses import checked_losses

ZHAO = Bound("diagnostic", "target_inputs", "One hypothesis is perfect on both domains (E* = 0).")
FIT_ROWS = 2000  # of each domain


def zhao(
    source_errors: ArrayLike,
    source_features: ArrayLike,
    target_features: ArrayLike,
    *,
    pseudo_dimension: int,
    delta: float = 0.05,
) -> Bound:
    """L_S + complexity + half the divergence + its sampling error. The last two are Corollary 3.2.

    Half the divergence is 1 − 2·(the held-out balanced error of a linear domain classifier), at least 0.
    The sampling error takes the smaller sample's size. A linear head has pseudo-dimension C(m + 1).
    """
    check_delta(delta)
    errors = checked_losses(source_errors, None)
    source = matrix(source_features, "source_features")
    target = matrix(target_features, "target_features", source.shape[1])
    n, smaller, dim = len(errors), min(len(source), len(target)), pseudo_dimension
    if smaller < 2 or not n:
        return ZHAO.missing("The domain classifier needs two examples of each domain.")
    # Sauer's lemma holds for n ≥ d′. Below that the growth function is at most 2ⁿ.
    growth = 2 * dim * math.log(math.e * n / dim) / n if dim <= n else 2 * math.log(2)
    shift = max(0.0, 1 - 2 * _domain_error(source, target))
    shift_error = 4 * math.sqrt((2 * dim * math.log(2 * smaller) + math.log(4 / delta)) / smaller)
    complexity = math.sqrt(growth) + math.sqrt(math.log(2 / delta) / (2 * n))
    parts = {"source_loss": errors.mean(), "shift": shift, "concentration": complexity + shift_error}
    details = {"corollary_3_2": shift + shift_error, "complexity": complexity, "pseudo_dimension": dim}
    return ZHAO.of(sum(parts.values()), parts | details | {"n_source": n, "n_target": len(target)})


def _domain_error(source: NDArray, target: NDArray) -> float:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    size = min(FIT_ROWS, len(source) // 2, len(target) // 2)
    orders = [rng.permutation(len(points)) for points in (source, target)]
    fitted = np.concatenate([source[orders[0][:size]], target[orders[1][:size]]])
    centre, scale = fitted.mean(0), float(fitted.std(0).mean()) or 1.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = LogisticRegression(max_iter=100).fit((fitted - centre) / scale, np.repeat([0, 1], size))
    direction = model.coef_[0] / scale
    cut = centre @ direction - model.intercept_[0]
    errors = [
        ((points @ direction.astype(points.dtype) > cut) != domain)[order[size:]].mean()
        for domain, (points, order) in enumerate(zip((source, target), orders, strict=True))
    ]
    return float(np.mean(errors))


@defines(ZHAO, Needs.HEAD)
def of_run(e: Evidence, env: int, loss: str) -> Bound:
    """The uniform bound of Zhao et al. (Proposition C.6)."""
    arrays = e.losses(e.train, loss), e.train.features, e.target(env).features
    return zhao(*arrays, pseudo_dimension=sum(part.size for part in e.head), delta=e.delta)
