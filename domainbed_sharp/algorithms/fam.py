"""Relative-flatness-aware minimisation (Adilova et al., 2023), on the closed form that the hook measures."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_sharp.algorithms.hparams import HParam, uniform
from domainbed_sharp.algorithms.interface import (
    Minibatches,
    StepRule,
    before_step,
    inputs_and_labels,
    stepped_parameters,
)
from domainbed_sharp.algorithms.soundness import update_owner
from domainbed_sharp.measures import last_layer
from domainbed_sharp.measures.head import HeadPass, HeadTap, NoHead
from domainbed_sharp.state.isolation import forked_generators, preserved_buffers


class _AddToLoss(torch.autograd.Function):
    """Passes the logits on. A backward pass through them also differentiates the penalty."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, penalty: Tensor) -> Tensor:
        return logits.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, Tensor]:
        return grads[0], grads[0].new_ones(())


class FAM(StepRule):
    """Adds λ·relative_flatness/m of the batch to the loss, m being the number of features."""

    search_space = (HParam("fam_lambda", 1.0, uniform(1e-3, 1, log=True)),)

    def __init__(self, hparams: Mapping[str, Any]) -> None:
        super().__init__(hparams)
        self._head: nn.Linear | None = None

    def update(self, base: Any, minibatches: Minibatches, unlabeled: Any) -> dict[str, float]:
        flatness: list[Tensor] = []

        def penalty(found: HeadPass) -> Tensor:
            curvature = last_layer.curvature_sum(found.features, found.logits, found.logits.dtype)
            value = last_layer.relative_flatness(found.head.weight, curvature / len(found.logits))
            flatness.append(value.detach())
            return self.hparams["fam_lambda"] * value / found.head.in_features

        def ride_along(head: Any, args: tuple, logits: Tensor) -> Tensor:
            return _AddToLoss.apply(logits, penalty(HeadPass(head, args[0], logits)))

        def add_own_pass(optimizer: torch.optim.Optimizer) -> None:
            params = stepped_parameters(optimizer)
            with torch.enable_grad():
                grads = torch.autograd.grad(penalty(_probe(base, minibatches)), params, allow_unused=True)
            for param, grad in zip(params, grads, strict=True):
                if grad is not None and param.grad is not None:
                    param.grad += grad

        if update_owner(type(base)) == "ERM":
            # ERM makes one pass over the whole batch, which the penalty can share.
            if self._head is None:
                with torch.no_grad():
                    self._head = _probe(base, minibatches).head
            with self._head.register_forward_hook(ride_along):
                logged = base.update(minibatches, unlabeled)
        else:
            with before_step(add_own_pass):
                logged = base.update(minibatches, unlabeled)
        return {**logged, "fam_flatness": flatness[-1].item()}


def _probe(base: Any, minibatches: Minibatches) -> HeadPass:
    """A pass in training mode that moves neither BatchNorm's buffers nor the generators."""
    with forked_generators(), preserved_buffers(base):
        _, found = HeadTap(base)(partial(base.predict, inputs_and_labels(minibatches)[0]))
    if isinstance(found, NoHead):
        raise found
    return found
