"""The featurizer's arithmetic: channels-last inputs, bf16 and compilation.

The `forward` of the featurizer's class is wrapped for the length of a run, and the featurizer itself is only
marked. So its copies (SWAD's, MLDG's, Fish's) behave alike on their own weights, and its type, its state dict and
the layout of its weights stay as they were. In evaluation mode it computes in float32, uncompiled.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_sharp.algorithms.composite import Composite
from domainbed_sharp.algorithms.interface import SourceDomains, trial_update
from domainbed_sharp.algorithms.recipe import STEP_RULES, Recipe
from domainbed_sharp.algorithms.two_pass import TwoPassRule
from domainbed_sharp.errors import UserError
from domainbed_sharp.records import warnings
from domainbed_sharp.records.execution import Execution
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

    def settle(
        self, algorithm: Any, recipe: Recipe, sources: SourceDomains, execution: Execution, training: bool = True
    ) -> None:
        """Turn on what `execution` asks for, as far as this algorithm can take it."""
        if not (execution.channels_last or execution.compile):
            return
        if not any(_MARK in vars(module) for module in algorithm.modules()):
            for name, module in algorithm.named_modules():
                if name.rpartition(".")[2] == "featurizer":
                    adopt(module)
        featurizers = [module for module in algorithm.modules() if _MARK in vars(module)]
        if training and not featurizers and (execution.precision != "fp32" or execution.compile):
            raise UserError(
                f"--precision and --compile act on the featurizer, and {recipe.base} has none that can be found. "
                "Build it with networks.Featurizer, or keep it as `self.featurizer`."
            )
        for cls, forward in {type(module): type(module).forward for module in featurizers}.items():
            self.enter_context(patched(cls, "forward", self._wrapper(forward)))
        base = algorithm.base if isinstance(algorithm, Composite) else algorithm
        if execution.channels_last and featurizers:
            self._try_channels_last(featurizers, sources)
        self._half = training and execution.precision == "bf16"
        if self._half:
            _warn_of_half_precision(recipe, sources.device)
        if training and execution.compile and self._can_compile(base, recipe, sources):
            self._compile = True
            # Several backward passes may share a graph, and each draw of a sweep has its own batch size.
            self.enter_context(torch._functorch.config.patch(donated_buffer=False))
            self.enter_context(torch._dynamo.config.patch(cache_size_limit=256))

    def _try_channels_last(self, featurizers: list[nn.Module], sources: SourceDomains) -> None:
        """A network that calls `view` on a map cannot take it."""
        x = sources.first_inputs(2)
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

    def _can_compile(self, base: Any, recipe: Recipe, sources: SourceDomains) -> bool:
        """Tries one update on a copy, since a compiled graph has no second derivative."""
        twice: list[bool] = []
        self._watch = lambda grad: twice.append(torch.is_grad_enabled())
        with forked_generators(sources.seed):
            minibatches = next(sources.minibatches(sources.seed))
            trial_update(copy.deepcopy(base), minibatches)
        self._watch = None
        if any(twice) or recipe.own_base:
            why = "differentiates its featurizer twice" if any(twice) else "hooks into the layers of its featurizer"
            warnings.give("not_compiled", f"{recipe.base} {why}, so it runs uncompiled.", "Leave out --compile.")
            return False
        return True


@cache
def _compiled(forward: Callable) -> Callable:
    """One for the process. Shapes are static, so the kernels do not depend on the runs that came before."""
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


def _warn_of_half_precision(recipe: Recipe, device: str) -> None:
    if not has_bf16(device):
        cause = "This processor has no bf16 instructions, so --precision bf16 is slower than fp32."
        warnings.give("slow_bf16", cause, "Leave it out on this machine.")
    if recipe.step_rule and issubclass(STEP_RULES[recipe.step_rule], TwoPassRule):
        warnings.give(
            "bf16_perturbation",
            f"{recipe.step_rule} moves each weight by less than bf16 can tell apart, so under --precision bf16 "
            "much of its correction to the gradient is rounding noise.",
            "Use --precision fp32 for results that you publish.",
        )
