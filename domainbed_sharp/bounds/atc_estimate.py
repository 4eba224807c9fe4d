"""Average thresholded confidence (Garg et al., 2022): an estimate of the target error, not a bound."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize_scalar
from scipy.special import entr, softmax

from domainbed_sharp.bounds.bound import Bound, indices, matrix
from domainbed_sharp.bounds.definition import Needs, defines
from domainbed_sharp.bounds.evidence import Evidence
from domainbed_sharp.measures.losses import cross_entropy

ATC = Bound("estimate", "target_inputs")


def atc(holdout_logits: ArrayLike, holdout_labels: ArrayLike, target_logits: ArrayLike) -> Bound:
    """The share of target examples whose negative entropy is below the source's quantile at its error rate.

    The logits are first divided by the temperature that fits the held-out source best.
    """
    holdout = matrix(holdout_logits, "holdout_logits")
    target = matrix(target_logits, "target_logits", holdout.shape[1])
    labels = indices(holdout_labels, "holdout_labels", len(holdout), holdout.shape[1])
    if not (len(holdout) and len(target)):
        return ATC.missing()
    errors = int((holdout.argmax(1) != labels).sum())
    temperature = fitted_temperature(holdout, labels)
    source_scores, target_scores = (_negative_entropy(logits / temperature) for logits in (holdout, target))
    threshold = np.append(np.sort(source_scores), np.inf)[errors]
    # Examples at the threshold count in the proportion that gives the source its own error rate.
    tied = (errors - (source_scores < threshold).sum()) / max(1, (source_scores == threshold).sum())
    value = (target_scores < threshold).mean() + tied * (target_scores == threshold).mean()
    terms = {"source_loss": errors / len(holdout), "shift": value - errors / len(holdout)}
    details = {"threshold": threshold if errors < len(holdout) else None, "temperature": temperature}
    return ATC.of(value, terms | details | {"n_source": len(holdout), "n_target": len(target)})


def fitted_temperature(logits: NDArray, labels: NDArray) -> float:
    """Minimises the cross-entropy, between 1/20 and 20: without any error it would fall for ever."""
    found = minimize_scalar(
        lambda log: cross_entropy(logits / math.exp(log), labels).mean(), bounds=(-3, 3), options={"xatol": 1e-3}
    )
    return math.exp(found.x)


def _negative_entropy(logits: NDArray) -> NDArray:
    return -entr(softmax(logits.astype(np.float64), axis=1)).sum(1)


@defines(ATC, Needs.HOLDOUT, version=2)
def of_run(e: Evidence, env: int, loss: str) -> Bound:
    """Target error estimated from confidence (Garg et al.)."""
    return atc(e.holdout.logits, e.holdout.labels, e.target(env).logits)
