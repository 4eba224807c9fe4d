"""A batch of pictures that have not been read, so that the frozen blocks can answer from their cache.

It holds only the pictures' numbers. Choosing, joining and moving whole examples is done to those. Anything else turns
it into the real pictures first, so no algorithm can tell it from them.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

BLANK = -1  # the number of a picture of zeros
_OF_SHAPE = {"shape", "size", "dim", "ndim", "__len__", "numel", "nbytes", "dtype", "layout", "is_floating_point"}
_OF_SHAPE |= {"is_contiguous", "requires_grad", "is_leaf", "grad_fn", "is_nested", "__hash__"}
_OF_PLACE = {"device", "is_cuda", "is_cpu", "is_mps"}
_MOVES = {"to", "cuda", "cpu", "float", "contiguous", "clone", "detach", "data"}
# Each with the position of its dimension among its arguments, and the dimensions of the numbers that it takes.
_ALONG = {"cat": (1, 1), "concat": (1, 1), "stack": (1, 0), "unbind": (1, 1), "split": (2, 1), "chunk": (2, 1)}
_ALONG |= {"index_select": (1, 1), "narrow": (1, 1), "flip": (1, 1), "roll": (2, 1)}


class Album(Protocol):
    """Numbered pictures, and the outputs of the `frozen` blocks for them."""

    shape: tuple[int, ...]
    frozen: Any

    def pictures(self, numbers: Tensor) -> Tensor: ...

    def outputs(self, numbers: Tensor) -> Tensor: ...


@dataclass
class _Memory:
    """What a batch and its views share."""

    album: Album
    numbers: Tensor
    place: Tensor  # an empty one on its device
    layout: torch.memory_format = torch.contiguous_format
    pictures: Tensor | None = None  # once they have been asked for


class StandIn(Tensor):
    _memory: _Memory
    _numbers: Tensor  # a view of the memory's; a single example has no dimension

    def __new__(cls, memory: _Memory, numbers: Tensor) -> "StandIn":
        with torch._C.DisableTorchFunction():
            shape, device = (*numbers.shape, *memory.album.shape), memory.place.device
            made: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)
        made._memory, made._numbers = memory, numbers
        return made

    @classmethod
    def of(cls, album: Album, numbers: Tensor, device: str) -> "StandIn":
        return cls(memory := _Memory(album, numbers.clone(), torch.empty(0, device=device)), memory.numbers)

    def output_of(self, frozen: object) -> Tensor | None:
        """The cached output, or None unless this is still a batch of the album's own pictures."""
        memory, numbers = self._memory, self._numbers
        if memory.pictures is not None or memory.album.frozen is not frozen or numbers.ndim != 1 or BLANK in numbers:
            return None
        output = memory.album.outputs(numbers).to(memory.place.device)
        return output.contiguous(memory_format=memory.layout) if output.ndim == 4 else output

    def _view(self) -> Tensor:
        memory, numbers = self._memory, self._numbers
        if memory.pictures is None:
            every = memory.numbers.reshape(-1)
            memory.pictures = memory.place.new_zeros(len(every), *memory.album.shape)
            if (known := every != BLANK).any():
                memory.pictures[known] = memory.album.pictures(every[known]).to(memory.place.device)
            memory.pictures = memory.pictures.contiguous(memory_format=memory.layout)
        first = int(numbers.storage_offset())
        view = memory.pictures[first :: max(1, numbers.stride(0))][: len(numbers)] if numbers.ndim else None
        return (memory.pictures[first] if view is None else view).detach()

    def _become_pictures(self) -> Tensor:
        view = self._view()
        with suppress(RuntimeError):  # while torch's own code holds it
            torch.utils.swap_tensors(self, view)
            return self
        return view

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, StandIn)]
        if all(each._memory.pictures is None and each._memory.album is given[0]._memory.album for each in given):
            found = _without_pictures(name, function, args, kwargs) if args else NotImplemented
            if found is not NotImplemented:
                return found
        args, kwargs = tree_map_only(StandIn, _pictures_of, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Some of torch's functions pass over the method above."""
        args, kwargs = tree_map_only(StandIn, StandIn._view, (args, kwargs or {}))
        return function(*args, **kwargs)


def _pictures_of(x: Tensor) -> Tensor:
    return x._become_pictures() if isinstance(x, StandIn) else x  # one that is given twice has changed already


def _without_pictures(name: str, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """The function's result, or NotImplemented if that takes the pictures."""
    x, *rest = args
    if name in _ALONG and _is_along_examples(name, args, kwargs):
        return _on_numbers(function, args, kwargs)
    if not isinstance(x, StandIn):
        return NotImplemented
    if name in _OF_SHAPE:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)
    if name in _OF_PLACE:
        return function(x._memory.place)
    if name in _MOVES and not any(isinstance(each, Tensor) for each in (*rest, *kwargs.values())):
        return _moved(x, name, function, rest, dict(kwargs))
    if name == "zeros_like" and not kwargs:
        return _on_numbers(lambda numbers: torch.full(numbers.shape, BLANK), args, {})
    if name == "copy_" and isinstance(rest[0], StandIn):
        return _on_numbers(function, args, kwargs)
    if name in ("__getitem__", "__setitem__") and x._numbers.ndim and (index := _of_examples(rest[0], x)) is not None:
        whole = all(isinstance(each, StandIn) for each in rest[1:])
        return _on_numbers(function, (x, index, *rest[1:]), {}) if whole else NotImplemented
    return NotImplemented


def _is_along_examples(name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    place, ndim = _ALONG[name]
    dim = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("dims", None if name == "roll" else 0))
    batches = args[0] if isinstance(args[0], (list, tuple)) else [args[0]]
    fit = all(isinstance(each, StandIn) and each._numbers.ndim == ndim for each in batches)
    return fit and dim in (0, [0], (0,)) and "out" not in kwargs and not (name == "flip" and len(args) > 2)


def _of_examples(index: Any, x: StandIn) -> Any:
    """The index, if it chooses whole examples."""
    index, *others = index if isinstance(index, tuple) and index else (index,)
    whole = len(others) < x.ndim and all(each is ... or _is_all(each) for each in others)
    if isinstance(index, (Tensor, np.ndarray, list, range)):
        return index if whole and np.ndim(index.cpu() if isinstance(index, Tensor) else index) <= 1 else None
    return index if whole and isinstance(index, (int, np.integer, slice)) and not isinstance(index, bool) else None


def _is_all(index: object) -> bool:
    return isinstance(index, slice) and index == slice(None)


def _on_numbers(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    first = args[0][0] if isinstance(args[0], (list, tuple)) else args[0]
    memory = first._memory

    def wrapped(numbers: Tensor) -> StandIn:
        shared = numbers.untyped_storage().data_ptr() == memory.numbers.untyped_storage().data_ptr()
        return StandIn(memory if shared else _Memory(memory.album, numbers, memory.place, memory.layout), numbers)

    args, kwargs = tree_map_only(Tensor, lambda x: x._numbers if isinstance(x, StandIn) else x.cpu(), (args, kwargs))
    return tree_map_only(Tensor, wrapped, function(*args, **kwargs))


def _moved(x: StandIn, name: str, function: Callable[..., Any], rest: list[Any], kwargs: dict[str, Any]) -> Any:
    memory, layout = x._memory, kwargs.pop("memory_format", torch.preserve_format)
    layout = memory.layout if layout == torch.preserve_format else layout
    if (place := function(memory.place, *rest, **kwargs)).dtype != torch.float32:
        return NotImplemented
    if name in ("detach", "data"):
        return StandIn(memory, x._numbers)
    if place is memory.place and layout == memory.layout and (name != "contiguous" or x._numbers.is_contiguous()):
        return x
    numbers = x._numbers.clone(memory_format=torch.contiguous_format)
    return StandIn(_Memory(memory.album, numbers, place, layout), numbers)
