"""A model's trained weights as its forward pass uses them, in float32.

Most are parameters. Others are computed from parameters, as LoRA's W + BA and the product under `weight_norm` are, and
it is the result that counts: a mean of factors is not the mean of their products. Whatever is frozen is left out.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from domainbed_sharp.networks.recomputing import without_reentrance
from domainbed_sharp.state.isolation import evaluating
from domainbed_sharp.state.patching import patched
from domainbed_sharp.state.weights import predicting_tensors

_HALF = (torch.float16, torch.bfloat16)


class Weight:
    """The attribute `key` of `module`, where that is a parameter. `sources` are the parameters that it comes from."""

    def __init__(self, module: Any, key: str, sources: list[Any]) -> None:
        self.module, self.key, self.sources = module, key, sources

    def read(self) -> Tensor:
        return self.sources[0]

    @torch.no_grad()
    def value(self) -> Tensor:
        return _widened(self.read().detach())

    def write(self, value: Tensor) -> None:
        self.sources[0].copy_(value)

    def exposed(self) -> AbstractContextManager[nn.Parameter]:
        return nullcontext(self.sources[0])


class _Normed(Weight):
    """A weight under the older `torch.nn.utils.weight_norm`, whose hook computes it before each call."""

    def __init__(self, module: Any, hook: WeightNorm) -> None:
        super().__init__(module, hook.name, [getattr(module, f"{hook.name}_{part}") for part in "gv"])
        self._hook = hook

    def read(self) -> Tensor:
        return self._hook.compute_weight(self.module)

    def write(self, value: Tensor) -> None:
        self.sources[0].copy_(torch.norm_except_dim(value, 2, self._hook.dim))
        self.sources[1].copy_(value)

    @contextmanager
    def exposed(self) -> Iterator[nn.Parameter]:
        weight = nn.Parameter(self.read().detach())
        with patched(self._hook, "compute_weight", lambda _: weight + 0), patched(self.module, self.key, weight + 0):
            yield weight


class _Dense(nn.Module):
    """Takes the place of a parametrisation. It holds the `rows` that train, and the others stay frozen."""

    def __init__(self, value: Tensor, chain: nn.Module, rows: Tensor | None) -> None:
        super().__init__()
        self.dense, self.replaced = nn.Parameter(value.detach().clone()), [chain]  # in a list, to be out of the state
        self.register_buffer("rows", rows, persistent=False)

    def forward(self) -> Tensor:
        whole: Any = getattr(self.replaced[0], "original", None)
        return self.dense if self.rows is None else whole.index_copy(0, self.rows, self.dense)


class _Parametrised(Weight):
    """A parametrisation that changes only some rows of a frozen matrix, as LoRA's does, names them as `rows`."""

    def __init__(self, module: Any, key: str) -> None:
        self._chain = module.parametrizations[key]
        super().__init__(module, key, list(self._chain.parameters()))
        original = getattr(self._chain, "original", None)
        frozen = original is not None and not original.requires_grad and len(self._chain) == 1
        self._rows = getattr(self._chain[0], "rows", None) if frozen else None

    def read(self) -> Tensor:
        with evaluating(self._chain):  # in training, spectral_norm would advance its iteration
            return self._chain() if self._rows is None else self._chain()[self._rows]

    def write(self, value: Tensor) -> None:
        if all(hasattr(part, "right_inverse") for part in self._chain):
            setattr(self.module, self.key, value.to(self.sources[0], copy=True))
        else:
            self.module.parametrizations[self.key] = self._dense(value.to(self.sources[0]))

    def _dense(self, value: Tensor) -> _Dense:
        return _Dense(value, self._chain, None if self._rows is None else self._rows.to(value.device))

    @contextmanager
    def exposed(self) -> Iterator[nn.Parameter]:
        self.module.parametrizations[self.key] = dense = self._dense(self.read())
        try:
            yield dense.dense
        finally:
            self.module.parametrizations[self.key] = self._chain


def weights_of(model: nn.Module, every: bool = False) -> dict[str, Weight]:
    """Each trained weight, under its first name.

    LoRA's has that of the matrix that it adapts, such as `attn.qkv.weight`.

    `every` adds the parameters that need no gradient, which an algorithm may still move, as it does a teacher's.
    """
    found: dict[str, Weight] = {}
    taken: set[Tensor] = set()
    for path, module in model.named_modules():
        chains = module._modules.get("parametrizations")
        own: list[Weight] = [
            Weight(module, key, [chain.dense]) if isinstance(chain, _Dense) else _Parametrised(module, key)
            for key, chain in (chains.named_children() if chains else ())
        ]
        own += [_Normed(module, hook) for hook in module._forward_pre_hooks.values() if isinstance(hook, WeightNorm)]
        own += [Weight(module, key, [value]) for key, value in module.named_parameters(recurse=False)]
        for weight in own:
            if any((every or each.requires_grad) and each.numel() and each not in taken for each in weight.sources):
                found[f"{path}.{weight.key}".lstrip(".")] = weight
            taken.update(weight.sources)
    return found


def trained_weights(model: nn.Module, every: bool = False) -> dict[str, Tensor]:
    """A parameter in float32 is not copied, so clone what you keep.

    >>> layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)).bfloat16()
    >>> {name: (tuple(value.shape), value.dtype) for name, value in trained_weights(layer).items()}
    {'weight': ((2, 3), torch.float32), 'bias': ((2,), torch.float32)}
    """
    return {name: weight.value() for name, weight in weights_of(model, every).items()}


def predicting_weights(model: nn.Module, x: Tensor) -> dict[str, Weight]:
    """The weights and statistics that `predict(x)` reads, in order, so that two algorithms on one network line up."""
    owners = {each: (name, weight) for name, weight in weights_of(model, True).items() for each in weight.sources}
    with evaluating(model):
        read = predicting_tensors(model, x)
    return dict(owners.get(tensor) or (name, Weight(model, name, [tensor])) for name, tensor in read.items())


@torch.no_grad()
def set_weights(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Set the weights for good, rounded to the model's precision.

    LoRA's factors cannot hold every matrix, so a dense one takes their place in the model and in its state dict.
    """
    weights = weights_of(model, True)
    for name, value in values.items():
        (weights.get(name) or Weight(model, name, [model.get_buffer(name)])).write(value)


def fit_to(model: nn.Module, state: Mapping[str, Any], prefix: str = "") -> None:
    """Make the same weights dense in `model` as were in the one that `state` is of, so that it can be loaded."""
    for name, weight in weights_of(model, True).items():
        chains = weight.module._modules.get("parametrizations") or {}
        if weight.key in chains:
            chain, wanted = chains[weight.key], f"{prefix}{name.removesuffix(weight.key)}parametrizations.{weight.key}"
            if isinstance(weight, _Parametrised) and f"{wanted}.dense" in state:
                chains[weight.key] = weight._dense(weight.read())
            elif isinstance(chain, _Dense) and f"{wanted}.dense" not in state:
                chains[weight.key] = chain.replaced[0].to(chain.dense.device)


@contextmanager
def exposed(model: nn.Module) -> Iterator[dict[str, nn.Parameter]]:
    """Within the block the model computes in float32, from parameters that can be moved and differentiated by.

    Afterwards it has its own form again. Put back what you move, since most of them are its own parameters.
    """
    with ExitStack() as stack:
        stack.enter_context(_in_float32(model))
        stack.enter_context(without_reentrance())
        yield {name: stack.enter_context(weight.exposed()) for name, weight in weights_of(model).items()}


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    held = (each for m in model.modules() for part in (m._parameters, m._buffers, vars(m)) for each in part.values())
    halves = {each: each.data for each in held if isinstance(each, Tensor) and each.dtype in _HALF and each.is_leaf}
    try:
        for tensor, data in halves.items():
            tensor.data = data.float()
        with _NoHalves() if halves else nullcontext():
            yield
    finally:
        for tensor, data in halves.items():
            tensor.data = data


class _NoHalves(TorchFunctionMode):
    """A network in half precision is given such inputs, or casts them itself."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.half, Tensor.bfloat16):
            function = Tensor.float
        elif function.__name__ == "__get__":
            return function(*args)
        return function(*map(_widened, args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALF else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value
