"""Last-layer sharpness in closed form.

With head weights W (rows w_c), features φ and probabilities p, the Hessian of the mean cross-entropy in W
has the block traces T = mean[‖φ‖²(diag p − ppᵀ)]. Each row of T sums to zero, so its off-diagonal part
S = mean[‖φ‖² ppᵀ] determines it. Written in S, both measures are sums of non-negative terms, and nothing
cancels when p is nearly one-hot. Neither reads labels, and both leave out the bias and weight decay.
"""

import torch
from torch import Tensor


def curvature_sum(features: Tensor, logits: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Σ_i ‖φ_i‖² p_i p_iᵀ (C × C) of features (n × m) and logits (n × C). Divided by n it is S."""
    precise = features if features.dtype == torch.float64 else features.float()
    norms = torch.linalg.vector_norm(precise, dim=1).to(dtype)
    # Classes along the first axis: a softmax over a short last axis is several times slower.
    scaled = logits.T.to(dtype).contiguous().softmax(0) * norms
    return scaled @ scaled.T


def relative_flatness(weight: Tensor, curvature: Tensor) -> Tensor:
    """Σ_cd ⟨w_c, w_d⟩ T_cd = ½ Σ_cd ‖w_c − w_d‖² S_cd (Petzka et al., 2021).

    >>> weight, even = torch.tensor([[1.0], [-1.0]]), torch.zeros(1, 2)
    >>> relative_flatness(weight, curvature_sum(torch.ones(1, 1), even)).item()
    1.0
    """
    rows = weight.to(curvature)
    rows = rows - rows.mean(0)
    gram = rows @ rows.T
    squares = gram.diagonal()
    return (_off_diagonal(curvature) * (squares[:, None] + squares - 2 * gram)).sum() / 2


def kappa(weight: Tensor, curvature: Tensor) -> Tensor:
    """‖W‖² tr T = ‖W‖² Σ_{c≠d} S_cd (Zou et al., 2024, Definition 3.3, averaged over the examples)."""
    return weight.to(curvature).square().sum() * _off_diagonal(curvature).sum()


def _off_diagonal(matrix: Tensor) -> Tensor:
    return matrix - torch.diag(matrix.diagonal())
