"""Undoing a pass: a record of everything that can be reached from an algorithm or its classes."""

import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import starmap, tee
from operator import is_not
from pathlib import Path
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_sharp.state.isolation import forked_generators

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_CODE = (type, ModuleType, FunctionType, MethodType, staticmethod, classmethod, partial, CellType)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_NUMERIC = (np.ndarray, np.generic, Tensor, nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_PLAIN = (*_ATOMS, tuple, list, dict, set, deque, *_NUMERIC, *_GENERATORS, *_CODE, torch.device, torch.dtype)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")


@cache
def is_users(module: str) -> bool:
    """Whether the module of this name is the user's own code, and neither a library nor ours."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file:
        return module == "__main__"
    installed = file.startswith(_STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & {*Path(file).parts}
    package = module.partition(".")[0]
    return package == "domainbed" or not (installed or package == "domainbed_sharp")


class Reachable:
    """`restore` puts each object but the `tensors` back in place, so that whatever refers to it still does.

    A library's object is entered only if it holds plain data, as a meter or a scheduler does and a logger does not.
    Tensors whose ids are `spared` are left out.
    """

    def __init__(self, root: object, spared: Collection[int] = ()) -> None:
        self.tensors: list[Tensor] = []
        self._undo: list[Callable[[], object]] = []
        self._tables: list[tuple[Any, Any]] = []  # each container with its copy
        self._owners: list[tuple[object, dict[str, object]]] = []  # classes and modules, with their attributes
        self._replays: dict[int, tuple[Iterator, Iterator]] = {}
        waiting, seen = [root], {*spared}
        self._kept: list[object] = []  # so that no id is used twice
        while waiting:
            if type(value := waiting.pop()) not in _ATOMS and id(value) not in seen:
                seen.add(id(value))
                self._kept.append(value)
                waiting += self._record(value)

    def has_other_objects(self) -> bool:
        """Whether something has been added or replaced since."""
        rebound = any(vars(owner).get(name) is not old for owner, saved in self._owners for name, old in saved.items())
        return rebound or any(starmap(_differs, self._tables))

    def restore(self) -> None:
        for live, saved in self._tables:
            if _differs(live, saved):
                live.clear()
                (live.extend if isinstance(live, (list, deque)) else live.update)(saved)
        for owner, attributes in self._owners:
            for name in [name for name, old in attributes.items() if vars(owner).get(name) is not old]:
                setattr(owner, name, attributes[name])
        for undo in self._undo:
            undo()

    def _record(self, value: Any) -> Collection[object]:
        """Returns what it holds."""
        if isinstance(value, Tensor):
            if not nn.parameter.is_lazy(value) and value.layout == torch.strided:
                self.tensors.append(value)
        elif isinstance(value, nn.Module):
            return self._module(value)
        elif isinstance(value, (dict, list, set, deque)):
            return self._container(value)
        elif isinstance(value, tuple):
            return value
        elif isinstance(value, torch.optim.Optimizer):
            return [value.param_groups]  # the rest changes only in its step
        elif isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
            self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, (np.random.RandomState, torch.Generator)):
            state: Any = value.get_state()
            self._undo.append(partial(value.set_state, state))
        elif isinstance(value, np.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, _CODE):
            return self._code(value)
        elif _is_data(value):
            slots = {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}
            self._undo += [partial(object.__setattr__, value, *slot) for slot in slots.items()]
            return [getattr(value, "__dict__", None), *slots.values(), type(value)]
        return ()

    def _module(self, module: nn.Module) -> list[object]:
        table = vars(module)
        held = [value for name, value in table.items() if name not in _OF_EVERY_MODULE]
        self._container(table, held)
        for name in (*_TABLES, *_HOOKS):
            self._tables.append((table[name], dict(table[name])))
            held += table[name].values()
        return [*held, type(module)]

    def _container(self, live: Any, held: list[object] | None = None) -> list[object]:
        saved = live.copy()
        self._tables.append((live, saved))
        held = list(live.values() if isinstance(live, dict) else live) if held is None else held
        if isinstance(live, (dict, list)) and any(map(_is_iterator, set(map(type, held)))):
            for key, value in list(live.items() if isinstance(live, dict) else enumerate(live)):
                if _is_iterator(type(value)):
                    live[key], saved[key] = self._replayed(value)
        return held

    def _replayed(self, iterator: Iterator) -> tuple[Iterator, Iterator]:
        """An iterator cannot go back, so its place gets one of two that give the same items."""
        self._kept.append(iterator)
        first, second = tee(iterator)
        return self._replays.setdefault(id(iterator), (first, second))

    def _code(self, value: Any) -> list[object]:
        """Counters are also kept in a class, a module, a closure or a default argument."""
        if isinstance(value, (MethodType, staticmethod, classmethod)):
            return [getattr(value, "__self__", None), value.__func__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, CellType):
            return self._cell(value)
        if not is_users(value.__name__ if isinstance(value, ModuleType) else str(value.__module__)):
            return []
        if isinstance(value, FunctionType):
            module = sys.modules.get(value.__globals__.get("__name__", ""))
            named = self._attributes(module, _names(value.__code__) & vars(module).keys()) if module else []
            return [value.__defaults__, value.__closure__, vars(value), *named]
        names = [name for name in vars(value) if not name.startswith("__") or name in ("__call__", "__next__")]
        held = self._attributes(value, names)
        if isinstance(value, type):
            self._undo.append(partial(_remove_new, value, {*vars(value)}))
            return [*held, *value.__bases__]
        return [each for each in held if not isinstance(each, _CODE)]

    def _attributes(self, owner: object, names: Collection[str]) -> list[object]:
        saved = {name: vars(owner)[name] for name in names}
        for name in [name for name in names if _is_iterator(type(saved[name]))]:
            first, saved[name] = self._replayed(saved[name])
            setattr(owner, name, first)
        self._owners.append((owner, saved))
        return list(saved.values())

    def _cell(self, cell: CellType) -> list[object]:
        try:
            self._undo.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
        except ValueError:  # it is empty
            return []
        return [cell.cell_contents]


def _is_data(value: object) -> bool:
    if is_users(type(value).__module__) or isinstance(value, SimpleNamespace):
        return True
    ours = type(value).__module__.startswith("domainbed_sharp.")
    return not ours and hasattr(value, "__dict__") and all(isinstance(each, _PLAIN) for each in vars(value).values())


def _slots(kind: type) -> list[str]:
    tables = [vars(cls) for cls in kind.__mro__ if "__slots__" in vars(cls)]
    return [name for table in tables for name, each in table.items() if isinstance(each, MemberDescriptorType)]


def _is_iterator(kind: type) -> bool:
    return hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools", "torch.utils.data.dataloader")


def _differs(live: Any, saved: Any) -> bool:
    if len(live) != len(saved) or not live:
        return len(live) != len(saved)
    return any(map(is_not, live, saved)) or (isinstance(live, dict) and any(map(is_not, live.values(), saved.values())))


def _remove_new(cls: type, known: set[str]) -> None:
    for name in vars(cls).keys() - known:
        delattr(cls, name)


@cache
def _names(code: CodeType) -> frozenset[str]:
    """The names that a function mentions, among which are the globals that it uses."""
    return frozenset(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


class Tensors:
    """A copy of their values."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._saved = {tensor: tensor.detach().clone() for tensor in tensors}

    def restore(self, now: list[Tensor] | None = None) -> None:
        """Where a second pass has made its own tensors in the place of these, those among `now` get the values."""
        now = list(self._saved) if now is None else now
        values, kept = dict(self._saved), set(now)
        gone, new = [each for each in values if each not in kept], [each for each in now if each not in values]
        if [each.shape for each in gone] == [each.shape for each in new]:
            values |= {twin: values[tensor] for tensor, twin in zip(gone, new, strict=True)}
        for tensor in (each for each in now if each in values):
            # Through `data`, so that a graph which saved it can still be differentiated.
            if tensor.shape == values[tensor].shape and tensor.is_contiguous():
                tensor.data.copy_(values[tensor])
            elif tensor.shape != values[tensor].shape or not tensor.equal(values[tensor]):
                tensor.data = values[tensor].clone()


@contextmanager
def undone(model: nn.Module, spared: Collection[int] = ()) -> Iterator[Reachable]:
    """Whatever the block does to the model and to the global generators is undone when it ends."""
    before = Reachable(model, spared)
    values = Tensors(before.tensors)
    try:
        with forked_generators():
            yield before
    finally:
        before.restore()
        values.restore()
