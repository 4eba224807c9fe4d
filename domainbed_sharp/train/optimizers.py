"""For --fast: torch's one-pass kernel for Adam. On a CPU its default takes a quarter of a small network's step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from domainbed_sharp.state.patching import patched


def fused_adam() -> AbstractContextManager[Any]:
    """The update stays the same up to rounding. The kernel is chosen at each step, after any hook has set gradients."""
    module = import_module("torch.optim.adam")
    return patched(module, "adam", partial(_step, module.adam))


def _step(original: Callable[..., None], *tensors: list[Tensor], **options: Any) -> None:
    unchosen = options.get("fused") is None and options.get("foreach") is None and not options.get("differentiable")
    if unchosen and all(map(_plain, chain(*tensors))):
        options["fused"] = True
    original(*tensors, **options)


def _plain(tensor: Tensor) -> bool:
    # The kernel walks raw memory, so it would pair the wrong elements of tensors that are laid out differently.
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
