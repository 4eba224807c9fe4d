"""Batches of photographs from the cache, for environments that use DomainBed's own transforms."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.datasets.folder import ImageFolder, default_loader

from domainbed_sharp.data import augmentation, placement
from domainbed_sharp.data.environments import n_cores
from domainbed_sharp.data.folders import Images
from domainbed_sharp.data.picture_cache import CHUNK, Decoder, cached
from domainbed_sharp.data.transforms import is_augmenting, is_standard, normalised

AHEAD = 2  # batches that each stream prepares while the network works

Request = tuple[int, Tensor]  # a seed, and rows of the environment
_opened: WeakKeyDictionary[Any, dict[tuple, "Pictures"]] = WeakKeyDictionary()
_on_device: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
_kept: dict[str, Tensor] = {}  # for the next run of this process


def has_standard_pictures(environment: Any) -> bool:
    """Whether we can make the very batches that it would. A fork's own reader or transform is left to itself."""
    plain = type(environment) is ImageFolder and environment.loader is default_loader
    known = type(environment) is Images or (plain and environment.target_transform is None)
    return known and is_standard(environment.transform)


def pictures_of(environment: Any, device: str) -> "Pictures":
    """All the splits of an environment share one set of pictures."""
    kinds = _opened.setdefault(environment, {})
    side = environment.transform.transforms[0].size[0]
    if (side, device) not in kinds:
        kinds[side, device] = Pictures(Decoder(environment.samples, environment.loader, side), device)
    return kinds[side, device]


class Pictures:
    def __init__(self, decoder: Decoder, device: str) -> None:
        self._device = device
        self._labels = torch.tensor([label for _, label in decoder.samples])
        key, self._records = cached(decoder)
        self._resident: Tensor | None = None
        if self._records is not decoder and device != "cpu":
            self._sizes = np.array(self._records["size"])
            self._resident = _resident(key, self._records["pixels"], device)

    def batches(self, requests: Iterable[Request], transform: Any) -> Iterator[tuple[Tensor, Tensor]]:
        augment, last = is_augmenting(transform), transform.transforms[-1]
        prepare = self._from_device if self._resident is not None else self._from_file
        work = ((seed, rows.numpy(), augment) for seed, rows in requests)
        # The device needs no help to keep ahead where it holds the pictures itself.
        prepared = (prepare(*each) for each in work) if self._resident is not None else _prefetched(prepare, work)
        for rows, pixels, drawn in prepared:
            chosen = torch.from_numpy(rows)
            if self._resident is not None:
                x = self._resident.index_select(0, placement.sent(chosen, self._device))
            else:
                x = placement.sent(torch.from_numpy(pixels), self._device)
            x = x.permute(0, 3, 1, 2)
            if drawn is not None:
                x = augmentation.augment_batch(x, placement.sent(torch.from_numpy(drawn), self._device))
            yield normalised(x, last.mean, last.std), placement.sent(self._labels[chosen], self._device)

    def _from_device(self, seed: int, rows: NDArray, augment: bool) -> tuple:
        return rows, None, augmentation.draw(self._sizes[rows], seed) if augment else None

    def _from_file(self, seed: int, rows: NDArray, augment: bool) -> tuple:
        records = self._records[rows]
        drawn = augmentation.draw(records["size"], seed) if augment else None
        if drawn is not None and self._device == "cpu":
            return rows, np.stack(list(map(augmentation.augment_one, records["pixels"], drawn))), None
        return rows, np.ascontiguousarray(records["pixels"]), drawn


def _resident(key: str, pixels: NDArray, device: str) -> Tensor | None:
    if key not in _on_device:
        if not placement.fits(pixels.nbytes, sum(each.nbytes for each in _on_device.values()), device):
            _kept.clear()  # which frees the pictures of earlier runs
        if not placement.fits(pixels.nbytes, sum(each.nbytes for each in _on_device.values()), device):
            return None
        try:
            _kept[key] = _on_device[key] = torch.empty(pixels.shape, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:  # another process has taken the room meanwhile
            return None
        for start in range(0, len(pixels), CHUNK):
            _kept[key][start : start + CHUNK].copy_(torch.from_numpy(np.array(pixels[start : start + CHUNK])))
    return _on_device[key]


def _prefetched(prepare: Callable[..., tuple], work: Iterable[tuple]) -> Iterator[tuple]:
    """Threads will do, since the draws use no global generator and Pillow releases the interpreter's lock."""
    threads = ThreadPoolExecutor(min(AHEAD, n_cores()))
    pending: deque[Future] = deque()
    try:
        for arguments in work:
            pending.append(threads.submit(prepare, *arguments))
            if len(pending) > AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
