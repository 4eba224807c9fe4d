"""The featurizer's arithmetic: channels-last inputs, bf16 and compilation.

The `forward` of the featurizer's class is wrapped for the length of a run, and the featurizer itself is only
marked. So its copies (SWAD's, MLDG's, Fish's) behave alike on their own weights, and its type, its state dict and
the layout of its weights stay as they were. In evaluation mode it computes in float32, uncompiled.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_sharp.job.execution import Execution
from domainbed_sharp.state.isolation import evaluating, forked_generators, preserved_buffers
from domainbed_sharp.state.patching import patched

_MARK = "_is_featurizer"


def adopt(featurizer: Any) -> Any:
    if isinstance(featurizer, nn.Module):
        setattr(featurizer, _MARK, True)
    return featurizer


class Arithmetic(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._channels_last = self._half = self._compile = False
        self._watch: Callable[[Tensor], Any] | None = None

    def _wrapper(self, forward: Callable) -> Callable:
        @wraps(forward)
        def wrapped(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if _MARK not in vars(module) or not args or not isinstance(x := args[0], Tensor):
                return forward(module, *args, **kwargs)
            if self._channels_last and x.ndim == 4:
                x = x.contiguous(memory_format=torch.channels_last)
            # A compiled graph would pass over the hooks through which ConvRSC and others edit a layer.
            compiled = self._compile and module.training and not _has_inner_hooks(module)
            call = _compiled(forward) if compiled else forward
            if not (self._half and module.training):
                output = call(module, x, *args[1:], **kwargs)
            else:
                with torch.autocast(x.device.type, torch.bfloat16):
                    output = torch.utils._pytree.tree_map_only(Tensor, _widened, call(module, x, *args[1:], **kwargs))
            if self._watch and isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(self._watch)
            return output

        return wrapped

    def wrap(self, model: nn.Module, x: Callable[[], Tensor], execution: Execution) -> bool:
        """Take over the model's featurizers, and say whether it has any. `x` gives a batch to try them on."""
        if not (execution.channels_last or execution.compile):
            return False
        if not any(_MARK in vars(module) for module in model.modules()):
            for name, module in model.named_modules():
                if name.rpartition(".")[2] == "featurizer":
                    adopt(module)
        featurizers = [module for module in model.modules() if _MARK in vars(module)]
        for cls, forward in {type(module): type(module).forward for module in featurizers}.items():
            self.enter_context(patched(cls, "forward", self._wrapper(forward)))
        if execution.channels_last and featurizers:
            self._try_channels_last(featurizers, x())
        return bool(featurizers)

    def train_in_bf16(self) -> None:
        self._half = True

    def train_compiled(self) -> None:
        self._compile = True
        # Several backward passes may share a graph, and each draw of a sweep has its own batch size.
        self.enter_context(torch._functorch.config.patch(donated_buffer=False))
        self.enter_context(torch._dynamo.config.patch(cache_size_limit=256))

    def _try_channels_last(self, featurizers: list[nn.Module], x: Tensor) -> None:
        """A network that calls `view` on a map cannot take it."""
        kernels = [p for module in featurizers for p in module.parameters() if p.ndim == 4]
        self._channels_last = bool(kernels)
        try:
            with forked_generators(), evaluating(featurizers[0]), preserved_buffers(featurizers[0]), torch.no_grad():
                featurizers[0](x)
        except (RuntimeError, TypeError):
            self._channels_last = False
        for kernel in kernels if self._channels_last else ():
            if kernel.requires_grad:
                kernel.register_hook(_contiguous)  # for algorithms that call `view` on a gradient

    def differentiates_twice(self, update: Callable[[], Any]) -> bool:
        twice: list[bool] = []
        self._watch = lambda grad: twice.append(torch.is_grad_enabled())
        update()
        self._watch = None
        return any(twice)


@cache
def _compiled(forward: Callable) -> Callable:
    """The process compiles once. Shapes are static, so the kernels do not depend on the runs that came before."""
    return torch.compile(forward, dynamic=False)


def _has_inner_hooks(module: nn.Module) -> bool:
    return any(part._forward_hooks or part._forward_pre_hooks for part in module.modules() if part is not module)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _contiguous(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.contiguous()


def has_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.get_device_capability() >= (8, 0)
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()
