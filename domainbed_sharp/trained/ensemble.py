"""The mean of several saved models' logits, with the weights of only one in memory at a time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from domainbed_sharp.data.splits import EVAL_BATCH
from domainbed_sharp.measures.head import as_logits, logits_of
from domainbed_sharp.state.weights import read_model_file, under_own_names

CHUNK_VALUES = 2**26  # of the inputs, that each member should see once its weights are loaded


class Ensemble(nn.Module):
    """`build` makes a member from its file's contents. Its parameters are kept only while it predicts."""

    def __init__(self, paths: list[Path], build: Callable[[dict[str, Any]], Any]) -> None:
        super().__init__()
        self._members: list[tuple[Path, Any]] = [(path, _emptied(build(read_model_file(path)))) for path in paths]

    @property
    def members(self) -> list[Any]:
        return [model for _, model in self._members]

    def whole_first_member(self, device: str) -> AbstractContextManager[None]:
        path, model = self._members[0]
        return _loaded(model, path, device)

    @staticmethod
    def chunk_size(input_shape: Any) -> int:
        """A multiple of DomainBed's batch, at which predictions that depend on the batch are defined."""
        return EVAL_BATCH * max(1, min(256, CHUNK_VALUES // (EVAL_BATCH * torch.Size(input_shape).numel())))

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        total: Any = 0
        for path, model in self._members:
            with _loaded(model, path, x.device):
                total = total + torch.cat([as_logits(logits_of(model.predict(part))) for part in x.split(EVAL_BATCH)])
        return total / len(self._members)


@contextmanager
def _loaded(model: Any, path: Path, device: Any) -> Iterator[None]:
    state = under_own_names(model, read_model_file(path)["model_dict"])
    try:
        for name, parameter in model.named_parameters():
            parameter.data = state.get(name, parameter.data)
        del state
        model.to(device)
        yield
    finally:
        _emptied(model)


def _emptied(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        parameter.data = torch.empty(0)
    return model
