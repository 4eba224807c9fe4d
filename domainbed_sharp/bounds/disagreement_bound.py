"""The disagreement discrepancy bound (Rosenfeld and Garg, 2023), which needs no target labels."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize
from scipy.special import expit

from domainbed_sharp.bounds.bound import Bound, check_delta, indices, matrix
from domainbed_sharp.bounds.concentration import clopper_pearson
from domainbed_sharp.bounds.definition import Needs, defines
from domainbed_sharp.bounds.evidence import Evidence

DISAGREEMENT = Bound(
    "conditional",
    "target_inputs",
    "The critic's disagreement discrepancy is at least that of the true labelling.",
)
SOURCE_FIT_ROWS = 10_000
# The surrogate is convex, so random restarts would all end alike. These vary what it trades off instead.
SOURCE_WEIGHTS = (4.0, 2.0, 1.0, 0.5)
ITERATIONS = 50


def disagreement(
    train_logits: ArrayLike,
    holdout_logits: ArrayLike,
    holdout_labels: ArrayLike,
    target_logits: ArrayLike,
    *,
    delta: float = 0.05,
    candidates: int = 1,
) -> Bound:
    """Held-out source error + (disagreement with a critic on the target − on the source) + concentration.

    The critic is linear in the logits. It is fitted on the source training sample and a random half of the
    target, chosen by its discrepancy on those alone, and scored on the held-out source and the other half.
    """
    check_delta(delta, candidates)
    train = matrix(train_logits, "train_logits")
    holdout = matrix(holdout_logits, "holdout_logits", train.shape[1])
    target = matrix(target_logits, "target_logits", train.shape[1])
    labels = indices(holdout_labels, "holdout_labels", len(holdout), train.shape[1])
    if not (len(train) and len(holdout)) or len(target) < 2 or train.shape[1] < 2:
        return DISAGREEMENT.missing("It needs two classes, both source samples and two target examples.")
    rng = np.random.default_rng(0)
    fitted, scored = np.array_split(target[rng.permutation(len(target))], 2)
    critic = Critic(train[rng.permutation(len(train))[:SOURCE_FIT_ROWS]], fitted)
    wrong = holdout.argmax(1) != labels
    on_source, on_target = critic.disagrees(holdout), critic.disagrees(scored)
    value = discrepancy_limit(wrong, on_source, on_target, delta, candidates)
    parts = {"source_loss": wrong.mean(), "shift": on_target.mean() - on_source.mean()}
    details = {
        "concentration": value - sum(parts.values()),
        "source_disagreement": on_source.mean(),
        "target_disagreement": on_target.mean(),
        "fit_discrepancy": critic.discrepancy,
        "n_source": len(holdout),
        "n_target": len(scored),
        "candidates": candidates,
    }
    return DISAGREEMENT.of(value, parts | details)


def discrepancy_limit(wrong: NDArray, on_source: NDArray, on_target: NDArray, delta: float, candidates: int) -> float:
    """An upper limit of P_T(disputed) + P_S(wrong, undisputed) − P_S(right, disputed).

    That sum is source error plus discrepancy: an example both wrong and disputed cancels. Each rate gets an
    exact binomial limit. The target's takes δ/2; the source's take δ/4 each, shared among the candidates.
    """
    n, share = len(wrong), delta / 4 / candidates
    return (
        clopper_pearson(int(on_target.sum()), len(on_target), delta / 2)
        + clopper_pearson(int((wrong & ~on_source).sum()), n, share)
        - (1 - clopper_pearson(n - int((~wrong & on_source).sum()), n, share))
    )


class Critic:
    """A linear map of the logits that agrees with the model on `source` and disagrees on `target`."""

    def __init__(self, source: NDArray, target: NDArray) -> None:
        n_classes = source.shape[1]
        self._scale = float(np.std(source - source.mean(1, keepdims=True))) or 1.0
        inputs = [self._inputs(logits) for logits in (source, target)]
        predicted = [logits.argmax(1) for logits in (source, target)]
        # The model itself is the first candidate, with a discrepancy of 0.
        self._map: NDArray | None = None
        self.discrepancy = 0.0

        def consider(flat: NDArray) -> None:
            candidate = flat.reshape(n_classes, -1).astype(np.float32)
            rates = [((candidate @ x).argmax(0) != y).mean() for x, y in zip(inputs, predicted, strict=True)]
            if rates[1] - rates[0] > self.discrepancy:
                self._map, self.discrepancy = candidate, rates[1] - rates[0]

        flat = np.eye(n_classes, n_classes + 1).ravel()
        for source_weight in SOURCE_WEIGHTS:
            flat = minimize(
                surrogate,
                flat,
                (inputs, predicted, source_weight),
                method="L-BFGS-B",
                jac=True,
                callback=consider,
                options={"maxiter": ITERATIONS},
            ).x

    def _inputs(self, logits: NDArray) -> NDArray:
        """(C + 1) × n: the logits, centred and scaled, and a constant."""
        centred = (logits - logits.mean(1, keepdims=True)) / self._scale
        return np.vstack([centred.T, np.ones(len(logits))], dtype=np.float32)

    def disagrees(self, logits: NDArray) -> NDArray:
        if self._map is None:
            return np.zeros(len(logits), dtype=bool)
        return (self._map @ self._inputs(logits)).argmax(0) != logits.argmax(1)


def surrogate(
    flat: NDArray, inputs: list[NDArray], predicted: list[NDArray], source_weight: float
) -> tuple[float, NDArray]:
    """The critic's loss and gradient: cross-entropy towards the model's predictions on the source, and
    softplus(predicted logit − mean of the others) on the target."""
    (source, target), (agree, avoid) = inputs, predicted
    n_classes = len(source) - 1
    weights = flat.reshape(n_classes, -1).astype(source.dtype)

    scores, columns = weights @ source, np.arange(len(agree))
    scores -= scores.max(0)
    slopes = np.exp(scores.clip(-60))  # smaller values would be subnormal, and slow
    totals = slopes.sum(0)
    loss = source_weight * (np.log(totals) - scores[agree, columns]).mean(dtype=np.float64)
    slopes /= totals
    slopes[agree, columns] -= 1
    gradient = source_weight / len(agree) * (slopes @ source.T)

    contrast = np.full((n_classes, len(avoid)), -1 / (n_classes - 1), dtype=source.dtype)
    contrast[avoid, np.arange(len(avoid))] = 1
    leads = (contrast * (weights @ target)).sum(0)
    loss += np.logaddexp(0, leads).mean(dtype=np.float64)
    gradient += (contrast * expit(leads.clip(-60))) @ target.T / len(avoid)
    return float(loss), gradient.ravel().astype(np.float64)


@defines(DISAGREEMENT, Needs.HOLDOUT)
def of_run(e: Evidence, env: int, loss: str) -> Bound:
    """Source error plus what a critic can dispute on the target (Rosenfeld and Garg)."""
    arrays = e.train.logits, e.holdout.logits, e.holdout.labels, e.target(env).logits
    return disagreement(*arrays, delta=e.delta, candidates=e.candidates)
