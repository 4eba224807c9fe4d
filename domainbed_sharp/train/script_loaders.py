"""Stand-ins for DomainBed's two loaders. Without --fast they wrap its own, and draw the same batches."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed_sharp.data.splits import Split
from domainbed_sharp.errors import UserError
from domainbed_sharp.host.domainbed.catalogue import stream_seed
from domainbed_sharp.job.execution import Execution
from domainbed_sharp.train.attempt import Attempt


class TrainLoader:
    """Calls `on_batch` before it gives a batch, which is how a step of the script is noticed."""

    def __init__(self, make: Callable[..., Any], on_batch: Callable[[], None], *args: Any, **kwargs: Any) -> None:
        self._batches, self._on_batch = make(*args, **kwargs), on_batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._batches)
        while True:
            self._on_batch()
            if (batch := next(batches, None)) is None:
                return
            yield batch


def train_batches(
    original: Any, execution: Execution, dataset: Any, weights: Any, batch_size: int, num_workers: int
) -> Any:
    if execution.own_loaders:
        return Split(dataset, num_workers, execution).endless(batch_size, stream_seed(), weights)
    if weights is None and len(dataset) < batch_size:
        raise UserError(
            f"A training split has {len(dataset)} examples, fewer than batch_size ({batch_size}), and "
            f"""DomainBed's loader would spin forever. Use --hparams '{{"batch_size": {len(dataset)}}}' """
            "or less, or --fast."
        )
    return original(dataset=dataset, weights=weights, batch_size=batch_size, num_workers=num_workers)


class _Positioned:
    """A split for DomainBed's own loader, whose batches then also say which examples they hold."""

    def __init__(self, split: Split) -> None:
        self._split = split

    def __getitem__(self, position: int) -> tuple:
        # As text, which is collated into a list. A third tensor would cost a shared-memory file for each batch.
        return *self._split.examples[position], str(position)

    def __getitems__(self, positions: list[int]) -> list:
        """For tensors in memory only the positions are sent, which is far cheaper than sending the examples."""
        if self._split.in_memory:
            return [np.array(positions, dtype=np.int64).tobytes()]
        return [self[position] for position in positions]

    def __len__(self) -> int:
        return len(self._split)

    def unpack(self, batch: Any) -> tuple[Any, ...]:
        if isinstance(batch[0], bytes):
            positions = np.frombuffer(batch[0], dtype=np.int64)
            return *self._split.batch(positions.tolist()), positions
        return batch[0], batch[1], np.array(batch[2], dtype=np.int64)


class EvalLoader:
    """A loader that also tells each example's place in the split, so that the hook's sample ignores the shuffle."""

    def __init__(self, original: Any, attempt: Attempt, dataset: Any, batch_size: int, num_workers: int) -> None:
        self.split = Split(dataset, num_workers, attempt.execution)
        self.batch_size = batch_size
        self._catalogue = attempt.catalogue
        self._passes = 0
        self._inner = None
        if not attempt.execution.own_loaders and len(dataset):
            self._inner = original(dataset=_Positioned(self.split), batch_size=batch_size, num_workers=num_workers)

    def positioned(self) -> Iterator[tuple[Any, ...]]:
        if self._inner is not None:
            return map(_Positioned(self.split).unpack, self._inner)
        seed = self._catalogue.evaluation_seed(torch.initial_seed(), self._passes)
        self._passes += 1
        return self.split.in_order(self.batch_size, seed)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((x, y) for x, y, _ in self.positioned())

    def __len__(self) -> int:
        return -(-len(self.split) // self.batch_size)
