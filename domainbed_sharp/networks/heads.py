"""Heads that do not start at random: from the names of the classes, or the network's own."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_sharp.errors import UserError
from domainbed_sharp.networks.source import tensor_of
from domainbed_sharp.state.isolation import forked_generators

ROUNDING = 1e-5  # by which the embeddings of one text may differ between batches


class TextHead(nn.Linear):
    """A head without bias for features of length 1. Its rows start as the classes' embeddings times the logit scale."""

    start: Tensor

    def __init__(self, rows: Tensor, fixed: bool) -> None:
        with forked_generators():
            super().__init__(rows.shape[1], len(rows), bias=False)
        del self.weight
        if fixed:
            self.register_buffer("weight", rows.clone())
        else:
            self.weight = nn.Parameter(rows.clone())
        self.register_buffer("start", rows.clone(), persistent=False)
        self.anchor = nn.Parameter(torch.zeros(0)) if fixed else None  # since an optimiser refuses an empty list

    def forward(self, features: Tensor) -> Tensor:
        logits = super().forward(features)
        return logits if self.anchor is None else logits + self.anchor.sum()

    def distances(self) -> Tensor:
        """The distances between the classes' embeddings: 1 − their cosine, in units of logits."""
        unit = F.normalize(self.start, dim=1)
        return self.start[0].norm() * (1 - unit @ unit.T)


@contextmanager
def centred(model: nn.Module) -> Iterator[None]:
    """Within the block, a text head that trains lacks the mean of its rows, on which no prediction depends.

    CLIP's embeddings of the classes are nearly parallel, so that mean is most of each row. A perturbation in proportion
    to the weights would otherwise measure little else.
    """
    held = {m.weight: m.weight.data for m in model.modules() if isinstance(m, TextHead) and m.weight.requires_grad}
    try:
        for weight, rows in held.items():
            weight.data = rows - rows.mean(0)
        yield
    finally:
        for weight, rows in held.items():
            weight.data = rows


def check_named(classes: Sequence[str]) -> None:
    numbered = all(name.strip().isdecimal() for name in classes)
    if codes := [name for name in classes if numbered or re.fullmatch(r"n\d{8}", name)]:  # the latter are WordNet's
        raise UserError(
            f"A text head embeds the names of the classes, and these have only numbers ({codes[0]} and so "
            'on). Name the class folders, as in 0_zero. A model that you train can use the head "random" instead.'
        )
    read: dict[str, str] = {}
    for name in classes:
        if (first := read.setdefault(" ".join(name.lower().replace("_", " ").split()), name)) != name:
            raise _alike(first, name)


def _alike(first: str, second: str) -> UserError:
    return UserError(
        f"A text head cannot tell the classes {first!r} and {second!r} apart, since CLIP reads them alike. Give "
        "them names that differ in their first words."
    )


def class_embeddings(
    embed: Callable[[Sequence[str]], Tensor], classes: Sequence[str], prompts: Sequence[str]
) -> Tensor:
    """Each class's mean over the prompts, with length 1."""
    texts = [prompt.replace("{}", name.replace("_", " ")) for name in classes for prompt in prompts]
    embedded = embed(texts).view(len(classes), len(prompts), -1)
    for prompt, rows in zip(prompts, embedded.unbind(1), strict=True):
        alike = (torch.cdist(rows.double(), rows.double()) < ROUNDING).triu(1).nonzero().tolist()
        if alike and len(alike) == math.comb(len(classes), 2):
            raise UserError(
                f"The prompt {prompt[:40]!r}… is so long that CLIP cuts it off before the class. Shorten it."
            )
        if alike:
            raise _alike(*(classes[index] for index in alike[0]))
    return F.normalize(embedded.mean(1), dim=1)


@torch.no_grad()
def split_off_head(network: nn.Module, input_shape: Sequence[int]) -> nn.Module:
    """Take a classifier's last linear layer out of it. If its logits are not that layer's output, it stays whole."""
    x = torch.randn(2, *input_shape, generator=torch.Generator().manual_seed(0))
    called: list[str] = []
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Linear) and name}
    hooks = [layer.register_forward_hook(lambda *_, name=name: called.append(name)) for name, layer in layers.items()]
    logits = tensor_of(network.eval()(x))
    for hook in hooks:
        hook.remove()
    if not called:
        return nn.Identity()
    head, (owner, _, name) = layers[called[-1]], called[-1].rpartition(".")
    setattr(network.get_submodule(owner), name, nn.Identity())
    try:
        if (again := head(tensor_of(network(x)))).shape == logits.shape and torch.allclose(again, logits, 1e-4, 1e-5):
            return head
    except RuntimeError:
        pass
    setattr(network.get_submodule(owner), name, head)
    return nn.Identity()


def head_among(tensors: dict[str, Tensor], width: int, n_classes: int) -> nn.Module:
    """The classifier in what is left of a weights file, for a network that is built without one."""
    found = {
        name: value for name, value in tensors.items() if name.endswith("weight") and value.shape == (n_classes, width)
    }
    if not found or not all(value.equal(next(iter(found.values()))) for value in found.values()):
        raise UserError(
            f'The head "own" needs a network with one classifier for {n_classes} classes. Give a timm: or python: '
            "backbone that has one, or `weights` that hold one."
        )
    name, weight = next(iter(found.items()))
    bias = tensors.get(name.removesuffix("weight") + "bias")
    head = nn.Linear(width, n_classes, bias is not None)
    head.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return head
