"""The rival in label_free.py: Rosenfeld and Garg's critic, linear in the logits and in some principal components."""

import numpy as np
import torch
from torch.nn import functional as F

from domainbed_sharp.bounds.disagreement_bound import discrepancy_limit

SOURCE_WEIGHTS, ITERATIONS = (4, 2, 1, 0.5), 50


def linear_bound(train, holdout, target, n_components):
    """Each sample has `logits`, `features` and `labels`. Of all iterates it keeps the best on the fitting data."""
    centre = train.features.mean(0)
    axes = np.linalg.svd(train.features - centre, full_matrices=False)[2][:n_components]
    spreads = ((train.features - centre) @ axes.T).std(0) + 1e-9
    scale = np.std(train.logits - train.logits.mean(1, keepdims=True)) or 1

    def inputs(sample, rows=slice(None)):
        logits, components = sample.logits[rows], (sample.features[rows] - centre) @ axes.T / spreads
        columns = [(logits - logits.mean(1, keepdims=True)) / scale, components, np.ones(len(logits))]
        return torch.tensor(np.column_stack(columns), dtype=torch.float32), torch.tensor(logits.argmax(1))

    def disputes(weight, x, predicted):
        return ((x @ weight.T).argmax(1) != predicted).numpy()

    half, n_classes = len(target.logits) // 2, train.logits.shape[1]
    (x, agree), (z, avoid) = inputs(train), inputs(target, slice(half))
    weight = torch.eye(n_classes, x.shape[1], requires_grad=True)
    contrast = (n_classes * F.one_hot(avoid, n_classes) - 1) / (n_classes - 1)
    best = [0, weight.detach().clone()]

    def loss():
        weight.grad, on_source, on_target = None, x @ weight.T, z @ weight.T
        found = (on_target.max(1)[1] != avoid).float().mean() - (on_source.max(1)[1] != agree).float().mean()
        if found > best[0]:
            best[:] = found, weight.detach().clone()
        value = source_weight * F.cross_entropy(on_source, agree) + F.softplus((contrast * on_target).sum(1)).mean()
        value.backward()
        return value

    torch.set_flush_denormal(True)
    for source_weight in SOURCE_WEIGHTS:  # noqa: B007
        torch.optim.LBFGS([weight], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe").step(loss)
    scored = disputes(best[1], *inputs(holdout)), disputes(best[1], *inputs(target, slice(half, None)))
    return discrepancy_limit(holdout.logits.argmax(1) != holdout.labels, *scored, 0.05, 1)
