"""Unbiased draws of the traces of the Gauss-Newton matrix G = mean[Jᵀ(diag p − ppᵀ)J], from one backward pass.

diag p − ppᵀ = ½ Σ_cd p_c p_d (e_c − e_d)(e_c − e_d)ᵀ. So for two different classes that are drawn from p, an example's
trace is the mean of ‖∇(z_c − z_d)‖² times half its doubt, 1 − ‖p‖². The doubts differ by orders of magnitude, and are
known exactly. The gradients differ little, so a few examples that are drawn in proportion to their doubt are enough.
A pair is as likely as its reverse, so in a batch's squared gradient the products of two examples average to zero.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from domainbed_sharp.measures.readout import complements

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_STAGE = re.compile(r"(?<![^.])((?:layer|stage|denseblock)\d+|(?:blocks|resblocks|stages|layers|layer)\.\d+)\.")


class GaussNewton:
    """G in `weights`, on which `model` depends. `x` is a batch of `size` examples, and later batches have another size.

    The gradient of a linear layer that gets one row for each example is δaᵀ, so such a *flat* weight gives each
    example's own trace without its gradient being formed. That needs examples that are `separable` from their batch.
    """

    def __init__(self, model: nn.Module, weights: dict[str, nn.Parameter], x: Any, size: int, separable: bool) -> None:
        with _Uses(weights.values(), size) as uses:
            n_classes = model(x).shape[1]
        order = {weight: index for index, weight in enumerate(uses.counts)}
        names = sorted(weights, key=lambda name: order.get(weights[name], len(order)))
        head = uses.last[1] if uses.last[0] in (n_classes, 1) else set()
        blocks = _blocks({name: weights[name] for name in names}, head)
        self.blocks = list(dict.fromkeys(blocks))
        self._model, self._weights = model, [weights[name] for name in names]
        self._in_block = np.array(blocks) == np.array(self.blocks)[:, None]
        self._squares = {w: layer.rows.square() for w, layer in uses.flat().items()} if separable else {}
        largest = max(self._weights, key=lambda weight: weight.numel() * (weight not in self._squares))
        self._scratch = largest.new_empty(largest.numel())  # fresh memory for each product would take longer than it
        self.is_flat = len(self._squares) == len(weights)

    def draws(self, x: Any, scales: NDArray, temperature: float, rng: np.random.Generator) -> NDArray:
        """Σ_i scales_i·tr G_i, plain and weighted by w², by block: 2 × blocks × 1. Or × examples, if all is flat."""
        with _Uses(self._squares, len(scales)) as uses:
            logits = self._model(x)
        p = (logits.detach().cpu().double() / temperature).softmax(1).numpy()
        doubt = p * complements(p)
        rows, v = np.arange(len(p)), np.zeros(p.shape)
        first = (doubt / rng.exponential(size=p.shape)).argmax(1)
        p[rows, first] = 0
        v[rows, first] = size = np.sqrt(doubt.sum(1) * scales / 2) / temperature
        v[rows, (p / rng.exponential(size=p.shape)).argmax(1)] -= size

        flat = uses.flat()
        inputs: list[Any] = [flat[w].output if w in flat else w for w in self._weights]
        grads = torch.autograd.grad(logits, inputs, torch.from_numpy(v).to(logits), allow_unused=True)
        whole, parts = len(flat) < len(inputs), []
        for weight, grad in zip(self._weights, grads, strict=True):
            if grad is None:
                parts.append(weight.new_zeros(2, 1 if whole else len(p)))
            elif weight in flat:
                below, above = flat[weight].squares, grad.reshape(len(p), -1).square()
                each = torch.stack(
                    [below.sum(1) * above.sum(1), (F.linear(below, self._squares[weight]) * above).sum(1)]
                )
                parts.append(each.sum(1, keepdim=True) if whole else each)
            else:
                plain, room = grad.reshape(-1), self._scratch[: grad.numel()]
                fits = room.dtype == plain.dtype and len(room) == len(plain)
                weighted = torch.mul(plain, weight.detach().reshape(-1), out=room if fits else None)
                parts.append(torch.stack([plain @ plain, weighted @ weighted])[:, None])
        return self._in_block @ torch.stack(parts, 1).cpu().double().numpy()


class _Flat(NamedTuple):
    rows: Tensor  # the weight, with a row for each output
    squares: Tensor  # of its layer's input
    output: GradientEdge


class _Uses(TorchFunctionMode):
    """Sees how a forward pass on `size` examples reads `weights`, and in which order."""

    def __init__(self, weights: Iterable[Tensor], size: int) -> None:
        super().__init__()
        self._watched, self._size = set(map(id, weights)), size
        self._linear: dict[Tensor, _Flat] = {}
        self.counts: Counter[Tensor] = Counter()
        self.last: tuple[int, set[Tensor]] = 0, set()  # the width and the weights of the last linear layer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        given = tree_leaves((args, kwargs)) if kwargs or any(isinstance(a, (list, tuple)) for a in args) else args
        own = [each for each in given if id(each) in self._watched]
        if own and any(isinstance(each, Tensor) and each.requires_grad for each in tree_leaves(result)):
            self.counts.update(own)
        if len(args) < 2 or not (function is F.linear or (function in _PRODUCTS and args[1].ndim == 2)):
            return result
        x, self.last = args[0], (result.shape[-1], set(own))
        one_row_each = x.ndim > 1 and len(x) == self._size == x.numel() // x.shape[-1] and args[1].ndim == 2
        if not (own and result.requires_grad and one_row_each) or x is own[0]:
            return result
        below = x.detach().reshape(len(x), -1).to(result.dtype).square()
        for weight in own:
            rows = weight.detach().reshape(len(weight), -1) if function is F.linear else weight.detach().T
            squares = below if weight is args[1] else below.new_ones(len(x), 1)
            self._linear[weight] = _Flat(rows, squares, get_gradient_edge(result))
        return result.clone()  # which the network may change in place

    def flat(self) -> dict[Tensor, _Flat]:
        return {weight: layer for weight, layer in self._linear.items() if self.counts[weight] == 1}


def _blocks(weights: dict[str, nn.Parameter], head: set[Tensor]) -> list[str]:
    """Each weight's block: a ResNet's stage or a transformer's block, or else a layer with the norm that follows it."""
    stages = [found[1] if (found := _STAGE.search(name)) else None for name in weights]
    blocks: list[str] = []
    for index, (weight, stage) in enumerate(zip(weights.values(), stages, strict=True)):
        if weight in head or stage:
            blocks.append("head" if weight in head else str(stage))
        elif any(stages):
            blocks.append("final" if not any(stages[index:]) else blocks[-1] if blocks else "stem")
        else:
            blocks.append(blocks[-1] if blocks and weight.ndim < 2 else f"layer {len(set(blocks)) + 1}")
    return blocks
