"""The Hessian of the mean cross-entropy in the whole network, through curvlinops."""

from typing import Any

import torch
from torch import nn

from domainbed_sharp.measures.measure import Batches, Measure, with_stderr


def _hessian(model: nn.Module, params: list[nn.Parameter], batches: Batches) -> Any:
    from curvlinops import HessianLinearOperator  # takes seconds, and most runs do without it

    return HessianLinearOperator(model, nn.CrossEntropyLoss(), params, batches, check_deterministic=False)


class HessianTrace(Measure):
    """Trace of the network's Hessian: the mean of vᵀHv over 50 Rademacher vectors, with its standard error."""

    probes = 50

    def __call__(self, model: nn.Module, params: list[nn.Parameter], batches: Batches) -> dict[str, float]:
        from curvlinops import hutchinson_trace

        hessian = _hessian(model, params, batches)
        return with_stderr([float(hutchinson_trace(hessian, 1)) for _ in range(self.probes)])


class HessianTopEigenvalue(Measure):
    """Largest eigenvalue of the network's Hessian, by Lanczos iteration to a relative 0.001."""

    def __call__(self, model: nn.Module, params: list[nn.Parameter], batches: Batches) -> float:
        from scipy.sparse.linalg import eigsh

        hessian = _hessian(model, params, batches).to_scipy()
        start = torch.randn(hessian.shape[0]).numpy().astype(hessian.dtype)
        if not (hessian @ start).any():
            return 0.0
        return float(eigsh(hessian, k=1, which="LA", v0=start, tol=1e-3, return_eigenvectors=False)[0])
