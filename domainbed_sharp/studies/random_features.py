"""The ReLU model of equation 5, made flatter by a penalty: its measured ε against that of Theorem 3.4."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from domainbed_sharp import bounds
from domainbed_sharp.bounds.robustness import measured_epsilon, sharpness_terms
from domainbed_sharp.measures.losses import cross_entropy
from domainbed_sharp.results.figures.plotting import COLUMN, legend, log_axis, panels, series
from domainbed_sharp.studies.models import logistic_head, on_sphere, relu_features

# The paper gives no settings for this model.
N, DIM, WIDTH, TRIALS = 1000, 10, 200, 5
PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
CELLS = (10, 100, 500)


def run(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    rows = []
    for trial in range(TRIALS):
        x = on_sphere(rng, N, DIM, np.sqrt(DIM))
        labels = (x[:, 0] + 0.3 * rng.normal(size=N) > 0).astype(int)
        features = relu_features(x, on_sphere(rng, WIDTH, DIM))
        # Split by class, since the theorem's loss is smooth only where the label does not change.
        partitions = {k: 2 * bounds.kmeans_cells(x, x, n_cells=k)[0] + labels for k in CELLS}
        for penalty in PENALTIES:
            weight = logistic_head(features, labels, penalty)
            losses = cross_entropy(features @ weight.T, labels)
            for n_cells, cells in partitions.items():
                terms = sharpness_terms(features, labels, cells, weight, np.zeros(2))
                measured = {"epsilon_measured": measured_epsilon(losses, losses, cells, cells)}
                rows.append({"trial": trial, "penalty": penalty, "K": 2 * n_cells} | measured | terms)
    return pd.DataFrame(rows)


def draw(table: pd.DataFrame) -> Figure:
    figure, (left, right) = panels(2, width=2 * COLUMN)
    handles = {}
    for index, (n_cells, part) in enumerate(table.groupby("K")):
        style = series(index) | {"linestyle": ""}
        (handles[f"K = {n_cells}"],) = left.loglog(part["kappa"], part["epsilon_measured"], **style)
        right.loglog(part["epsilon_measured"], part["epsilon"], **style)
    span = [table["epsilon_measured"].min(), table["epsilon_measured"].max()]
    (handles["equality"],) = right.plot(span, span, "k--")
    left.set(xlabel="kappa", ylabel="measured ε")
    right.set(xlabel="measured ε", ylabel="ε of Theorem 3.4")
    for axis in (left.yaxis, right.xaxis):
        log_axis(axis, table["epsilon_measured"])
    legend(figure, handles)
    return figure
