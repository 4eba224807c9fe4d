"""Random-feature logistic regression on a noisy core feature and a clean spurious one (Sagawa et al., 2020)."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from domainbed_sharp import bounds
from domainbed_sharp.results.figures.plotting import COLUMN, legend, panels, series
from domainbed_sharp.studies.models import logistic_head, on_sphere, relu_features

N, DIM, TRIALS = 500, 100, 5
CORE_SD, SPURIOUS_SD = 10.0, 1.0
PENALTY = 1e-4
WIDTH, P_MAJ = 500, 0.9  # each held here while the other varies
SWEEPS = {"width": (10, 30, 100, 300, 500, 1000, 2000), "p_maj": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)}
BOUNDS = ("robust", "zhao", "pac_bayes")


def _sample(rng: np.random.Generator, n: int, p_maj: float) -> tuple[NDArray, NDArray, NDArray]:
    labels = rng.integers(2, size=n)
    attributes = np.where(rng.random(n) < p_maj, labels, 1 - labels)
    parts = [rng.normal(2 * v[:, None] - 1, sd, (n, DIM)) for v, sd in ((labels, CORE_SD), (attributes, SPURIOUS_SD))]
    return np.hstack(parts), labels, 2 * labels + attributes


def _trial(rng: np.random.Generator, width: int, p_maj: float) -> dict[str, float | None]:
    samples = [_sample(rng, N, p_maj), _sample(rng, N, 0.5), _sample(rng, 4000, 0.5)]
    directions = on_sphere(rng, width, 2 * DIM)
    features = [relu_features(x, directions) for x, _, _ in samples]
    (source, labels, _), (target, _, _), (_, _, groups) = samples
    weight = logistic_head(features[0], labels, PENALTY)
    errors = [(f @ weight.T).argmax(1) != y for f, (_, y, _) in zip(features, samples, strict=True)]
    found = {
        "robust": bounds.robust(errors[0], errors[1], *bounds.projection_cells(source, target), n_cells=1000),
        "zhao": bounds.zhao(errors[0], features[0], features[1], pseudo_dimension=width),
        "pac_bayes": bounds.pac_bayes(features[0], labels, features[1], weight),
    }
    row = {"error": errors[2].mean(), "worst_group_error": max(errors[2][groups == g].mean() for g in range(4))}
    for name, bound in found.items():
        row |= {name: bound.value} | {f"{name}_{term}": bound.terms[term] for term in ("shift", "concentration")}
    return row


def run(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    points = [
        (along, {"width": WIDTH, "p_maj": P_MAJ, along: value}) for along, values in SWEEPS.items() for value in values
    ]
    return pd.DataFrame(
        {"along": along, "trial": trial, **point} | _trial(rng, int(point["width"]), point["p_maj"])
        for along, point in points
        for trial in range(TRIALS)
    )


def draw(table: pd.DataFrame) -> Figure:
    figure, axes = panels(6, columns=3, height=1.5, width=2 * COLUMN)
    handles = {}
    for along, (error, distance, value) in zip(SWEEPS, (axes[:3], axes[3:]), strict=True):
        means = table[table["along"] == along].groupby(along).mean(numeric_only=True)
        error.plot(means["worst_group_error"], "k-o")
        for index, name in enumerate(BOUNDS):
            distance.plot(means[f"{name}_shift"], **series(index))
            (handles[name],) = value.plot(means[name], **series(index))
        for ax, label in ((error, "worst-group error"), (distance, "distance term"), (value, "bound")):
            ax.set(xlabel=along, ylabel=label, xscale="log" if along == "width" else "linear", ylim=0)
    legend(figure, handles)
    return figure
