"""Paying once for a network's frozen blocks: their outputs are kept for a whole sweep."""

import copy
import math
import mmap
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from domainbed_sharp.data import pictures, placement, reader
from domainbed_sharp.data.environments import n_cores
from domainbed_sharp.data.fingerprints import file_samples, inputs_fingerprint
from domainbed_sharp.data.record_files import ensure, warn_uncached
from domainbed_sharp.data.splits import STAND_INS
from domainbed_sharp.errors import UserError
from domainbed_sharp.hook.run import Run
from domainbed_sharp.measures.readout import projection_matrix
from domainbed_sharp.networks.backbone import Tuned
from domainbed_sharp.networks.stand_in import StandIn
from domainbed_sharp.state.isolation import forked_generators
from domainbed_sharp.store import locks, warnings
from domainbed_sharp.store.cache import cache_folder
from domainbed_sharp.store.fingerprints import digest

CHUNK, CPU_CHUNK = 32, 8  # pictures; on a CPU, larger activations are paged in afresh at every layer
ROUNDING = 0.005  # by which float16 and another device may change an output, as a share of its norm


class Outputs:
    """One environment's outputs. They are computed as they are asked for, until `open` has mapped their file."""

    def __init__(self, environment: Any, album: "Album") -> None:
        featurizer, shape, device = album.featurizer, album.frozen.output_shape, album.device
        assert featurizer.frozen.prefix and shape
        self._album = album
        self.samples: list[tuple[str, int]] = file_samples(environment) or []
        self.first: int = sum(len(each.samples) for each in album.parts)  # the number of its first picture
        self.dtype = np.dtype(
            [("projected", "<f4", 3), ("output", "<f2" if featurizer.frozen.prefix.first else "<f4", shape)]
        )
        self._labels = torch.tensor([label for _, label in self.samples])
        self._read, self._featurizer, self._device = _Reader(environment), featurizer, device
        self.pictures = partial(self._read.for_training, device=device)
        self._records: Any = self
        self._map: mmap.mmap | None = None
        key = [inputs_fingerprint(environment), featurizer.frozen.fingerprint, featurizer.frozen.prefix, self.dtype]
        self.path = cache_folder() / "prefixes" / f"{digest([*key, repr(featurizer.network)])}.bin"

    def __getitem__(self, rows: Any) -> NDArray:
        x, records = self._read(rows), np.empty(len(rows), self.dtype)
        records["projected"] = x.flatten(1).numpy() @ projection_matrix(x[0].numel())
        with forked_generators():
            output = self._featurizer.frozen.output(self._featurizer.network, x.to(self._device)).cpu()
        if not output.isfinite().all():
            raise UserError("The frozen blocks' outputs do not fit into float16. Leave out --fast for this network.")
        records["output"] = output.numpy()
        return records

    def open(self, patience: float, detail: str) -> None:
        """The network's code is not in the file's name, so one picture is held against the file."""
        for _ in range(2):
            there = self.path.exists()
            chunk = CPU_CHUNK if self._device == "cpu" else CHUNK
            ensure(self.path, self, "outputs of the frozen blocks", detail, chunk, patience)
            with self.path.open("rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._records = np.frombuffer(self._map, self.dtype)
            stored, fresh = (
                each["output"].astype(float) for each in (self._records[:1], self[[0]] if there else self._records[:1])
            )
            if np.linalg.norm(stored - fresh) <= ROUNDING * np.linalg.norm(fresh):
                return
            self.path.unlink(missing_ok=True)

    @property
    def is_open(self) -> bool:
        return self._map is not None

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        x = StandIn.of(self._album, rows + self.first, self._device)
        return x, placement.sent(self._labels[rows], self._device)

    def outputs(self, rows: Tensor) -> Tensor:
        found = torch.from_numpy(self._records[rows.numpy()]["output"])
        self._release()
        return placement.sent(found, self._device).float().contiguous()

    @cached_property
    def projected(self) -> NDArray:
        parts = []
        for start in range(0, len(self.samples), 8 * CHUNK):
            rows = range(start, min(len(self.samples), start + 8 * CHUNK))
            x = None if self.is_open else self._read(rows).flatten(1).numpy()
            parts.append(self._records["projected"][rows] if x is None else x @ projection_matrix(x.shape[1]))
            self._release()
        return np.concatenate(parts)

    def _release(self) -> None:
        """The pages stay in the system's cache, and no longer count as this process's memory."""
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)


class Album:
    """All the pictures of a run, numbered through its environments."""

    def __init__(self, environments: list[Any], featurizer: Tuned, device: str) -> None:
        self.featurizer, self.device = featurizer, device
        self.frozen, self.shape, self.parts = featurizer.frozen, featurizer.frozen.input_shape, list[Outputs]()
        for environment in environments:
            self.parts.append(Outputs(environment, self))

    def pictures(self, numbers: Tensor) -> Tensor:
        return self._gathered(numbers, lambda part, rows: part.pictures(rows))

    def outputs(self, numbers: Tensor) -> Tensor:
        return self._gathered(numbers, Outputs.outputs)

    def _gathered(self, numbers: Tensor, read: Callable[[Outputs, Tensor], Tensor]) -> Tensor:
        owners = torch.bucketize(numbers, torch.tensor([part.first for part in self.parts]), right=True) - 1
        present, counts = owners.unique_consecutive(return_counts=True)
        stretches = zip(present.tolist(), numbers.split(counts.tolist()), strict=True)
        found = [read(self.parts[index], own - self.parts[index].first) for index, own in stretches]
        return found[0] if len(found) == 1 else torch.cat(found)


class _Reader:
    def __init__(self, environment: Any) -> None:
        self._environment = copy.copy(environment)  # so that the table of stand-ins does not keep its key alive

    def __call__(self, rows: Any) -> Tensor:
        with ThreadPoolExecutor(n_cores()) as threads:  # Pillow releases the interpreter's lock
            return torch.stack(list(threads.map(self._picture, rows)))

    def for_training(self, rows: Tensor, device: str) -> Tensor:
        if not pictures.has_standard_pictures(environment := self._environment):
            return placement.sent(self(rows.tolist()), device)
        return next(pictures.pictures_of(environment, device).batches([(0, rows)], environment.transform))[0]

    def _picture(self, row: int) -> Tensor:
        try:
            return self._environment[row][0]
        except reader.UNREADABLE as error:
            raise (
                error if isinstance(error, UserError) else reader.unreadable(self._environment.samples[row][0], error)
            ) from None


def cache_prefix(run: Run) -> bool:
    """Let the run's batches be stand-ins, which its frozen blocks answer from the cache. Says whether they are."""
    environments, featurizers = list(dict.fromkeys(split.environment for split in run.splits.values())), run.featurizers
    frozen = featurizers[0].frozen if featurizers else None
    if not (frozen and frozen.prefix and run.execution.own_loaders and all(map(_is_fixed, environments))):
        return False
    if frozen.input_shape != tuple(run.dataset.input_shape) or not frozen.is_intact(featurizers[0].network):
        warn_of_pictures(run.recipe.base)
        return False
    with forked_generators():
        first = run.sources().first_inputs(2)
        frozen.output_shape = frozen.output_shape or frozen.prepare(featurizers[0].network, first)
    if frozen.output_shape is None or first.dtype != torch.float32:
        cause = "This network cannot be run from the middle, so its frozen blocks are computed at every step."
        warnings.give("no_cache", cause, "That is slower, and changes no result.")
        return False
    outputs, frozen.met_pictures = Album(environments, featurizers[0], run.device).parts, False
    try:
        # First whichever environments no other run is at, so that runs which start together share the work.
        for patience, each in product((0, math.inf), outputs):
            with suppress(locks.Busy):
                if not each.is_open:
                    each.open(patience, f"{run.hparams.get('backbone') or 'own network'}, {run.hparams['tune']}")
    except OSError as error:
        warn_uncached(
            "outputs of the frozen blocks", error, "computed at every step. That is slower, and changes no result"
        )
    STAND_INS.update(zip(environments, outputs, strict=True))
    return True


def warn_of_pictures(base: str) -> None:
    cause = f"{base} changes its inputs or the frozen blocks, so it trains without their cache."
    warnings.give("no_cache", cause, "That is slower, and changes no result.")


def _is_fixed(environment: Any) -> bool:
    """Whether it is a folder of pictures that are not augmented."""
    if not (samples := file_samples(environment)):
        return False
    with forked_generators(0):
        before = _generators()
        label = environment[0][1]
        return _generators() == before and label == samples[0][1] and not getattr(environment, "target_transform", None)


def _generators() -> tuple:
    return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())
