"""Any PyTorch classifier and its batches, in the one form that the measures take."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from domainbed_sharp.errors import UserError

LABEL_KEYS = ("labels", "label", "y", "targets", "target")
INPUT_KEYS = ("x", "image", "images", "img", "input", "inputs", "pixel_values")


class Classifier(nn.Module):
    """`model` is a module, or an object with `predict()` that holds its modules."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        held = [value for value in getattr(model, "__dict__", {}).values() if isinstance(value, nn.Module)]
        call = getattr(model, "predict", model)
        if not isinstance(model, nn.Module) and not (held and callable(call)):
            raise UserError("`model` must be an nn.Module, or an object with predict() that holds its modules.")
        self.model = model if isinstance(model, nn.Module) else nn.ModuleList(held)
        self._call: tuple[Callable, ...] = (call,)  # in a tuple, so that it is not registered a second time

    def train(self, mode: bool = True) -> "Classifier":
        self.model.train() if mode else self.model.eval()  # DomainBed's TRM takes no mode
        return self

    def predict(self, x: Any) -> Any:
        (call,) = self._call
        if not isinstance(x, Mapping):
            return call(x)
        parameters = inspect.signature(getattr(call, "forward", call)).parameters
        named = {key: value for key, value in x.items() if key in parameters}
        if named or (parameters and not _takes_one(parameters)):
            return call(**(named or x))
        keys = [key for key in INPUT_KEYS if key in x] or [key for key in x if len(x) == 1]
        try:
            return call(x[keys[0]] if keys else x)
        except (IndexError, TypeError, AttributeError):
            return call(x)  # it takes the whole dictionary

    def examples(self, batches: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        """(x, y) on the model's device. y is None where a batch has no labels."""
        device = next((parameter.device for parameter in self.parameters()), None)
        for batch in batches:
            x, y = batch, None
            if isinstance(batch, Mapping):
                key = next((key for key in LABEL_KEYS if key in batch), None)
                x, y = {name: value for name, value in batch.items() if name != key}, batch.get(key)
            elif isinstance(batch, (tuple, list)):
                x, y = (*batch, None)[:2]
            x = dict(x) if isinstance(x, Mapping) else x
            _check_labels(y)
            x = x.to(device) if hasattr(x, "to") else x
            yield tree_map_only(Tensor, lambda tensor: tensor.to(device), (x, y))


def _takes_one(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(p.kind is not p.VAR_KEYWORD and p.default is p.empty for p in parameters.values())


def _check_labels(y: Any) -> None:
    if isinstance(y, Tensor) and y.is_floating_point() and not ((y >= 0) & (y == y.round())).all():
        mixed = (
            y.ndim == 2
            and y.shape[1] > 1
            and (y >= 0).all()
            and torch.allclose(y.float().sum(1), y.new_ones(1).float(), atol=1e-2)
        )
        if not mixed:
            raise UserError("The targets are continuous, and these measures are those of a classifier's cross-entropy.")
