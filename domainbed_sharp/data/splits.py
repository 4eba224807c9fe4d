"""Batches of a split. Tensors are indexed directly, photographs come from the cache, and the rest get few workers."""

import copy
import signal
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, default_collate
from torchvision.datasets import ImageFolder

from domainbed_sharp.data import pictures, placement
from domainbed_sharp.data.environments import is_in_memory, n_cores
from domainbed_sharp.data.folders import Images
from domainbed_sharp.job.execution import Execution
from domainbed_sharp.job.seeds import seed_hash
from domainbed_sharp.state.isolation import forked_generators

EVAL_BATCH = 64  # DomainBed's; predictions that depend on the batch are defined at this size
LARGE_BATCH_VALUES = 2**19  # input values to a large batch: 668 digits, but no more than 64 photographs

Batch = tuple[Tensor, Tensor]
# By environment, the outputs of a network's frozen blocks. Its batches are then stand-ins for the pictures.
STAND_INS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _whole(examples: Any) -> tuple[Any, Tensor]:
    """The environment that a split is a part of, and the split's rows in it."""
    rows = torch.arange(len(examples))
    while True:
        if type(examples) is Subset:
            examples, keys = examples.dataset, examples.indices
        elif type(examples).__name__ == "_SplitDataset":  # DomainBed's own Subset
            examples, keys = examples.underlying_dataset, examples.keys
        else:
            return examples, rows
        rows = torch.as_tensor(keys, dtype=torch.long)[rows]


class Split:
    """Fetches batches of `examples` by position, without drawing on the global generators."""

    n_domains = 1  # in each of its training batches

    def __init__(self, examples: Any, workers: int = 0, execution: Execution | None = None) -> None:
        self.examples, self._execution = examples, execution
        self._environment, self._rows = _whole(examples)
        self.in_memory = is_in_memory(self._environment)
        self._gathered: Batch | None = None
        self._workers = max(1, min(workers, n_cores()))
        self._seeded = execution is None or execution.seeded_by_step
        own_loaders = execution is not None and execution.own_loaders
        self._device = (execution.device or "cpu") if execution and own_loaders else "cpu"
        self.cached = own_loaders and self._seeded and pictures.has_standard_pictures(self._environment)

    @cached_property
    def _resident(self) -> Batch | None:
        """The split's own tensors on the GPU, if they are in memory and the whole dataset is likely to fit."""
        x, y = self._environment.tensors
        if not placement.fits(x.nbytes, 7 * x.nbytes, self._device):
            return None
        return x[self._rows].to(self._device), y[self._rows].to(self._device)

    @property
    def _of_plain_files(self) -> bool:
        kind = type(self._environment)
        return kind is Images or (kind is ImageFolder and self._environment.target_transform is None)

    @property
    def environment(self) -> Any:
        return self._environment

    @property
    def rows(self) -> Any:
        """The positions of its examples in their environment."""
        return self._rows.numpy()

    @property
    def frozen_outputs(self) -> Any:
        return STAND_INS.get(self._environment) if STAND_INS and not self.in_memory else None

    def projected(self) -> Any:
        """The pictures along the directions of `Sample.projected`, where the batches are no longer pictures."""
        return None if self.frozen_outputs is None else self.frozen_outputs.projected[self.rows]

    def __len__(self) -> int:
        return len(self.examples)

    def with_transform(self, transform: Any) -> "Split":
        environment = copy.copy(self._environment)
        environment.transform = transform
        return Split(Subset(environment, self._rows.tolist()), self._workers, self._execution)

    def _fetch(self, positions: Iterable[Tensor], seed: int, start: int = 0) -> Iterator[Batch]:
        """A batch for each of `positions`, from the one numbered `start`."""
        numbered = islice(enumerate(positions), start, None)
        if (outputs := self.frozen_outputs) is not None:
            return (outputs.batch(self._rows[wanted]) for _, wanted in numbered)
        if self.cached:
            wanted_rows = ((seed_hash(seed, number), self._rows[wanted]) for number, wanted in numbered)
            return pictures.pictures_of(self._environment, self._device).batches(
                wanted_rows, self._environment.transform
            )
        if self.in_memory and (resident := self._resident):
            places = (placement.sent(wanted, self._device) for _, wanted in numbered)
            return ((resident[0].index_select(0, rows), resident[1].index_select(0, rows)) for rows in places)
        if self.in_memory:
            x, y = self._environment.tensors
            chosen = (self._rows[wanted] for _, wanted in numbered)
            return ((x.index_select(0, rows), y.index_select(0, rows)) for rows in chosen)
        options: dict[str, Any] = {"num_workers": self._workers, "worker_init_fn": _outlast_a_stop}
        options["generator"] = torch.Generator().manual_seed(seed)
        if self._seeded:
            # Starting a worker costs more than one batch. But a fork's dataset may keep a file open once it is read.
            if isinstance(positions, tuple) and len(positions) == 1 and self._of_plain_files:
                options["num_workers"] = 0
            requests = ((seed_hash(seed, number), wanted.tolist()) for number, wanted in numbered)
            return _pairs(DataLoader(_SeededBatches(self.examples), None, sampler=requests, **options))
        # Each worker draws its augmentation from one sequence, so the way back to a batch is through all before it.
        lists = (wanted.tolist() for wanted in positions)
        return islice(_pairs(DataLoader(self.examples, batch_sampler=lists, **options)), start, None)

    def batch(self, positions: list[int]) -> Batch:
        """A batch of a split that is in memory."""
        return next(self._fetch([torch.tensor(positions)], seed=0))

    def at(self, batches: Sequence[Any]) -> Iterator[Batch]:
        """A batch for each array of positions."""
        return self._fetch([torch.as_tensor(positions) for positions in batches], seed=0)

    def in_order(self, batch_size: int, seed: int, limit: int | None = None) -> Iterator[tuple[Any, ...]]:
        """One pass over the split, or its first `limit` examples, as (x, y, positions)."""
        size = min(len(self), limit or len(self))
        positions = torch.arange(size).split(batch_size)
        if self.in_memory and size == len(self):
            # Gathered once for all passes, and again if a model has changed its input in place.
            if self._gathered is None or self._gathered[0]._version:
                self._gathered = next(self._fetch([torch.arange(size)], seed))
            batches: Iterable[Batch] = zip(*(part.split(batch_size) for part in self._gathered), strict=True)
        else:
            batches = self._fetch(positions, seed)
        for (x, y), wanted in zip(batches, positions, strict=True):
            yield x, y, wanted.numpy()

    def endless(self, batch_size: int, seed: int, weights: Tensor | None = None, start: int = 0) -> Iterator[Batch]:
        """Batches drawn with replacement, uniformly or by `weights`, from the one for step `start`."""
        draws = self._draws(batch_size, torch.Generator().manual_seed(seed), weights)
        # Only from the first batch on, since train.py makes its loaders before the network is known.
        yield from self._fetch(draws, seed + 1, start)

    def _draws(self, batch_size: int, generator: torch.Generator, weights: Tensor | None) -> Iterator[Tensor]:
        while True:
            count = 100 * batch_size
            if weights is None:
                yield from torch.randint(len(self), (count,), generator=generator).split(batch_size)
            else:
                yield from torch.multinomial(weights, count, True, generator=generator).split(batch_size)

    def by_domain(self, batch: Batch) -> list[Batch]:
        """A batch of `endless`, as an algorithm takes it."""
        return [batch]

    def labels(self) -> Tensor:
        if self._of_plain_files:
            return torch.tensor([label for _, label in self._environment.samples])[self._rows]
        return torch.cat([y for _, y, _ in self.in_order(EVAL_BATCH, seed=0)]).cpu()

    def balancing_weights(self) -> Tensor:
        """Weights under which every class present is drawn equally often."""
        labels = self.labels()
        return 1 / torch.bincount(labels)[labels].double()


class _SeededBatches(torch.utils.data.Dataset):
    """Each batch has a seed of its own, so it is the same whichever worker makes it, and whenever."""

    def __init__(self, examples: Any) -> None:
        self._examples = examples

    def __getitem__(self, request: tuple[int, list[int]]) -> Any:
        with forked_generators(request[0]):
            return default_collate([self._examples[position] for position in request[1]])


def _pairs(loader: DataLoader) -> Iterator[Batch]:
    for x, y in loader:  # noqa: UP028 (a loader gives lists)
        yield x, y


def _outlast_a_stop(worker: int) -> None:
    """A scheduler signals every process of a run. If a worker died of it, torch would break off the step."""
    if callable(signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(120))


def large_batch(input_shape: Sequence[int]) -> int:
    return min(2048, max(EVAL_BATCH, LARGE_BATCH_VALUES // torch.Size(input_shape).numel()))
