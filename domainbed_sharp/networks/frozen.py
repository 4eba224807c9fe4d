"""The part of a network that does not train, and running the rest alone on that part's output."""

import zlib
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from domainbed_sharp.networks.class_token import class_token_forward
from domainbed_sharp.networks.source import tensor_of
from domainbed_sharp.state.isolation import evaluating, uncompiled, without_autocast
from domainbed_sharp.state.patching import patched
from domainbed_sharp.store.fingerprints import digest


class Prefix(NamedTuple):
    skipped: list[str]  # the frozen blocks
    first: str | None  # the first block that trains; without one, the whole network is frozen
    n_blocks: int = 0


class _Reached(BaseException):
    pass


@dataclass(eq=False)
class Frozen:
    """The frozen part, which all the copies of a featurizer share."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    modules: frozenset[str] = frozenset()  # which stay in evaluation mode
    prefix: Prefix | None = None
    input_shape: tuple[int, ...] = ()
    output_shape: tuple[int, ...] | None = None  # of the prefix, once it is cached
    built: list[tuple] = field(default_factory=list)  # the `structure` that it was frozen with
    stem: dict[str, torch.Size] = field(default_factory=dict)  # convolutions before the blocks, and their outputs
    class_token: bool = False  # whether the last block need compute no other
    met_pictures: bool = False  # whether a training pass has gone without the cache

    @cached_property
    def fingerprint(self) -> str:
        raw = (tensor.cpu().reshape(-1).view(torch.uint8).numpy().data for tensor in self.tensors.values())
        return digest(map(zlib.crc32, raw))[:16]

    def structure(self, network: nn.Module) -> list[tuple]:
        """The structure of the layers that the cache passes over, and of those around them."""
        first = f"{self.prefix.first}." if self.prefix else ""
        return [
            (type(layer), *layer._modules, still and layer.training, "forward" in vars(layer), _foreign_hooks(layer))
            for name, layer in network.named_modules()
            if (still := name in self.modules) or not name or (first.startswith(f"{name}.") and first != f"{name}.")
        ]

    def is_intact(self, network: nn.Module) -> bool:
        """An algorithm may hook into a frozen layer, add one or set it training, as MixStyle does."""
        return self.structure(network) == self.built

    @torch.no_grad()
    def output(self, network: nn.Module, x: Tensor) -> Tensor:
        """Rounded as it is stored: a block's input to float16, and the features of a whole network to 16 bits."""
        assert self.prefix
        with evaluating(network), uncompiled(), without_autocast():
            if self.prefix.first is None:
                return (tensor_of(network(x)).float().view(torch.int32) & ~0xFF).view(torch.float32)
            found: list[Tensor] = []

            def stop(block: nn.Module, args: tuple) -> None:
                found.append(args[0])
                raise _Reached

            with network.get_submodule(self.prefix.first).register_forward_pre_hook(stop), suppress(_Reached):
                network(x)
        return found[0].half()

    def finish(self, network: nn.Module, output: Tensor) -> Tensor:
        """The network's own forward runs on one blank picture, past the frozen blocks, and `output` joins it there."""
        assert self.prefix
        if self.prefix.first is None:
            return output
        first = network.get_submodule(self.prefix.first)
        with ExitStack() as stack:
            for name in self.prefix.skipped:
                stack.enter_context(patched(network.get_submodule(name), "forward", _unchanged))
            for name, shape in self.stem.items():
                stack.enter_context(patched(network.get_submodule(name), "forward", partial(_blank, shape)))
            # Whoever listens to the block wants all its tokens.
            if self.class_token and not any(
                part._forward_hooks for part in first.modules() if not isinstance(part, nn.Linear)
            ):
                stack.enter_context(patched(first, "forward", class_token_forward(first)))
            stack.enter_context(first.register_forward_pre_hook(lambda block, args: (output, *args[1:])))
            return tensor_of(network(output.new_zeros(1, *self.input_shape)))

    @torch.no_grad()
    def prepare(self, network: nn.Module, x: Tensor) -> tuple[int, ...] | None:
        """The shape of the prefix's output, if the rest of the network gives the same features from it as from `x`."""
        assert self.prefix
        with evaluating(network), suppress(RuntimeError, IndexError, AttributeError, TypeError):
            expected, output = tensor_of(network(x)), self.output(network, x).float()
            self.stem = self._stem(network, x[:1]) if self.prefix.first else {}
            last = self.prefix.first and len(self.prefix.skipped) + 1 == self.prefix.n_blocks
            short = bool(last and class_token_forward(network.get_submodule(str(self.prefix.first))))
            for self.class_token in dict.fromkeys([short, False]):
                found = self.finish(network, output)
                if found.shape == expected.shape and (found - expected).norm() <= 0.01 * expected.norm():
                    return tuple(output.shape[1:]) if len(output) == len(x) else None
        return None

    def _stem(self, network: nn.Module, x: Tensor) -> dict[str, torch.Size]:
        """On the blank picture these would cost a fifth of a step, for an output that is thrown away."""
        assert self.prefix
        found, inside = dict[str, torch.Size](), tuple(f"{name}." for name in self.prefix.skipped)

        def note(name: str, layer: nn.Module, args: tuple, output: Tensor) -> None:
            found[name] = output.shape

        with ExitStack() as stack:
            for name, layer in network.named_modules():
                if isinstance(layer, nn.Conv2d) and not f"{name}.".startswith(inside):
                    stack.enter_context(layer.register_forward_hook(partial(note, name)))
            self.output(network, x)
        return found


def _foreign_hooks(layer: nn.Module) -> int:
    """The hooks of other code. Ours only listen, or belong to the network."""
    hooks = *layer._forward_pre_hooks.values(), *layer._forward_hooks.values()
    homes = [str(getattr(getattr(hook, "func", hook), "__module__", "")) for hook in hooks]
    return sum(not home.startswith("domainbed_sharp.") for home in homes)


def _blank(shape: torch.Size, x: Tensor) -> Tensor:
    return x.new_zeros(shape)


def _unchanged(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x
