"""Stand-ins for DomainBed's two loaders. Without --fast they wrap its own, and draw the same batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed_sharp.data.loaders import Source
from domainbed_sharp.errors import UserError


def train_loader(original: Any, fast: bool, dataset: Any, weights: Any, batch_size: int, num_workers: int) -> Any:
    if fast:
        return Source(dataset, num_workers).endless(batch_size, int(torch.randint(2**31, ())), weights)
    if weights is None and len(dataset) < batch_size:
        raise UserError(
            f"A training split has {len(dataset)} examples, fewer than batch_size ({batch_size}), and "
            f"""DomainBed's loader would spin forever. Use --hparams '{{"batch_size": {len(dataset)}}}' """
            "or less, or --fast."
        )
    return original(dataset=dataset, weights=weights, batch_size=batch_size, num_workers=num_workers)


class _Positioned:
    def __init__(self, split: Any) -> None:
        self._split = split

    def __getitem__(self, position: int) -> tuple:
        # As text, which is collated into a list. A third tensor would cost a shared-memory file for each batch.
        return *self._split[position], str(position)

    def __len__(self) -> int:
        return len(self._split)


class EvalLoader:
    """Also tells where in the split each example stands, so that the hook's sample ignores the shuffle."""

    def __init__(self, original: Any, fast: bool, dataset: Any, batch_size: int, num_workers: int) -> None:
        self.source = Source(dataset, num_workers)
        self.batch_size = batch_size
        self._passes = 0
        self._inner = None
        if not fast and len(dataset):
            self._inner = original(dataset=_Positioned(dataset), batch_size=batch_size, num_workers=num_workers)

    def positioned(self) -> Iterator[tuple[Any, ...]]:
        if self._inner is not None:
            return ((x, y, np.array(positions, dtype=np.int64)) for x, y, positions in self._inner)
        self._passes += 1
        return self.source.in_order(self.batch_size, torch.initial_seed() + self._passes)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((x, y) for x, y, _ in self.positioned())

    def __len__(self) -> int:
        return -(-len(self.source) // self.batch_size)
