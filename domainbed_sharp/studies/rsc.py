"""A linear head trained by SGD on muted features: how the gap Γ between the muted and the plain loss moves."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.special import softmax

from domainbed_sharp.bounds.rsc_bound import muted, muting_effects
from domainbed_sharp.measures.losses import cross_entropy
from domainbed_sharp.results.figures.plotting import COLUMN, legend, panels, series

# The paper gives no settings for its corollaries.
N, DIM, CLASSES = 2000, 48, 5
BATCH, RATE, STEPS, WARM_UP = 200, 0.01, 500, 500


def _loss_and_gradient(features: NDArray, labels: NDArray, weight: NDArray) -> tuple[float, NDArray]:
    logits = features @ weight.T
    slopes = softmax(logits, axis=1) - np.eye(CLASSES)[labels]
    return cross_entropy(logits, labels).mean(), slopes.T @ features / len(labels)


def run(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=N)
    features = np.maximum(0.6 * rng.normal(size=(CLASSES, DIM))[labels] + rng.normal(size=(N, DIM)), 0)
    weight = np.zeros((CLASSES, DIM))
    for _ in range(WARM_UP):  # plain training first, so that there is something to mute
        weight -= 10 * RATE * _loss_and_gradient(features, labels, weight)[1]
    rows = [
        {"share": share, "xi": muting_effects(features, labels, weight, np.zeros(CLASSES), share)["xi"]}
        for share in np.linspace(0, 0.9, 19)
    ]
    for step in range(STEPS):
        batch = rng.choice(N, BATCH, replace=False)
        y = labels[batch]
        # The step's own batch and mask serve before and after it, as in the corollary's proof.
        both = features[batch], muted(features[batch], y, weight)
        (loss, gradient), (muted_loss, muted_gradient) = (_loss_and_gradient(x, y, weight) for x in both)
        weight = weight - RATE * muted_gradient
        after, muted_after = (cross_entropy(x @ weight.T, y).mean() for x in both)
        squared, gap = np.square(muted_gradient).sum(), abs(muted_loss - loss)
        changes = {
            "change": abs(muted_after - after) - gap,
            "corollary_2": -RATE * (1 - loss / muted_loss) * squared,
            "first_order": -RATE * np.sign(muted_loss - loss) * (squared - (gradient * muted_gradient).sum()),
        }
        rows.append({"step": step, "Gamma": gap, "gamma": muted_loss / loss} | changes)
    return pd.DataFrame(rows)


def draw(table: pd.DataFrame) -> Figure:
    figure, (gap, change, share) = panels(3, columns=3, width=2 * COLUMN)
    steps = table.dropna(subset="step").set_index("step")
    gap.plot(steps["Gamma"], color="black", linewidth=0.6)
    gap.set(xlabel="step", ylabel="Γ on the batch")
    names = {"change": "measured", "first_order": "exact first order", "corollary_2": "Corollary 2"}
    handles = {
        label: change.plot(steps[name].cumsum(), markevery=(25 * index, 75), **series(index))[0]
        for index, (name, label) in enumerate(names.items())
    }
    change.set(xlabel="step", ylabel="summed change of Γ")
    share.plot("share", "xi", "k-o", data=table.dropna(subset="share"))
    share.set(xlabel="share of features muted", ylabel="ξ")
    legend(figure, handles)
    return figure
