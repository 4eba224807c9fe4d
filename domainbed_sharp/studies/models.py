"""The random-feature classifier that two studies share."""

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression


def on_sphere(rng: np.random.Generator, n: int, dim: int, radius: float = 1.0) -> NDArray:
    points = rng.normal(size=(n, dim))
    return radius * points / np.linalg.norm(points, axis=1, keepdims=True)


def relu_features(x: NDArray, directions: NDArray) -> NDArray:
    """ReLU(a·x)/√d for a = √d times each unit direction (Zou et al., equation 5)."""
    return np.maximum(x @ directions.T, 0)


def logistic_head(features: NDArray, labels: NDArray, penalty: float) -> NDArray:
    """The minimiser w of the mean logistic loss + penalty·‖w‖²/2, as the two-class head (−w/2, w/2)."""
    model = LogisticRegression(C=1 / (penalty * len(labels)), fit_intercept=False, max_iter=5000)
    return np.outer([-0.5, 0.5], model.fit(features, labels).coef_[0])
