"""A transformer's last block for the class token alone, where the network reads no other.

With the token's query q, a head's scores are (W_kᵀq)·x_j up to a constant, and its output is W_v(Σ a_j x_j) + b_v.
So no other token is ever multiplied by a matrix of weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# By library, the block's two norms, its attention's last layer, and what follows each of its two branches.
_LAYOUTS = {
    "open_clip.transformer.ResidualAttentionBlock": ("ln_1", "ln_2", "out_proj", ["ls_1"], ["ls_2"]),
    "timm.models.vision_transformer.Block": ("norm1", "norm2", "proj", ["ls1", "drop_path1"], ["ls2", "drop_path2"]),
}


def class_token_forward(block: Any) -> Callable[..., Tensor] | None:
    """A forward pass for the class token alone, or None for a block that is not known to be of the usual kind."""
    layout = _LAYOUTS.get(f"{type(block).__module__}.{type(block).__name__}")
    if layout is None or any(isinstance(part, nn.Dropout) and part.p for part in block.modules()):
        return None
    # Any further weight, such as a norm on the queries, would be left out.
    names = {name for name, _ in block.attn.named_parameters() if not name.startswith(f"{layout[2]}.")}
    usual = names in ({"in_proj_weight", "in_proj_bias"}, {"qkv.weight", "qkv.bias"})
    return partial(_forward, block, *layout) if usual and not getattr(block.attn, "dropout", 0) else None


def _forward(
    block: Any,
    norm1: str,
    norm2: str,
    projection: str,
    after1: list[str],
    after2: list[str],
    x: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    attention = block.attn
    fused = (
        (attention.qkv.weight, attention.qkv.bias)
        if hasattr(attention, "qkv")
        else (attention.in_proj_weight, attention.in_proj_bias)
    )
    (w_q, w_k, w_v), (b_q, _, b_v) = fused[0].unflatten(0, (3, attention.num_heads, -1)), fused[1].chunk(3)
    tokens = getattr(block, norm1)(x)
    query = F.linear(tokens[:, 0], w_q.flatten(0, 1), b_q).unflatten(1, w_q.shape[:2]) * w_q.shape[1] ** -0.5
    scores = torch.einsum("nhk,hkd->nhd", query, w_k) @ tokens.transpose(1, 2)
    values = torch.einsum("nhd,hkd->nhk", scores.softmax(2) @ tokens, w_v).flatten(1) + b_v
    x = x[:, :1] + _through(block, after1, getattr(attention, projection)(values[:, None]))
    return x + _through(block, after2, block.mlp(getattr(block, norm2)(x)))


def _through(block: nn.Module, names: list[str], x: Tensor) -> Tensor:
    for name in names:
        x = getattr(block, name)(x)
    return x
