"""Last-layer sharpness of any PyTorch classifier."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_sharp.errors import UserError
from domainbed_sharp.measures import last_layer
from domainbed_sharp.measures.head import HeadTap, NoHead
from domainbed_sharp.state.isolation import evaluating, forked_generators, preserved_buffers


@dataclass(frozen=True)
class Sharpness:
    relative_flatness: float
    kappa: float
    n: int


def sharpness(model: Any, batches: Iterable[Any]) -> Sharpness:
    """The exact sharpness of the mean cross-entropy over `batches` of (x, y), in the model's last layer.

    `model` is a module, or anything with `predict()`. It runs in evaluation mode; its weights, gradients
    and modes and the random generators are left as they were. Labels are not read.

    >>> s = sharpness(nn.Linear(4, 3), [(torch.zeros(5, 4), None)])
    >>> s.relative_flatness, s.kappa, s.n
    (0.0, 0.0, 5)
    """
    predict, modules = _parts(model)
    device = next((parameter.device for parameter in modules.parameters()), None)
    tap = HeadTap(modules)
    total, n = torch.zeros((), dtype=torch.float64), 0
    with forked_generators(), evaluating(modules), preserved_buffers(modules), torch.no_grad():
        for batch in batches:
            x = batch[0] if isinstance(batch, (tuple, list)) else batch
            _, found = tap(partial(predict, x.to(device) if hasattr(x, "to") else x))
            if isinstance(found, NoHead):
                raise found
            logits = found.logits.cpu()
            binary = logits.shape[1] == 1  # one logit z is the two logits (0, z)
            logits = F.pad(logits, (1, 0)) if binary else logits
            total = total + last_layer.curvature_sum(found.features.cpu(), logits)
            n += len(logits)
            weight: Tensor = found.head.weight.detach().cpu()
    if n == 0:
        raise UserError("There are no examples in `batches`. Was it an iterator that is already used up?")
    if not (total.isfinite().all() and weight.isfinite().all()):
        raise UserError("The model's features or logits are not finite: it diverged, or the inputs hold NaN.")
    flatness = last_layer.relative_flatness(F.pad(weight, (0, 0, 1, 0)) if binary else weight, total / n)
    # With one row of weights the Hessian has one block, and the two measures coincide.
    return Sharpness(flatness.item(), (flatness if binary else last_layer.kappa(weight, total / n)).item(), n)


def _parts(model: Any) -> tuple[Callable[[Any], Any], nn.Module]:
    predict = getattr(model, "predict", model)
    if isinstance(model, nn.Module):
        return predict, model
    held = [value for value in getattr(model, "__dict__", {}).values() if isinstance(value, nn.Module)]
    if not held or not callable(predict):
        raise UserError("`model` must be an nn.Module, or an object with predict() that holds its modules.")
    return predict, nn.ModuleList(held)
