"""Everything that an object holds, as a pickled graph and a list of its tensors.

No class is treated by name, so an algorithm that nobody has seen is saved whole. Only what torch leaves out of
its own pickles is added: gradients, hooks on tensors, and the further attributes of an optimiser.
"""

import copyreg
import io
import pickle
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn

_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}


class Snapshot(NamedTuple):
    """The tensors are the live ones, not copies, so write it out before training goes on."""

    graph: bytes
    tensors: list[Tensor]


def take(value: Any, shared: Mapping[str, Any]) -> Snapshot:
    """The objects in `shared`, such as datasets, are saved by their names alone."""
    file = io.BytesIO()
    pickler = _Pickler(file, shared)
    pickler.dump(value)
    return Snapshot(file.getvalue(), pickler.tensors)


def restore(snapshot: Snapshot, shared: Mapping[str, Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return shared[key] if isinstance(key, str) else snapshot.tensors[key]

    return Unpickler(io.BytesIO(snapshot.graph)).load()


class _Pickler(cloudpickle.Pickler):
    """cloudpickle adds lambdas, closures and local classes."""

    def __init__(self, file: io.BytesIO, shared: Mapping[str, Any]) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._keys: dict[int, str | int] = {id(value): name for name, value in shared.items()}

    def persistent_id(self, value: Any) -> str | int | None:
        return self._keys.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (Tensor, nn.Parameter):
            return self._reduce_tensor(value)
        if isinstance(value, torch.optim.Optimizer) or (
            isinstance(value, nn.Module) and hasattr(value, "parametrizations")
        ):
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        if isinstance(value, weakref.ref) and value() is not None:
            return type(value), (value(),)
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: Any) -> tuple:
        self.tensors.append(tensor.detach())
        self._keys[id(self.tensors[-1])] = len(self.tensors) - 1
        # A result of the last step keeps its value and loses its history, which that step has used up.
        learns = tensor.is_leaf and tensor.requires_grad
        extras: tuple = (None, None, None)
        if learns:
            extras = tensor.grad, tensor._backward_hooks, tensor._post_accumulate_grad_hooks
        arguments = self.tensors[-1], isinstance(tensor, nn.Parameter), learns
        return _tensor, arguments, (vars(tensor), *extras), None, None, _complete_tensor


def _tensor(data: Tensor, parameter: bool, learns: bool) -> Tensor:
    return nn.Parameter(data, learns) if parameter else data.requires_grad_(learns)


def _complete_tensor(tensor: Any, state: tuple[dict, Tensor | None, OrderedDict | None, OrderedDict | None]) -> None:
    attributes, tensor.grad, hooks, later_hooks = state
    vars(tensor).update(attributes)
    # The dictionaries themselves, since the handles that remove a hook point at them.
    if hooks is not None:
        tensor._backward_hooks = hooks
    if later_hooks is not None:
        tensor._post_accumulate_grad_hooks = later_hooks
