"""A model as the measures see it: a function from inputs to logits, and the trained weights that it depends on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from domainbed_sharp.errors import UserError
from domainbed_sharp.measures.head import as_logits, logits_of
from domainbed_sharp.networks.trained_weights import exposed, weights_of
from domainbed_sharp.state.devices import switched, without_tf32
from domainbed_sharp.state.isolation import (
    evaluating,
    forked_generators,
    preserved_buffers,
    uncompiled,
    without_autocast,
)

Batches = list[tuple[Tensor, Tensor]]
NOTHING_TRAINS = "No weight of this model trains, so it has no sharpness in its trained weights."


class Unmeasurable(UserError):
    """Why a measure has no value for this model. In a run that is no failure."""


class Predictor(nn.Module):
    """An algorithm's `predict` as a module. Random predictions draw the same noise at every call."""

    def __init__(self, algorithm: nn.Module, predict: Callable[[Any], Any]) -> None:
        super().__init__()
        self.algorithm, self._predict = algorithm, predict
        self._cuda = [p.device for p in islice(self.parameters(), 1) if p.is_cuda]

    def forward(self, x: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=self._cuda):
            torch.default_generator.manual_seed(0)
            if self._cuda:
                torch.cuda.manual_seed(0)
            logits = as_logits(logits_of(self._predict(x)).unsqueeze(-1))
        return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits  # one logit z is the two logits (0, z)


class Network:
    """`weights` are the trained ones as the forward pass uses them. `names` has every name that each goes by."""

    def __init__(self, model: nn.Module, weights: dict[str, nn.Parameter], names: dict[str, list[str]]) -> None:
        self.model, self._weights, self._names = model, weights, names
        self.untrained: str | None = None  # why these weights were not trained, if they were not
        self.kept: dict[Any, Any] = {}  # what a measure has worked out for all the splits
        self._used: dict[str, nn.Parameter] | None = None

    def used(self, x: Any, patterns: tuple[str, ...] = ()) -> dict[str, nn.Parameter]:
        """The weights that match one of `patterns` and that predictions depend on, which a discriminator's do not."""
        names = matching(self._names, patterns)
        if not self._weights:
            raise Unmeasurable(NOTHING_TRAINS)
        if self._used is None:
            if not (logits := self.model(x)).requires_grad:
                raise Unmeasurable("The model's predictions have no gradient in any weight that trains.")
            grads = torch.autograd.grad(logits.sum(), list(self._weights.values()), allow_unused=True)
            self._used = {name: w for (name, w), g in zip(self._weights.items(), grads, strict=True) if g is not None}
        if not (found := {name: self._used[name] for name in names if name in self._used}):
            raise UserError("The predictions depend on none of the parameters that --measure_params names.")
        return found


def names_of(algorithm: nn.Module) -> dict[str, list[str]]:
    """For each trained weight, its own name and those of the parameters that it comes from."""
    of_parameter: dict[Tensor, list[str]] = {}
    for name, parameter in algorithm.named_parameters(remove_duplicate=False):
        of_parameter.setdefault(parameter, []).append(name)
    return {
        name: [name, *(other for source in weight.sources for other in of_parameter.get(source, ()))]
        for name, weight in weights_of(algorithm).items()
    }


def matching(names: dict[str, list[str]], patterns: tuple[str, ...]) -> list[str]:
    """The weights that have a name like one of `patterns`; all of them if there is none."""
    found = [{key for key, own in names.items() if any(fnmatchcase(name, each) for name in own)} for each in patterns]
    for pattern in (pattern for pattern, keys in zip(patterns, found, strict=True) if not keys):
        if not (listed := list(names)):
            raise Unmeasurable(NOTHING_TRAINS)
        advice = f"The model's names run from {listed[0]} to {listed[-1]}; '*' matches any text."
        raise UserError(f"--measure_params {pattern!r} matches no parameter. {advice}")
    return [key for key in names if not patterns or any(key in keys for keys in found)]


@contextmanager
def measuring(algorithm: nn.Module, predict: Callable[[Any], Any], patterns: tuple[str, ...] = ()) -> Iterator[Network]:
    """Evaluation mode in float32, with kernels that have a second derivative, and no trace left."""
    names, recurrent = names_of(algorithm), any(isinstance(each, nn.RNNBase) for each in algorithm.modules())
    with (
        forked_generators(),
        evaluating(algorithm),
        preserved_buffers(algorithm),
        torch.inference_mode(False),
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        uncompiled(),
        without_autocast(),
        without_tf32(),
        switched({"cudnn.enabled": False} if recurrent else {}),  # cuDNN has no backward pass in evaluation mode
        exposed(algorithm) as weights,
    ):
        yield Network(Predictor(algorithm, predict), {name: weights[name] for name in matching(names, patterns)}, names)


@torch.no_grad()
def mean_loss(model: nn.Module, batches: Batches) -> float:
    total = sum(F.cross_entropy(model(x).cpu().double(), y.cpu(), reduction="sum") for x, y in batches)
    return float(total) / sum(len(y) for _, y in batches)
