"""Bounds that need only the losses: confidence limits, and robustness on levels of the loss.

Losses are zero-one unless `max_loss` gives their ceiling M, which must be fixed before seeing them.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from domainbed_sharp.bounds.bound import Bound, check_delta
from domainbed_sharp.bounds.concentration import mean_upper, multinomial_radius
from domainbed_sharp.bounds.definition import Needs, defines
from domainbed_sharp.bounds.evidence import Evidence
from domainbed_sharp.measures.losses import LOSSES, Tally

BINOMIAL = ROBUST_TIGHT = Bound("certificate", "target_labels")
WORST_SOURCE = Bound("conditional", "source", "The target is a mixture of the source environments.")


def binomial(
    losses: ArrayLike | Tally, *, max_loss: float | None = None, delta: float = 0.05, candidates: float = 1
) -> Bound:
    """The one-sided Clopper-Pearson limit of the error, or the kl inversion for another bounded loss.

    If the sample helped to choose the model, δ is shared among the `candidates` that it was chosen from.

    >>> round(binomial([0] * 90 + [1] * 10).value, 3)
    0.164
    """
    check_delta(delta, candidates)
    tally = Tally.of(losses, max_loss)
    if not tally.n:
        return BINOMIAL.missing()
    value = mean_upper(tally, delta / candidates)
    terms = {"sample_loss": tally.mean, "concentration": value - tally.mean}
    return BINOMIAL.of(value, terms | {"n": tally.n, "candidates": candidates}, tally.max_loss)


def worst_source(
    source_losses: Sequence[ArrayLike | Tally],
    *,
    max_loss: float | None = None,
    delta: float = 0.05,
    candidates: float = 1,
) -> Bound:
    """The largest `binomial` limit among the sources' held-out samples, with δ shared among them."""
    check_delta(delta, candidates)
    tallies = [Tally.of(losses, max_loss) for losses in source_losses]
    if not tallies or not all(tally.n for tally in tallies):
        return WORST_SOURCE.missing()
    limits = [binomial(tally, delta=delta / len(tallies), candidates=candidates) for tally in tallies]
    worst = max(limits, key=lambda limit: limit.value or 0)
    return WORST_SOURCE.of(worst.value or 0, worst.terms | {"n_sources": len(tallies)}, worst.max_loss)


def robust_tight(
    source_losses: ArrayLike | Tally,
    target_losses: ArrayLike | Tally,
    *,
    max_loss: float | None = None,
    delta: float = 0.05,
) -> Bound:
    """L_S + ε + (M/2)(d + B(K, n_T, δ)) on cells that are levels of the loss, where ε is known exactly.

    The cells are right and wrong (ε = 0) or 20 equal bins (ε = M/20). The proof is in docs/reference/bounds.md.
    """
    check_delta(delta)
    source, target = Tally.of(source_losses, max_loss), Tally.of(target_losses, max_loss)
    if not (source.n and target.n):
        return ROBUST_TIGHT.missing()
    ceiling, n_cells = source.max_loss or 1.0, len(source.counts)
    distance = np.abs(source.counts / source.n - target.counts / target.n).sum()
    parts = {
        "source_loss": source.mean,
        "robustness": source.level_width,
        "shift": ceiling / 2 * distance,
        "concentration": ceiling / 2 * multinomial_radius(n_cells, target.n, delta),
    }
    details = {"d": distance, "epsilon": source.level_width, "K": n_cells}
    sizes = {"n_source": source.n, "n_target": target.n}
    return ROBUST_TIGHT.of(sum(parts.values()), parts | details | sizes, ceiling)


@defines(BINOMIAL, losses=LOSSES, on_sources=True, role="main")
def binomial_of_run(e: Evidence, env: int, loss: str) -> Bound:
    """Confidence limit of the loss on the target, and on each source's out-split."""
    if env in e.targets:
        return binomial(e.tally([env], "in", loss), delta=e.delta)
    return binomial(e.tally([env], "out", loss), delta=e.delta, candidates=e.candidates)


@defines(ROBUST_TIGHT, losses=LOSSES, role="main")
def robust_tight_of_run(e: Evidence, env: int, loss: str) -> Bound:
    """The robust bound on levels of the loss, where ε is exact."""
    return robust_tight(e.tally(e.sources, "in", loss), e.tally([env], "in", loss), delta=e.delta)


@defines(WORST_SOURCE, Needs.HOLDOUT, LOSSES)
def worst_source_of_run(e: Evidence, env: int, loss: str) -> Bound:
    """The worst source environment's confidence limit."""
    tallies = [e.tally([source], "out", loss) for source in e.sources]
    return worst_source(tallies, delta=e.delta, candidates=e.candidates)
