"""Step rules that take a second gradient at perturbed weights, on top of any base's own `update()`."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from domainbed_sharp.algorithms.interface import Minibatches, StepRule, before_step, stepped_parameters
from domainbed_sharp.errors import UserError
from domainbed_sharp.state.isolation import Buffers, assign_weights, forked_generators


class _Interrupt(BaseException):
    """Ends the first `update()` at its optimiser step. A base's `except Exception` does not catch it."""


class TwoPassRule(StepRule):
    """With the gradient g at w and g′ at w + ε on the same batch, the optimiser receives a direction d at w.

    Both passes start from the same generators and buffers, so they share dropout masks and Mixup's draws.
    The buffers that remain are the unperturbed pass's. The logged loss is the perturbed pass's.
    """

    @abstractmethod
    def perturbation(self, weights: dict[str, Tensor], grads: list[Tensor]) -> Sequence[Tensor]:
        """ε, a tensor for each of the named weights. Do not change the arguments."""

    def direction(self, grads: list[Tensor], perturbed_grads: list[Tensor]) -> Sequence[Tensor]:
        """d. The default is g′."""
        return perturbed_grads

    def update(self, base: Any, minibatches: Minibatches, *args: Any, **kwargs: Any) -> dict[str, float]:
        update = partial(base.update, minibatches, *args, **kwargs)
        params, grads, first_buffers = _first_pass(base, update)
        names = {param: name for name, param in base.named_parameters()}
        weights = [param.detach().clone() for param in params]
        skipped: list[bool] = []

        def redirect(optimizer: torch.optim.Optimizer) -> None:
            if skipped:
                raise UserError(not_one_step(type(base).__name__, "several"))
            assign_weights(params, weights)
            first_buffers.restore()
            second = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
            skipped.append(not norm(second).isfinite())
            for param in stepped_parameters(optimizer):
                param.grad = None
            with torch.no_grad():
                for param, grad in zip(params, grads if skipped[0] else self.direction(grads, second), strict=True):
                    param.grad = grad

        try:
            if params:
                named = {names.get(p, f"unnamed{i}"): w for i, (p, w) in enumerate(zip(params, weights, strict=True))}
                with torch.no_grad():
                    torch._foreach_add_(params, list(self.perturbation(named, grads)))
            with before_step(redirect):
                logged = update()
        finally:
            if not skipped:
                assign_weights(params, weights)
                first_buffers.restore()
        if not skipped:
            raise UserError(not_one_step(type(base).__name__, "no"))
        return {**logged, "plain_step": float(skipped[0])}


def _first_pass(base: Any, update: Callable[[], Any]) -> tuple[list[Tensor], list[Tensor], Buffers]:
    """Run `update()` as far as its step, take its gradients and buffers, and undo everything else."""
    params: list[Tensor] = []

    def interrupt(optimizer: torch.optim.Optimizer) -> None:
        params.extend(stepped_parameters(optimizer))
        raise _Interrupt

    buffers = Buffers(base)
    # A fork's algorithm may count its steps in a plain attribute.
    attributes = dict(vars(base))
    tensors = [(v, v.clone()) for v in attributes.values() if isinstance(v, Tensor) and v.grad_fn is None]
    schedules = [(table, dict(table)) for table in _schedule_tables(attributes.values())]
    try:
        with forked_generators(), before_step(interrupt):
            update()
        raise UserError(not_one_step(type(base).__name__, "no"))
    except _Interrupt:
        first_buffers = Buffers(base)
    finally:
        buffers.restore()
        vars(base).update(attributes)
        for table, before in schedules:
            table.update(before)
        for tensor, value in tensors:
            tensor.data.copy_(value)
    grads: list[Any] = [param.grad for param in params]
    for param in params:
        param.grad = None
    return params, grads, first_buffers


def _schedule_tables(values: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Where the schedulers among `values` keep their step, and the optimisers their rates."""
    for value in values:
        if isinstance(value, torch.optim.Optimizer):
            yield from value.param_groups
        elif isinstance(value, (list, tuple)) and len(value) < 100:
            yield from _schedule_tables(value)
        elif hasattr(value, "step") and isinstance(getattr(value, "optimizer", None), torch.optim.Optimizer):
            yield vars(value)
            yield from _schedule_tables(vars(value).values())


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
