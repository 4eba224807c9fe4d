"""Ways to use a model without leaving a trace on its training."""

import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_sharp.state.patching import patched


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Generators:
    """A copy of the states of the Python, numpy and torch generators."""

    def __init__(self) -> None:
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._cuda:
            # A resumed run may see fewer GPUs than it did.
            torch.cuda.set_rng_state_all(self._cuda[: torch.cuda.device_count()])
        if self._mps is not None:
            torch.mps.set_rng_state(self._mps)


@contextmanager
def forked_generators(seed: int | None = None) -> Iterator[None]:
    """Put the Python, numpy and torch generators back as they were when the block ends."""
    before = Generators()
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            # Not torch.manual_seed: that would also reseed a GPU that is first used later.
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed_all(seed)
        yield
    finally:
        before.restore()


def uncompiled() -> AbstractContextManager[Any]:
    """Run compiled networks as they are written. A compiled graph ignores hooks, and has no second derivative."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def without_autocast() -> Iterator[None]:
    """Turn off autocast, also the model's own, since small changes of the weights are lost in half precision."""
    with (
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False) if torch.cuda.is_initialized() else nullcontext(),
        patched(torch.autocast, "__enter__", lambda self: self),
        patched(torch.autocast, "__exit__", lambda *_: False),
    ):
        yield


@contextmanager
def preserved_modes(model: nn.Module) -> Iterator[None]:
    """Restore each module's own mode: `train()` would thaw a frozen BatchNorm."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with preserved_modes(model):
        model.eval()
        yield


class Buffers:
    """A copy of a model's buffers. It goes by name, since an algorithm may rebind one."""

    def __init__(self, model: nn.Module) -> None:
        self._saved: list[tuple[nn.Module, str, Tensor]] = [
            (module, name, buffer.detach().clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def restore(self) -> None:
        for module, name, value in self._saved:
            assign_buffer(module, name, value)


def assign_buffer(module: nn.Module, name: str, value: Tensor) -> None:
    current = getattr(module, name, None)
    if isinstance(current, Tensor) and current.shape == value.shape:
        # Through `data`, so that a graph which saved the buffer can still be differentiated.
        current.data.copy_(value)
    else:
        module.register_buffer(name, value.detach().clone())


@contextmanager
def preserved_buffers(model: nn.Module) -> Iterator[None]:
    saved = Buffers(model)
    try:
        yield
    finally:
        saved.restore()


@contextmanager
def preserved_weights(weights: list[Any]) -> Iterator[list[Tensor]]:
    """Yield a copy of `weights`, and restore them from it when the block ends."""
    saved = [weight.detach().clone() for weight in weights]
    try:
        yield saved
    finally:
        assign_weights(weights, saved)


@torch.no_grad()
def assign_weights(weights: list[Any], values: list[Tensor]) -> None:
    for weight, value in zip(weights, values, strict=True):
        weight.copy_(value)
