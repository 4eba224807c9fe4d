"""Ridge regression, tested on a truth that turns by an angle α away from the one it was trained on."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from domainbed_sharp.results.figures.plotting import COLUMN, legend, panels, series
from domainbed_sharp.studies.models import on_sphere

N, DIM, TRIALS = 50, 100, 10
ITERATIONS, RATE = 3000, 0.05
PENALTIES = (0.0, 0.1, 0.5, 1.0, 2.0, 4.0, 8.0)


def run(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    rows = []
    for trial in range(TRIALS):
        truth, across = on_sphere(rng, 2, DIM)
        across -= (across @ truth) * truth
        across /= np.linalg.norm(across)
        x = rng.normal(size=(N, DIM))
        covariance = x.T @ x / N
        for beta in PENALTIES:
            theta = np.zeros(DIM)
            for _ in range(ITERATIONS):
                theta -= RATE * (covariance @ (theta - truth) + beta * theta)
            # Equation 102 takes the trace of βI to be β. It is βd.
            traces = {"kappa": np.trace(covariance) + beta * DIM, "kappa_printed": np.trace(covariance) + beta}
            sharpness = {name: theta @ theta * trace for name, trace in traces.items()}
            for alpha in np.linspace(0, 2 * np.pi, 41):
                # The expected loss, since the inputs are standard normal.
                loss = np.square(theta - np.cos(alpha) * truth - np.sin(alpha) * across).sum() / 2
                rows.append({"trial": trial, "beta": beta, "alpha": alpha, "test_loss": loss} | sharpness)
    return pd.DataFrame(rows)


def draw(table: pd.DataFrame) -> Figure:
    figure, (left, right) = panels(2, width=2 * COLUMN)
    handles = {}
    for index, (beta, part) in enumerate(table.groupby("beta")):
        loss = part.groupby("alpha")["test_loss"].agg(["mean", "std"])
        (line,) = left.plot(loss["mean"], markevery=5, **series(index))
        left.fill_between(
            loss.index, *(loss["mean"] + s * loss["std"] for s in (-1, 1)), color=line.get_color(), alpha=0.15, lw=0
        )
        handles[f"β = {beta:g}"] = line
    left.set(xlabel="shift α (radians)", ylabel="test loss (± 1 sd)")
    means = table.groupby("beta")[["kappa", "kappa_printed"]].mean()
    right.plot(means["kappa"], "k-o", label="trace of βI taken as βd")
    right.plot(means["kappa_printed"], "k--s", label="as β, as printed", markerfacecolor="white")
    right.set(xlabel="penalty β", ylabel="kappa", ylim=0)
    right.legend()
    legend(figure, handles)
    return figure
