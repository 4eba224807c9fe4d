"""The robust bound of Zou et al. (2024), with ε measured (Theorem 3.1) or taken from sharpness (3.4)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainc, softmax

from domainbed_sharp.bounds.bound import (
    Bound,
    check_delta,
    head_arrays,
    head_logits,
    indices,
    matrix,
    squared_norms,
)
from domainbed_sharp.bounds.concentration import multinomial_radius
from domainbed_sharp.bounds.definition import Needs, defines
from domainbed_sharp.bounds.evidence import Evidence
from domainbed_sharp.measures import last_layer
from domainbed_sharp.measures.losses import LOSSES, checked_losses, cross_entropy

ROBUST = Bound("diagnostic", "target_labels")
ROBUST_SHARPNESS = Bound("diagnostic", "target_inputs")
EXACT_WORK = 2 * 10**7  # multiplications in a step of the power iteration


def robust(
    source_losses: ArrayLike,
    target_losses: ArrayLike,
    source_cells: ArrayLike,
    target_cells: ArrayLike,
    *,
    n_cells: int,
    max_loss: float | None = None,
    delta: float = 0.05,
) -> Bound:
    """L_S + M·d + 2ε + M(2B(K, n_S, δ/2) + B(K, n_T, δ/2)), with d = Σ|p_S − p_T| over the cells.

    ε is the largest loss difference seen between a training point and any point of its cell. That bounds
    the true ε from below only, so the value is a diagnostic.
    """
    source, target = checked_losses(source_losses, max_loss), checked_losses(target_losses, max_loss)
    cells = _checked_cells(source_cells, target_cells, len(source), len(target), n_cells, delta)
    if not (len(source) and len(target)):
        return ROBUST.missing()
    epsilon = measured_epsilon(source, target, *cells)
    return _theorem_3_1(ROBUST, source.mean(), epsilon, cells, n_cells, max_loss, delta)


def measured_epsilon(source: NDArray, target: NDArray, source_cells: NDArray, target_cells: NDArray) -> float:
    used, cells = np.unique(np.concatenate([source_cells, target_cells]), return_inverse=True)
    losses = np.concatenate([source, target])
    low, high = np.full(len(used), np.inf), np.full(len(used), -np.inf)
    np.minimum.at(low, cells, losses)
    np.maximum.at(high, cells, losses)
    own = cells[: len(source)]
    return float(np.maximum(high[own] - source, source - low[own]).max())


def robust_sharpness(
    source_losses: ArrayLike,
    source_features: ArrayLike,
    source_labels: ArrayLike,
    source_cells: ArrayLike,
    target_cells: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    n_cells: int,
    max_loss: float | None = None,
    delta: float = 0.05,
) -> Bound:
    """`robust` with ε = (r²/2)((n′ + 1)κ + 4Lr/3), in the feature space of the head (weight, bias).

    r is the `cell_radius`, n′ the `curvature_concentration`, and L = D³/(6√3) for the largest distance D
    between two rows. The terms also hold the theorem's probability, and Corollary 3.5's ε = (7/6)r²(n′κ + ½).
    """
    rows, offsets = head_arrays(weight, bias)
    features = matrix(source_features, "source_features", rows.shape[1])
    labels = indices(source_labels, "source_labels", len(features), len(rows))
    losses = checked_losses(source_losses, max_loss)
    cells = _checked_cells(source_cells, target_cells, len(losses), np.size(target_cells), n_cells, delta)
    indices(cells[0], "source_cells", len(features), n_cells)
    if not (len(losses) and len(cells[1])):
        return ROBUST_SHARPNESS.missing()
    terms = sharpness_terms(features, labels, cells[0], rows, offsets)
    return with_sharpness(terms, losses, cells, n_cells, max_loss, delta)


def with_sharpness(
    terms: dict[str, Any],
    losses: NDArray,
    cells: tuple[NDArray, NDArray],
    n_cells: int,
    max_loss: float | None,
    delta: float,
) -> Bound:
    """`robust_sharpness` from its `sharpness_terms`, which serve every loss and target."""
    bound = _theorem_3_1(ROBUST_SHARPNESS, losses.mean(), terms["epsilon"], cells, n_cells, max_loss, delta)
    return replace(bound, terms=bound.terms | terms)


def sharpness_terms(
    features: NDArray, labels: NDArray, cells: NDArray, weight: NDArray, bias: NDArray
) -> dict[str, Any]:
    logits = head_logits(features, weight, bias)
    curvature = last_layer.curvature_sum(torch.as_tensor(features), torch.as_tensor(logits)) / len(features)
    kappa = last_layer.kappa(torch.as_tensor(weight), curvature).item()
    centred = weight - weight.mean(0)
    gram = centred @ centred.T
    radius = cell_radius(features, cross_entropy(logits, labels), cells)
    n_prime = curvature_concentration(softmax(logits, axis=1), gram)
    lipschitz = float((gram.diagonal()[:, None] + gram.diagonal() - 2 * gram).max()) ** 1.5 / (6 * math.sqrt(3))
    printed, exact = theorem_probability(features.shape[1], float(squared_norms(features).mean()))
    return {
        "epsilon": theorem_3_4(radius, n_prime, kappa, lipschitz),
        "epsilon_corollary": 7 / 6 * radius**2 * (n_prime * kappa + 0.5),
        "kappa": kappa,
        "n_prime": n_prime,
        "r": radius,
        "L": lipschitz,
        "p": printed,
        "p_exact": exact,
    }


def theorem_3_4(radius: float, n_prime: float, kappa: float, lipschitz: float) -> float:
    return radius**2 / 2 * ((n_prime + 1) * kappa + 4 * lipschitz * radius / 3)


def curvature_concentration(p: NDArray, gram: NDArray) -> float:
    """n′ = n·max h / Σh. Where nothing is curved, no example stands out.

    In a large sample, two steps from the top class give each h roughly. The largest are then worked out, and so are
    some that are drawn in proportion to it, which say by how much the rough values fall short.
    """
    count = int(np.clip(EXACT_WORK // p.shape[1] ** 2, 128, 8192)) // 2
    if len(p) <= 2 * count:
        exact = input_curvatures(p, gram)
        return float(exact.max() / exact.mean()) if exact.any() else 1.0
    rough = input_curvatures(p, gram, (p == p.max(1, keepdims=True)) - p, steps=2).clip(0)
    if not rough.any():
        return 1.0
    order = np.argsort(rough)
    drawn = order[np.searchsorted(np.cumsum(rough[order]), (np.arange(count) + 0.5) / count * rough.sum())]
    exact = input_curvatures(p[np.concatenate([drawn, order[-count:]])], gram)
    return float(exact.max() / (rough.mean() * (exact[:count] / rough[drawn]).mean()))


def cell_radius(points: NDArray, losses: NDArray, cells: NDArray) -> float:
    """The largest distance between the highest- and the lowest-loss point of a cell."""
    order = np.lexsort((losses, cells))
    starts = np.flatnonzero(np.diff(cells[order], prepend=-1))
    lowest, highest = order[starts], order[np.append(starts[1:], len(order)) - 1]
    return math.sqrt(squared_norms(points[highest] - points[lowest]).max())


def input_curvatures(p: NDArray, gram: NDArray, start: NDArray | None = None, steps: int = 200) -> NDArray:
    """h = λ_max(Wᵀ(diag p − ppᵀ)W) of each example, by power iteration on the C × C form (diag p − ppᵀ)WWᵀ."""
    values = np.zeros(len(p))
    active = np.arange(len(p))
    vectors = np.random.default_rng(0).standard_normal(p.shape) if start is None else start
    for _ in range(steps):
        pulled = vectors @ gram
        norms = np.einsum("ij,ij->i", vectors, pulled).clip(1e-300)
        pulled -= np.einsum("ij,ij->i", p, pulled)[:, None]
        vectors = p * pulled
        quotients = np.einsum("ij,ij->i", vectors, pulled) / norms
        # Only the largest value and the sum are used, so precision is relative to the mean.
        moving = np.abs(quotients - values[active]) > 1e-7 * values.mean()
        values[active] = quotients
        if not moving.any():
            break
        active, p, vectors = active[moving], p[moving], vectors[moving]
        vectors /= np.abs(vectors).max(1, keepdims=True).clip(1e-300)
    return values


def theorem_probability(dim: int, squared_norm: float) -> tuple[float | None, float | None]:
    """Theorem 3.4's p, clamped at 0 where the paper takes an absolute value, and the exact probability."""
    if dim < 3:
        return None, None
    if squared_norm <= 1:
        return 0.0, 0.0
    tail = 1 - math.sqrt((2 * dim - 4) / (math.pi * squared_norm)) * math.exp(1 / (4 * dim - 9))
    printed = min(2 / math.pi * math.acos(squared_norm**-0.5), max(0.0, tail))
    return printed, float(1 - betainc(0.5, (dim - 1) / 2, 1 / squared_norm))


def _checked_cells(
    source: ArrayLike, target: ArrayLike, n_source: int, n_target: int, n_cells: int, delta: float
) -> tuple[NDArray, NDArray]:
    check_delta(delta)
    return indices(source, "source_cells", n_source, n_cells), indices(target, "target_cells", n_target, n_cells)


def _theorem_3_1(
    kind: Bound,
    source_loss: float,
    epsilon: float,
    cells: tuple[NDArray, NDArray],
    n_cells: int,
    max_loss: float | None,
    delta: float,
) -> Bound:
    n_source, n_target = map(len, cells)
    ceiling = max_loss or 1.0
    _, compact = np.unique(np.concatenate(cells), return_inverse=True)
    signed = np.repeat([1 / n_source, -1 / n_target], [n_source, n_target])
    distance = np.abs(np.bincount(compact, signed)).sum()
    radii = [multinomial_radius(n_cells, n, delta / 2) for n in (n_source, n_target)]
    parts = {
        "source_loss": source_loss,
        "shift": ceiling * distance,
        "robustness": 2 * epsilon,
        "concentration": ceiling * (2 * radii[0] + radii[1]),
    }
    details = {"d": distance, "epsilon": epsilon, "K": n_cells, "n_source": n_source, "n_target": n_target}
    return kind.of(sum(parts.values()), parts | details, ceiling)


@defines(ROBUST, Needs.CELLS, LOSSES)
def robust_of_run(e: Evidence, env: int, loss: str) -> Bound:
    """Zou et al., Theorem 3.1."""
    losses = e.losses(e.train, loss), e.losses(e.target(env), loss)
    return robust(*losses, *e.cells(env), n_cells=e.n_cells, max_loss=e.ceiling(loss), delta=e.delta)


@defines(ROBUST_SHARPNESS, Needs.CELLS | Needs.HEAD, LOSSES)
def robust_sharpness_of_run(e: Evidence, env: int, loss: str) -> Bound:
    """Theorem 3.1 with ε from sharpness (Theorem 3.4)."""
    losses, cells = e.losses(e.train, loss), e.cells(env)
    terms = e.once(sharpness_terms, e.train.features, e.train.labels, cells[0], *e.head)
    return with_sharpness(terms, losses, cells, e.n_cells, e.ceiling(loss), e.delta)
