"""Directions and coordinates in the space of weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from domainbed_sharp.errors import UserError
from domainbed_sharp.job.seeds import seed_hash

Weights = Sequence[Tensor]


def filter_direction(weights: dict[str, Tensor], seed: int, number: int) -> list[Tensor]:
    """Gaussian, with each filter as long as that filter of the weights (Li et al., 2018).

    Biases, normalisation layers, their statistics and a transformer's tokens do not move.
    """
    generator, direction = torch.Generator().manual_seed(seed_hash(seed, number)), []
    for name, weight in weights.items():
        if not (isinstance(weight, nn.Parameter) and weight.ndim > 1 and "weight" in name.rpartition(".")[2]):
            direction.append(torch.zeros_like(weight))
            continue
        noise = torch.randn(weight.shape, generator=generator).to(weight).flatten(1)
        lengths = weight.detach().flatten(1).norm(dim=1, keepdim=True)
        direction.append((noise * lengths / noise.norm(dim=1, keepdim=True)).view_as(weight))
    if not any(part.any() for part in direction):
        raise UserError("This model has no matrix or filter that was trained, so it has no landscape around it.")
    return direction


def mixed(corners: Sequence[Weights], shares: Sequence[float], variances: Sequence[bool]) -> list[Tensor]:
    """Σ share·corner, statistics included. Beyond the corners a variance stops at their least, to stay positive."""
    point = []
    for tensors, is_variance in zip(zip(*corners, strict=True), variances, strict=True):
        value = torch.stack([share * tensor for share, tensor in zip(shares, tensors, strict=True)]).sum(0)
        point.append(value.maximum(torch.stack(tensors).amin(0)) if is_variance else value)
    return point


def plane_places(corners: Sequence[Weights], learnt: Sequence[bool]) -> list[tuple[float, float]]:
    """Place three runs by Gram-Schmidt over the parameters: the first at the origin, the second on the x axis."""
    u, v = (
        torch.cat(
            [(b - a).flatten().cpu() for a, b, counts in zip(corners[0], other, learnt, strict=True) if counts]
        ).double()
        for other in corners[1:]
    )
    length = u.norm().item()
    along = (u @ v).item() / length if length else 0.0
    across = (v - along / length * u).norm().item() if length else 0.0
    if not across > 1e-4 * max(length, abs(along)):
        raise UserError("These three models lie on one line, as two runs and their soup do. Use `landscape line`.")
    return [(0.0, 0.0), (length, 0.0), (along, across)]


def plane_shares(places: Sequence[tuple[float, float]], x: float, y: float) -> list[float]:
    """
    >>> plane_shares([(0, 0), (2, 0), (1, 4)], 1, 4)
    [0.0, 0.0, 1.0]
    """
    third = y / places[2][1]
    second = (x - third * places[2][0]) / places[1][0]
    return [1 - second - third, second, third]
