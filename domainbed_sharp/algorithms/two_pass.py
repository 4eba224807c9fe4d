"""Step rules that take a second gradient at perturbed weights, on top of any base's own `update()`."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from domainbed_sharp.algorithms.interface import (
    AddToLoss,
    Minibatches,
    StepRule,
    before_step,
    frozen_or,
    inputs_and_labels,
    stepped_parameters,
)
from domainbed_sharp.errors import UserError
from domainbed_sharp.state.isolation import Generators, assign_weights
from domainbed_sharp.state.patching import patched
from domainbed_sharp.state.reachable import Reachable, Tensors, undone


class _Interrupt(BaseException):
    """Ends the first `update()` at its optimiser step. A base's `except Exception` does not catch it."""


class _FirstPass(NamedTuple):
    params: list[Tensor]  # those that it would have stepped
    weights: list[Tensor]
    grads: list[Tensor]
    others: Tensors  # every further tensor of the base, as that pass left it
    generators: Generators | None  # as it left them, if it made or replaced any object

    def restore(self, base: nn.Module) -> None:
        assign_weights(self.params, self.weights)
        self.others.restore(Reachable(base, frozen_or(base, self.params)).tensors if self.generators else None)
        if self.generators:  # an iterator that drew on them has only repeated its item in the second pass
            self.generators.restore()


class TwoPassRule(StepRule):
    """With the gradient g at w and g′ at w + ε on the same batch, the optimiser receives a direction d at w.

    Both passes start from the same state and generators, so they share dropout masks and Mixup's draws.
    Buffers and other tensors keep the values that the unperturbed pass left. The logged loss is the perturbed pass's.
    """

    _stepped: Sequence[Tensor] = ()  # by the last update

    @abstractmethod
    def perturbation(self, weights: dict[str, Tensor], grads: list[Tensor]) -> Sequence[Tensor]:
        """ε, a tensor for each of the named weights. Do not change the arguments."""

    def direction(self, grads: list[Tensor], perturbed_grads: list[Tensor]) -> Sequence[Tensor]:
        """The direction d that the optimiser receives. The default is g′."""
        return perturbed_grads

    def domain_term(self, losses: Tensor) -> Tensor:
        """A term for the first pass's loss, and so for g, from each domain's mean cross-entropy at w."""
        return losses.new_zeros(())

    def update(self, base: Any, minibatches: Minibatches, *args: Any, **kwargs: Any) -> dict[str, float]:
        def update_on_copies() -> None:  # since a base may change its batches in place
            given = (minibatches, *args), kwargs
            copies, named = given if self.wraps_erm else tree_map_only(Tensor, torch.clone, given)
            base.update(*copies, **named)

        first = self._first_pass_with_term(base, minibatches, update_on_copies)
        params, grads = first.params, first.grads
        names = {param: name for name, param in base.named_parameters()}
        skipped: list[bool] = []

        def redirect(optimizer: torch.optim.Optimizer) -> None:
            if skipped:
                raise UserError(not_one_step(type(base).__name__, "several"))
            first.restore(base)
            second = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
            skipped.append(not norm(second).isfinite())
            # A weight that this very update makes exists only now, and so keeps its own gradient.
            for param in (param for param in stepped_parameters(optimizer) if param in names):
                param.grad = None
            with torch.no_grad():
                for param, grad in zip(params, grads if skipped[0] else self.direction(grads, second), strict=True):
                    param.grad = grad

        try:
            if params:
                pairs = enumerate(zip(params, first.weights, strict=True))
                named = {names.get(param, f"unnamed{index}"): weight for index, (param, weight) in pairs}
                with torch.no_grad():
                    torch._foreach_add_(params, list(self.perturbation(named, grads)))
            with before_step(redirect):
                logged = base.update(minibatches, *args, **kwargs)
        finally:
            if not skipped:
                first.restore(base)
        if not skipped:
            raise UserError(not_one_step(type(base).__name__, "no"))
        return {**logged, "plain_step": float(skipped[0])}

    def _first_pass_with_term(self, base: Any, minibatches: Minibatches, update: Callable[[], Any]) -> _FirstPass:
        if type(self).domain_term is TwoPassRule.domain_term:
            return self._first_pass(base, update)
        predict = base.predict

        def term(logits: Tensor) -> Tensor:
            parts = zip(logits.split([len(y) for _, y in minibatches]), minibatches, strict=True)
            return self.domain_term(torch.stack([F.cross_entropy(part, y) for part, (_, y) in parts]))

        def with_term(x: Tensor) -> Tensor:
            return AddToLoss.apply(logits := predict(x), term(logits))

        with patched(base, "predict", with_term) if self.wraps_erm else nullcontext():
            first = self._first_pass(base, update)
        if first.params and not self.wraps_erm:
            with undone(base, frozen_or(base, first.params)):
                if (value := term(predict(inputs_and_labels(minibatches)[0]))).requires_grad:
                    more = torch.autograd.grad(value, first.params, materialize_grads=True)
                    torch._foreach_add_(first.grads, more)
        return first

    def _first_pass(self, base: Any, update: Callable[[], Any]) -> _FirstPass:
        """Run `update()` as far as its step, take its gradients and tensors, and undo everything."""
        params: list[Tensor] = []

        def interrupt(optimizer: torch.optim.Optimizer) -> None:
            params.extend(stepped_parameters(optimizer))
            raise _Interrupt

        with undone(base, frozen_or(base, self._stepped)) as before, before_step(interrupt):
            try:
                update()
                raise UserError(not_one_step(type(base).__name__, "no"))
            except _Interrupt:
                grads: list[Any] = [param.grad for param in params]
                changed, stepped = before.has_other_objects(), set(params)
                reached = Reachable(base, frozen_or(base, params)) if changed else before
                others = Tensors([tensor for tensor in reached.tensors if tensor not in stepped])
                weights = [param.detach().clone() for param in params]
                first = _FirstPass(params, weights, grads, others, Generators() if changed else None)
        for param in params:
            param.grad = None
        self._stepped = params
        return first


def not_one_step(base: str, count: str) -> str:
    return (
        f"A step rule needs a base whose update() takes exactly one optimiser step, and {base} takes {count}. "
        "An averager (SWA, SWAD) works with any base."
    )


def norm(tensors: Sequence[Tensor]) -> Tensor:
    """The Euclidean norm over all the tensors."""
    if not tensors:
        return torch.zeros(())
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(tensors))))


def divided(numerator: Tensor | float, denominator: Tensor) -> Tensor:
    """The quotient, or 0 where a zero gradient leaves it undefined."""
    return torch.where(denominator > 0, numerator / denominator, 0)
