"""Loaders that index tensors directly where the data is in memory, and start few workers where not."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from domainbed_sharp.data.environments import n_cores

EVAL_BATCH = 64  # DomainBed's; predictions that depend on the batch are defined at this size
LARGE_BATCH_VALUES = 2**19  # input values to a large batch: 668 digits, but no more than 64 photographs

Batch = tuple[Tensor, Tensor]


def _tensors(split: Any) -> tuple[Tensor, Tensor, Tensor] | None:
    """(x, y, the split's rows in them), if the split is a part of a plain TensorDataset."""
    rows = torch.arange(len(split))
    while type(split) is not TensorDataset:
        if type(split) is Subset:
            split, rows = split.dataset, torch.as_tensor(split.indices, dtype=torch.long)[rows]
        elif type(split).__name__ == "_SplitDataset":  # DomainBed's own Subset
            split, rows = split.underlying_dataset, torch.as_tensor(split.keys, dtype=torch.long)[rows]
        else:
            return None
    return (split.tensors[0], split.tensors[1], rows) if len(split.tensors) == 2 else None


class Source:
    """Fetches batches of a split by position, without drawing on the global generators."""

    def __init__(self, split: Any, workers: int = 0) -> None:
        self.split = split
        self._tensors = _tensors(split)
        self.in_memory = self._tensors is not None
        self._gathered: Batch | None = None
        self._workers = min(workers, n_cores())

    def __len__(self) -> int:
        return len(self.split)

    def fetch(self, positions: Iterable[Tensor], generator: torch.Generator) -> Iterator[Batch]:
        if self._tensors is not None:
            x, y, rows = self._tensors
            for wanted in positions:
                chosen = rows[wanted]
                yield x.index_select(0, chosen), y.index_select(0, chosen)
            return
        # Augmentation happens in a worker, which the generator seeds.
        sampler: Any = (wanted.tolist() for wanted in positions)
        workers = max(1, self._workers)
        for x, y in DataLoader(self.split, batch_sampler=sampler, num_workers=workers, generator=generator):
            yield x, y

    def in_order(self, batch_size: int, seed: int, limit: int | None = None) -> Iterator[tuple[Any, ...]]:
        """One pass over the split, or its first `limit` examples, as (x, y, positions)."""
        size, generator = min(len(self), limit or len(self)), torch.Generator().manual_seed(seed)
        positions = torch.arange(size).split(batch_size)
        if self.in_memory and limit is None:
            # Gathered once for all passes, and again if a model has changed its input in place.
            if self._gathered is None or self._gathered[0]._version:
                self._gathered = next(self.fetch([torch.arange(size)], generator))
            batches: Iterable[Batch] = zip(*(part.split(batch_size) for part in self._gathered), strict=True)
        else:
            batches = self.fetch(positions, generator)
        for (x, y), wanted in zip(batches, positions, strict=True):
            yield x, y, wanted.numpy()

    def endless(self, batch_size: int, seed: int, weights: Tensor | None = None) -> Iterator[Batch]:
        """Batches drawn with replacement, uniformly or by `weights`."""
        generator = torch.Generator().manual_seed(seed)

        def draws() -> Iterator[Tensor]:
            while True:
                count = 100 * batch_size
                if weights is None:
                    yield from torch.randint(len(self), (count,), generator=generator).split(batch_size)
                else:
                    yield from torch.multinomial(weights, count, True, generator=generator).split(batch_size)

        return self.fetch(draws(), torch.Generator().manual_seed(seed + 1))

    def balancing_weights(self) -> Tensor:
        """Weights under which every class present is drawn equally often."""
        labels = torch.cat([y for _, y, _ in self.in_order(EVAL_BATCH, seed=0)])
        return 1 / torch.bincount(labels)[labels].double()


def large_batch(input_shape: Sequence[int]) -> int:
    return min(2048, max(EVAL_BATCH, LARGE_BATCH_VALUES // torch.Size(input_shape).numel()))
