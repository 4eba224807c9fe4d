"""Last-layer sharpness of any PyTorch classifier."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_sharp.errors import UserError
from domainbed_sharp.measures import last_layer
from domainbed_sharp.measures.classifiers import Classifier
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
    and modes and the random generators are left as they were. Labels play no part.

    >>> s = sharpness(torch.nn.Linear(4, 3), [(torch.zeros(5, 4), None)])
    >>> s.relative_flatness, s.kappa, s.n
    (0.0, 0.0, 5)
    """
    total, n = torch.zeros((), dtype=torch.float64), 0
    with closing(head_passes(model, batches)) as passes:
        for last in passes:
            total = total + last_layer.curvature_sum(last.features, last.logits)
            n += len(last.logits)
    if n == 0:
        raise UserError("There are no examples in `batches`. Was it an iterator that is already used up?")
    if not (total.isfinite().all() and last.weight.isfinite().all()):
        raise UserError("The model's features or logits are not finite: it diverged, or the inputs hold NaN.")
    flatness = last_layer.relative_flatness(last.weight, total / n)
    # With one row of weights the Hessian has one block, and the two measures coincide.
    return Sharpness(flatness.item(), (flatness if last.binary else last_layer.kappa(last.weight, total / n)).item(), n)


class _Pass(NamedTuple):
    weight: Tensor
    features: Tensor
    logits: Tensor
    binary: bool  # whether the model gave one logit z, which stands for the two logits (0, z)


def head_passes(model: Any, batches: Iterable[Any]) -> Generator[_Pass, None, None]:
    classifier = Classifier(model)
    tap = HeadTap(classifier)
    with forked_generators(), evaluating(classifier), preserved_buffers(classifier), torch.no_grad():
        for x, _ in classifier.examples(batches):
            _, found = tap(partial(classifier.predict, x))
            if isinstance(found, NoHead):
                raise found
            weight, logits = found.weight.detach().cpu(), found.logits.cpu()
            if binary := logits.shape[1] == 1:
                weight, logits = F.pad(weight, (0, 0, 1, 0)), F.pad(logits, (1, 0))
            yield _Pass(weight, found.features.cpu(), logits, binary)
