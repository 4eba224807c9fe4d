"""The network f(x) = ⟨u₊² − u₋², x⟩ under the exponential loss. Labels are folded into the inputs."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from domainbed_sharp import bounds
from domainbed_sharp.bounds.robustness import measured_epsilon
from domainbed_sharp.results.figures.plotting import COLUMN, legend, panels, series

# The paper gives no settings for this example.
N, DIM, CELLS, TRIALS = 100, 20, 27, 5
SCALE, RATE, STEPS = 0.1, 0.01, 100_000


def run(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    recorded = set(np.geomspace(1, STEPS, 40).astype(int))
    rows = []
    for trial in range(TRIALS):
        x = rng.normal(size=(N, DIM))
        x[:, 0] = np.abs(x[:, 0]) + 0.5  # separable along the first coordinate
        cells, _ = bounds.projection_cells(x, x, n_cells=CELLS)
        plus, minus = np.full((2, DIM), SCALE)
        for step in range(1, STEPS + 1):
            theta = plus**2 - minus**2
            losses = np.exp(-x @ theta)
            if step in recorded:
                kappa = theta @ theta * (losses * np.square(x).sum(1)).mean()
                epsilon = measured_epsilon(losses, losses, cells, cells)
                rows.append({"trial": trial, "step": step, "loss": losses.mean(), "kappa": kappa, "epsilon": epsilon})
            push = 2 * RATE * (losses @ x) / N
            plus, minus = plus * (1 + push), minus * (1 - push)
    table = pd.DataFrame(rows)
    later = table[::-1].groupby("trial")["kappa"].cummax()
    return table.assign(epsilon_over_later_kappa=table["epsilon"] / later)


def draw(table: pd.DataFrame) -> Figure:
    figure, (left, right) = panels(2, width=2 * COLUMN)
    table = table[table["step"] > 1]  # at the start θ is 0, and both are too
    means = table.groupby("step").mean()
    names = ("kappa", "epsilon", "loss")
    handles = {name: left.loglog(means[name], markevery=4, **series(i))[0] for i, name in enumerate(names)}
    left.set(xlabel="step", ylabel="mean over trials")
    for _, trial in table.groupby("trial"):
        right.semilogx(trial["step"], trial["epsilon_over_later_kappa"], color="black", linewidth=0.7)
    right.set(xlabel="step", ylabel="ε / largest kappa from then on", ylim=0)
    legend(figure, handles)
    return figure
