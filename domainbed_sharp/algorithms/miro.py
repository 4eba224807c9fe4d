"""Mutual information regularisation with an oracle (Cha et al., 2022)."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_sharp.algorithms.hparams import HParam
from domainbed_sharp.algorithms.interface import Minibatches, inputs_and_labels
from domainbed_sharp.errors import UserError
from domainbed_sharp.networks.tuning import is_attention

FIRST_VARIANCE, LEAST_VARIANCE = 0.1, 1e-5
VARIANCE_SPEEDUP = 10  # of the learning rate


@dataclass
class _Oracle:
    """No module, so it stays out of the state dict. The first update fills it, so a loaded model has no copy."""

    featurizer: Any = None
    spreads: list[nn.Parameter] = field(default_factory=list)  # b, for each layer


class MIRO:
    """Keeps the features of several layers close to those of the initial network (Cha et al., 2022).

    Mixed into a catalogue's ERM. With a layer's output f, the initial network's f⁰ and a learnt variance
    v = softplus(b) + 1e-5 for each channel, the loss is CE + λ·Σ mean[(f − f⁰)²/v + ln v]/2.
    """

    search_space = (HParam("miro_lambda", 0.1, (0.001, 0.01, 0.1, 1.0), by_dataset={"PACS": 0.01, "VLCS": 0.01}),)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        watched_layers(self.featurizer)
        self._oracle = _Oracle()

    def update(self: Any, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        x, y = inputs_and_labels(minibatches)
        oracle = self._oracle
        if oracle.featurizer is None:
            oracle.featurizer = copy.deepcopy(self.featurizer).requires_grad_(False)
            oracle.featurizer.eval()
        with _outputs(self.featurizer) as live:
            loss = F.cross_entropy(self.predict(x), y)
        half = any(output.dtype == torch.bfloat16 for output in live)
        with (
            _outputs(oracle.featurizer) as frozen,
            torch.no_grad(),
            torch.autocast(x.device.type, torch.bfloat16, half),
        ):
            oracle.featurizer(x)
        if not oracle.spreads:
            start = math.log(math.expm1(FIRST_VARIANCE - LEAST_VARIANCE))
            oracle.spreads = [nn.Parameter(torch.full(f.shape[-1:], start, device=x.device)) for f in live]
        if not any(each is oracle.spreads[0] for each in self.optimizer.param_groups[-1]["params"]):  # also once undone
            rate = VARIANCE_SPEEDUP * self.optimizer.param_groups[0]["lr"]
            self.optimizer.add_param_group({"params": oracle.spreads, "lr": rate})
        penalty = torch.stack([_penalty(*layer) for layer in zip(live, frozen, oracle.spreads, strict=True)]).sum()
        loss = loss + self.hparams["miro_lambda"] * penalty
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item(), "miro_penalty": penalty.item()}


def _penalty(live: Tensor, frozen: Tensor, spread: Tensor) -> Tensor:
    variance = F.softplus(spread) + LEAST_VARIANCE
    squares = (live.float() - frozen).square().mean(list(range(live.ndim - 1)))
    return (squares / variance + variance.log()).mean() / 2


def watched_layers(featurizer: nn.Module) -> list[tuple[nn.Module, int]]:
    """The stem, then a ResNet's stages or four evenly spaced blocks of a transformer, each with its axis of channels.

    A layer that only frozen weights lead to cannot move, and is left out.
    """
    frozen = getattr(featurizer, "frozen", None)
    still = (
        {featurizer.get_submodule(f"network.{name}".rstrip(".")) for name in frozen.modules}
        if frozen and frozen.prefix
        else ()
    )
    return [(layer, axis) for layer, axis in _layers(featurizer) if layer not in still]


def _layers(featurizer: nn.Module) -> list[tuple[nn.Module, int]]:
    for module in featurizer.modules():
        children = list(module.named_children())
        stages = [index for index, (name, _) in enumerate(children) if re.fullmatch(r"layer\d", name)]
        if len(stages) > 1 and stages[0]:
            return [(children[index][1], 1) for index in (stages[0] - 1, *stages)]
    blocks = [m for m in featurizer.modules() if not is_attention(m) and any(map(is_attention, m.children()))]
    if not blocks:
        raise UserError(
            "MIRO keeps the stages of a pretrained ResNet, or the blocks of a transformer, close to their start, and "
            'this network has neither. Use a backbone such as "timm:resnet18.a1_in1k".'
        )
    ends = {math.ceil(len(blocks) * quarter / 4) for quarter in range(1, 5)}
    stems = [(module, 1) for module in featurizer.modules() if isinstance(module, nn.Conv2d)][:1]
    return stems + [(blocks[end - 1], -1) for end in sorted(ends)]


@contextmanager
def _outputs(featurizer: nn.Module) -> Iterator[list[Tensor]]:
    """The outputs of the watched layers while the block runs, with the channels last."""
    found: list[Tensor] = []

    def keep(axis: int, module: nn.Module, args: Any, output: Any) -> None:
        found.append((output if isinstance(output, Tensor) else output[0]).movedim(axis, -1))

    with ExitStack() as stack:
        for layer, axis in watched_layers(featurizer):
            stack.enter_context(layer.register_forward_hook(partial(keep, axis)))
        yield found
