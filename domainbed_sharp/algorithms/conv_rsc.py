"""Representation Self-Challenging (Huang et al., 2020) on convolutional maps, as its authors run it."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_sharp.algorithms.hparams import HParam, uniform
from domainbed_sharp.algorithms.interface import Minibatches, inputs_and_labels
from domainbed_sharp.errors import UserError
from domainbed_sharp.state.isolation import forked_generators, preserved_buffers, preserved_modes

SMALL_CNN = 8  # convolutions at most; in a larger network the last two need not be its stages


class ConvRSC:
    """Mutes the cells or channels of a convolutional map that most support the true class (Huang et al., 2020).

    Mixed into a catalogue's ERM. The mask stays only on the examples whose true-class probability it lowers
    most, and the masked map is not rescaled.
    """

    search_space = (
        HParam("rsc_layers", "conv5", allowed=("conv4", "conv5", "conv4+conv5")),
        HParam("rsc_f_drop_factor", 1 / 3, uniform(0, 0.5), high=1),
        HParam("rsc_b_drop_factor", 1 / 3, uniform(0, 0.5), high=1),
    )

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        stages(self.featurizer, self.hparams["rsc_layers"])

    def update(self: Any, minibatches: Minibatches, unlabeled: Any = None) -> dict[str, float]:
        x, y = inputs_and_labels(minibatches)
        layers = stages(self.featurizer, self.hparams["rsc_layers"])
        spatial = bool(torch.rand(()) < 0.5)

        maps: list[Tensor] = []
        with _probing(self, layers[0]), _editing(layers, [partial(_tap, maps)] * len(layers)):
            unmasked = self.predict(x)
            grads = torch.autograd.grad(unmasked.gather(1, y[:, None]).sum(), maps)
        share = self.hparams["rsc_f_drop_factor"]
        masks = [top_mask(z.detach(), g, spatial, share) for z, g in zip(maps, grads, strict=True)]
        with torch.no_grad(), _probing(self, layers[0]), _editing(layers, [mask.mul for mask in masks]):
            muted = self.predict(x)

        losses, muted_losses = (F.cross_entropy(z.detach(), y, reduction="none") for z in (unmasked, muted))
        chosen = challenged((-losses).exp() - (-muted_losses).exp(), self.hparams["rsc_b_drop_factor"])
        with _editing(layers, [torch.where(chosen[:, None, None, None], mask, 1).mul for mask in masks]):
            loss = F.cross_entropy(self.predict(x), y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

        h, muted_h = losses.mean().item(), torch.where(chosen, muted_losses, losses).mean().item()
        return {"loss": loss.item(), "rsc_Gamma": abs(muted_h - h), "rsc_gamma": muted_h / max(h, 1e-12)}


def stages(featurizer: nn.Module, rsc_layers: str) -> list[nn.Module]:
    """conv4 and conv5: a ResNet's last two stages, or a small CNN's last two convolutions."""
    found = [m for name, m in featurizer.named_modules() if re.fullmatch(r"(.*\.)?layer\d", name)]
    convolutions: list[nn.Module] = [m for m in featurizer.modules() if isinstance(m, nn.Conv2d)]
    # The few convolutions of a transformer are its stem, and not its last stages.
    attends = any("Attention" in type(module).__name__ for module in featurizer.modules())
    if len(convolutions) < 2 or (len(found) < 2 and (attends or len(convolutions) > SMALL_CNN)):
        raise UserError(
            f"ConvRSC masks the convolutional maps of a ResNet or a small CNN, and this backbone has "
            f"{len(convolutions) or 'no'} convolutions{' before its attention' * attends}. "
            'Use the backbone "cnn" or "timm:resnet18", or '
            "DomainBed's RSC, which masks the feature vector."
        )
    conv4, conv5 = (found if len(found) >= 2 else convolutions)[-2:]
    return [{"conv4": conv4, "conv5": conv5}[name] for name in rsc_layers.split("+")]


def top_mask(maps: Tensor, grads: Tensor, spatial: bool, share: float) -> Tensor:
    """Zeros on each example's top `share` of positions (by Σ_c a_c Z_c) or channels (by a_c), ones elsewhere.

    a_c is channel c's mean gradient of the true class's logit.
    """
    weights = grads.mean((2, 3), keepdim=True)
    scores = (weights * maps).sum(1, keepdim=True) if spatial else weights
    flat = scores.flatten(1)
    top = flat.topk(math.ceil(share * flat.shape[1] - 1e-9), dim=1).indices
    return torch.ones_like(flat).scatter_(1, top, 0).view_as(scores)


def challenged(falls: Tensor, share: float) -> Tensor:
    """Which examples keep their mask: the `share` whose probability falls most, where it falls at all."""
    top = falls.topk(round(share * len(falls))).indices
    return torch.zeros_like(falls, dtype=torch.bool).index_fill_(0, top, True) & (falls > 0)


def _tap(maps: list[Tensor], output: Tensor) -> Tensor:
    maps.append(output if maps else output.detach().requires_grad_())
    return maps[-1].clone()  # the next layer may work in place


@contextmanager
def _editing(layers: list[nn.Module], edits: list[Any]) -> Iterator[None]:
    def hook(edit: Callable[[Tensor], Tensor], module: Any, args: Any, output: Tensor) -> Tensor:
        return edit(output)

    with ExitStack() as stack:
        for layer, edit in zip(layers, edits, strict=True):
            stack.enter_context(layer.register_forward_hook(partial(hook, edit)))
        yield


@contextmanager
def _probing(model: nn.Module, first: nn.Module) -> Iterator[None]:
    """Training mode up to the first masked map, so that it is the map that training will see.

    Evaluation mode after it, so that examples do not affect each other and dropout adds no noise.
    """

    def switch(*_: Any) -> None:
        for module in model.modules():
            module.training = False

    with (
        forked_generators(),
        preserved_modes(model),
        preserved_buffers(model),
        first.register_forward_hook(switch),
    ):
        yield
