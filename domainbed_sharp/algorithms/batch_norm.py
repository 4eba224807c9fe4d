"""BatchNorm statistics for averaged weights, whose activations no iterate ever had."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from domainbed_sharp.algorithms.hparams import HParam
from domainbed_sharp.algorithms.interface import SourceDomains, inputs_and_labels
from domainbed_sharp.state.isolation import evaluating, forked_generators

BN_BATCHES = HParam("average_bn_batches", 500, low=1)  # at the last step; a tenth of it before
FEWEST_BATCHES = 20  # a momentum of 0.1 averages over about as many


def unfrozen_names(model: nn.Module) -> list[str]:
    """The BatchNorm layers that are tracking statistics, in a model that has just been updated."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, _BatchNorm) and module.training and module.track_running_stats
    ]


def most_batches(model: nn.Module, wanted: int, n_steps: int) -> int:
    """The most batches that one estimate takes, so that it reads no more than a short run trains on."""
    return min(wanted, max(FEWEST_BATCHES, n_steps)) if unfrozen_names(model) else wanted


@torch.no_grad()
def reestimate(model: Any, names: list[str], inputs: Iterable[Tensor]) -> None:
    """Set the named layers' statistics to their plain mean over `inputs`, with dropout off."""
    seen: Counter[nn.Module] = Counter()

    # A hook, since some algorithms switch their network to evaluation mode inside predict().
    def track(layer: Any, args: Any) -> None:
        seen[layer] += 1
        layer.training, layer.momentum = True, 1 / seen[layer]

    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        for layer in map(model.get_submodule, names):
            stack.callback(setattr, layer, "momentum", layer.momentum)
            stack.enter_context(layer.register_forward_pre_hook(track))
        for x in inputs:
            model.predict(x)


def reestimate_on_sources(model: Any, names: list[str], sources: SourceDomains, n_batches: int) -> None:
    with forked_generators(sources.seed):
        batches = islice(sources.minibatches(sources.seed), n_batches)
        reestimate(model, names, (inputs_and_labels(batch)[0] for batch in batches))
