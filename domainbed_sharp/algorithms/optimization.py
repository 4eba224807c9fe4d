"""`optimizer`, `schedule`, `warmup_steps` and `text_margin`, for algorithms that know nothing of them."""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

from domainbed_sharp.algorithms.hparams import HParam
from domainbed_sharp.algorithms.interface import before_step
from domainbed_sharp.errors import UserError
from domainbed_sharp.networks.heads import TextHead
from domainbed_sharp.state.patching import patched

HPARAMS = (
    HParam("optimizer", None, allowed=("adam", "adamw", "sgd")),
    HParam("schedule", None, allowed=("constant", "cosine")),
    HParam("warmup_steps", 0),
    HParam("text_margin", 0.0),
)
SGD_MOMENTUM = 0.9
_CLASSES: dict[str, Any] = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


def _make(kind: str, replaced: type, made: list[str], *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
    """Build it with the parameters, the learning rate and the weight decay that the algorithm gave to its own."""
    made.append(kind)
    given = inspect.signature(replaced).bind(*args, **kwargs)
    if replaced is _CLASSES[kind] and kind != "adamw":
        return replaced(*args, **kwargs)
    options: dict[str, Any] = {
        name: given.arguments[name] for name in ("lr", "weight_decay", "betas", "eps") if name in given.arguments
    }
    if kind == "sgd":
        options = {name: options[name] for name in ("lr", "weight_decay") if name in options} | {
            "momentum": SGD_MOMENTUM
        }
    params = list(given.arguments["params"])
    groups = [
        group | {"params": list(group["params"])}
        for group in (params if isinstance(params[0], dict) else [{"params": params}])
    ]
    if kind == "adamw":
        decayed = [group | {"params": [p for p in group["params"] if p.ndim > 1]} for group in groups]
        spared = [
            group | {"params": [p for p in group["params"] if p.ndim <= 1], "weight_decay": 0.0} for group in groups
        ]
        groups = decayed + spared
    return _CLASSES[kind](groups, **{"weight_decay": 0.0} | options)


@contextmanager
def chosen_optimizer(kind: str | None, namespace: Any, also_sgd: bool) -> Iterator[list[str]]:
    """Within the block, code that builds Adam or AdamW gets this one. `namespace` may have imported those by name.

    It yields a list that grows with each. Constructors are replaced, since IRM and others build theirs again.
    """
    made: list[str] = []
    replaced = [cls for name, cls in _CLASSES.items() if also_sgd or name != "sgd"]
    with ExitStack() as stack:
        for owner in (torch.optim, namespace) if kind else ():
            for name, cls in [item for item in vars(owner).items() if any(item[1] is each for each in replaced)]:
                stack.enter_context(patched(owner, name, partial(_make, str(kind), cls, made)))
        yield made


def rate_factor(step: int, n_steps: int, schedule: str | None, warmup: int) -> float:
    """
    >>> [round(rate_factor(step, 6, "cosine", 2), 2) for step in range(6)]
    [0.5, 1.0, 1.0, 0.85, 0.5, 0.15]
    """
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (n_steps - warmup))) / 2 if schedule == "cosine" else 1.0


@contextmanager
def scaled_rates(factor: float) -> Iterator[None]:
    """Every optimiser steps at this multiple of its rate, and keeps none of it.

    So the schedule has no state: it follows the run's step through new optimisers, two passes and a resume.
    """
    scaled: dict[int, tuple[dict[str, Any], Any]] = {}

    def scale(optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            group["lr"] = factor * scaled.setdefault(id(group), (group, group["lr"]))[1]

    def restore(*_: Any) -> None:
        while scaled:
            group, group["lr"] = scaled.popitem()[1]

    try:
        with before_step(scale), register_optimizer_step_post_hook(restore):
            yield
    finally:
        restore()


@contextmanager
def with_margin(margin: float, base: nn.Module) -> Iterator[list[bool]]:
    """In each cross-entropy, a wrong class gains `margin` times the distance of its text from the true one's."""
    gains = margin * next(module for module in base.modules() if isinstance(module, TextHead)).distances()
    plain, used = F.cross_entropy, list[bool]()

    def cross_entropy(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if input.ndim == 2 and input.shape[1] == len(gains):
            used.append(True)
            input = input + (target @ gains if target.is_floating_point() else gains[target])
        with patched(F, "cross_entropy", plain):  # which calls itself by that name under a TorchFunctionMode
            return plain(input, target, *args, **kwargs)

    with patched(F, "cross_entropy", cross_entropy):
        yield used


def acts_at_each_step(hparams: Mapping[str, Any]) -> bool:
    return hparams.get("schedule") == "cosine" or bool(hparams.get("warmup_steps") or hparams.get("text_margin"))


@contextmanager
def at_step(step: int, n_steps: int, hparams: Mapping[str, Any], base: nn.Module) -> Iterator[None]:
    """The block in which the base takes this step."""
    factor = rate_factor(step, n_steps, hparams.get("schedule"), hparams.get("warmup_steps") or 0)
    with ExitStack() as stack:
        if factor != 1:
            stack.enter_context(scaled_rates(factor))
        used = stack.enter_context(with_margin(hparams["text_margin"], base)) if hparams.get("text_margin") else [True]
        yield
    if not (used or step):
        raise UserError(
            f"text_margin acts through torch's cross_entropy, which {type(base).__name__} does not call on its logits. "
            "Leave it out."
        )
