"""The interface of a measure that takes passes of its own, after training."""

from abc import ABC, abstractmethod
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_sharp.errors import UserError
from domainbed_sharp.measures.head import as_logits, logits_of

Batches = list[tuple[Tensor, Tensor]]


class Measure(ABC):
    """The first line of a subclass's docstring describes it in `dbsharp list`."""

    @abstractmethod
    def __call__(self, model: nn.Module, params: list[nn.Parameter], batches: Batches) -> Any:
        """A number, or a dict with "value" and further numbers such as "stderr".

        `model(x)` gives logits in evaluation mode. The random generators are seeded, and they and
        `params` are restored afterwards.
        """


class Predictor(nn.Module):
    """An algorithm's `predict` as a module. Random predictions draw the same noise at every call."""

    def __init__(self, algorithm: nn.Module) -> None:
        super().__init__()
        self.algorithm: Any = algorithm

    def forward(self, x: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []):
            torch.default_generator.manual_seed(0)
            if x.is_cuda:
                torch.cuda.manual_seed(0)
            return as_logits(logits_of(self.algorithm.predict(x)))


def matching_parameters(algorithm: nn.Module, patterns: tuple[str, ...]) -> list[nn.Parameter]:
    """The trainable parameters that have a name like one of `patterns`; all of them if there is none."""
    named = [(n, p) for n, p in algorithm.named_parameters(remove_duplicate=False) if p.requires_grad]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name, _ in named):
            raise UserError(
                f"--measure_params {pattern!r} matches no parameter. "
                f"The model's names run from {named[0][0]} to {named[-1][0]}; '*' matches any text."
            )
    chosen = (p for name, p in named if not patterns or any(fnmatchcase(name, q) for q in patterns))
    return list(dict.fromkeys(chosen))


def used_parameters(model: nn.Module, params: list[nn.Parameter], x: Tensor) -> list[nn.Parameter]:
    """Those of `params` that predictions depend on: no discriminator, for one."""
    grads = torch.autograd.grad(model(x).sum(), params, allow_unused=True)
    used = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
    if not used:
        raise UserError("The predictions depend on none of the parameters that --measure_params names.")
    return used


@torch.no_grad()
def mean_loss(model: nn.Module, batches: Batches) -> float:
    total = sum(F.cross_entropy(model(x).cpu().double(), y.cpu(), reduction="sum") for x, y in batches)
    return float(total) / sum(len(y) for _, y in batches)


def with_stderr(draws: list[float]) -> dict[str, float]:
    values = torch.tensor(draws, dtype=torch.float64)
    return {"value": values.mean().item(), "stderr": values.std().item() / len(draws) ** 0.5}
