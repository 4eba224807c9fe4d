"""The default sharpness: traces of the Gauss-Newton matrix in the trained weights. They read no label."""

from dataclasses import replace
from itertools import count

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from domainbed_sharp.measures.gauss_newton import GaussNewton
from domainbed_sharp.measures.measure import Case, Measure, Where
from domainbed_sharp.measures.network import Unmeasurable
from domainbed_sharp.measures.readout import complements
from domainbed_sharp.store.quantities import Quantity

FLAT_BATCH, ROUND = 64, 4  # examples in a pass where all weights are flat; passes in a round where they are not
LEAST_DRAWS = 16  # from which a standard error is trusted to end the drawing


class AdaptiveTrace(Measure):
    """Σ w²·diag G. Noise of σ times each weight moves the predictions by a KL divergence of σ²/2 times it."""

    quantity = Quantity(
        "Sharpness",
        meaning="how far the predictions move when each trained weight changes by a small share",
        role="main",
        held_out=True,
    )
    needs, when, splits, reads_labels = "curvature", "checkpoint", ("train", "val", "target"), False

    def is_due(self, where: Where, selected: bool) -> bool:
        return super().is_due(where, selected) and (selected or where != "train")

    def take(self, case: Case, name: str) -> dict[str, object]:
        return case.once(traces, case)[1]


class FisherTrace(AdaptiveTrace):
    """tr G, the trace of the Fisher matrix, which is close to what most papers report as the Hessian's."""

    quantity = Quantity("Fisher trace", meaning="the trace of the Fisher matrix in the trained weights", held_out=True)

    def take(self, case: Case, name: str) -> dict[str, object]:
        return case.once(traces, case)[0]


class CalibratedTrace(Measure):
    """adaptive_trace once the logits are divided by their temperature."""

    quantity = replace(
        AdaptiveTrace.quantity,
        title="Calibrated sharpness",
        meaning="the sharpness once the logits are divided by their temperature",
        role="check",
    )
    needs, when, splits = "curvature", "selected", ("val", "target")

    def take(self, case: Case, name: str) -> dict[str, object]:
        return traces(case, case.temperature())[1] | {"blocks": None}


def traces(case: Case, temperature: float = 1.0) -> list[dict[str, object]]:
    """tr G and Σ w²·diag G. The standard error covers the draws, and a sample of the split where only one is known."""
    operator, size = _operator(case), case.readout.size
    if temperature == 1 and not case.examples.augmented:
        doubts = case.readout.doubts
    else:
        p = softmax(case.plain_logits.astype(float) / temperature, axis=1)
        doubts = (p * complements(p)).sum(1)
    mean = doubts.mean()
    draws = _draws(case, operator, doubts, temperature) if mean else np.zeros((2, len(operator.blocks), 2))
    unseen = (doubts / (mean or 1)).var() * (1 / len(doubts) - 1 / size)
    return [
        {
            "value": mean * each.mean(),
            "stderr": mean * np.sqrt(each.var(ddof=1) / len(each) + unseen * each.mean() ** 2),
            "n": size,
            "blocks": dict(zip(operator.blocks, (mean * parts.mean(1)).tolist(), strict=True)),
        }
        for parts, each in zip(draws, draws.sum(1), strict=True)
    ]


def _operator(case: Case) -> GaussNewton:
    """The operator, which all the splits share."""
    network, examples = case.network, case.examples
    if network.untrained:
        raise Unmeasurable(network.untrained)
    if GaussNewton not in network.kept:
        positions = np.zeros(3, int) if examples.separable else examples.batches[0]
        (x,) = examples.inputs([positions])
        network.kept[GaussNewton] = GaussNewton(network.model, network.used(x), x, len(positions), examples.separable)
    return network.kept[GaussNewton]


def _draws(case: Case, operator: GaussNewton, doubts: NDArray, temperature: float) -> NDArray:
    """Draws of the traces over the mean doubt. Each is of an example, or of a batch whose examples cannot be parted."""
    examples, effort, rng = case.examples, case.effort, np.random.default_rng(case.effort.seed)
    batches = [each for each in examples.batches if each[-1] < len(doubts)] or examples.batches[:1]
    shares = doubts if examples.separable else np.array([doubts[each[each < len(doubts)]].sum() for each in batches])
    width = next(size for size in (8, 4, 2) if size <= max(2, examples.most)) if examples.separable else 1
    passes, width = (1, FLAT_BATCH) if operator.is_flat else (ROUND, width)
    ends, found = np.cumsum(shares), []
    for done in count(passes, passes):
        # Systematic sampling: evenly spaced points with one random start.
        points = (np.arange(passes * width) + 1 - rng.random()) / (passes * width) * ends[-1]
        drawn = rng.permutation(np.searchsorted(ends, points)).reshape(passes, width)
        positions = [units if examples.separable else batches[units[0]] for units in drawn]
        for units, own, x in zip(drawn, positions, examples.inputs(positions), strict=True):
            each = operator.draws(x, np.broadcast_to(1 / shares[units], len(own)), temperature, rng)
            found.append(each if each.shape[2] == width else each / width)
        draws = np.concatenate(found, 2)
        values, n = draws.sum(1), draws.shape[2]
        close = n >= LEAST_DRAWS and not (values.std(1, ddof=1) > effort.tolerance * n**0.5 * values.mean(1)).any()
        if close or (done >= effort.passes and n > 1):
            break
    return draws
