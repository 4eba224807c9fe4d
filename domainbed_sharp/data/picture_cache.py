"""Pictures decoded once, resized to a square, and kept in one file that every run maps into its memory."""

import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from domainbed_sharp.data.environments import n_cores
from domainbed_sharp.data.reader import UNREADABLE, unreadable
from domainbed_sharp.errors import UserError, describe
from domainbed_sharp.records import files, locks, warnings
from domainbed_sharp.records.cache import cache_folder, label_entry
from domainbed_sharp.records.fingerprints import contents_print, digest

CHUNK = 256  # pictures
SPARE_BYTES = 2**28  # left free on the disk, for the runs themselves


@dataclass(frozen=True)
class Decoder:
    """Gives the same records as the cache does, by decoding them when they are asked for."""

    samples: list[tuple[str, int]]
    read: Callable[[str], Image.Image]
    side: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype([("size", "<i4", 2), ("pixels", "u1", (self.side, self.side, 3))])

    def __getitem__(self, rows: Any) -> NDArray:
        with ThreadPoolExecutor(n_cores()) as threads:  # Pillow releases the interpreter's lock
            return np.array(list(threads.map(self._decode, rows)), self.dtype)

    def _decode(self, row: int) -> tuple:
        path = self.samples[row][0]
        try:
            picture = self.read(path)
        except UNREADABLE as error:
            raise error if isinstance(error, UserError) else unreadable(path, error) from None
        return picture.size, np.asarray(picture.resize((self.side, self.side), Image.Resampling.BILINEAR))


def cached(decoder: Decoder) -> tuple[str, Any]:
    """A key for the pictures, and their records. Where no cache can be written, those are `decoder` itself."""
    contents = contents_print(decoder.samples)
    key = digest([contents, decoder.side, decoder.read.__module__, decoder.read.__name__])
    path = cache_folder() / "pictures" / f"{key}.bin"
    try:
        if not _is_whole(path, decoder):
            with locks.holding(path.with_suffix(".lock"), patience=math.inf):
                if not _is_whole(path, decoder):
                    _build(path, decoder, contents)
        return key, np.memmap(path, decoder.dtype, "r")
    except OSError as error:
        warnings.give(
            "no_cache",
            f"The pictures could not be cached ({error.strerror or describe(error)}), so they are decoded at every "
            "step. That is slower, and gives the same numbers.",
            "Run `dbsharp cache clear`, or point DBSHARP_CACHE at a larger disk.",
        )
        return key, decoder


def _is_whole(path: Path, decoder: Decoder) -> bool:
    with suppress(FileNotFoundError):
        return path.stat().st_size == len(decoder.samples) * decoder.dtype.itemsize
    return False


def _build(path: Path, decoder: Decoder, contents: str) -> None:
    for left_by_a_kill in path.parent.glob(f".{path.name}.*.tmp"):
        left_by_a_kill.unlink()
    count, needed = len(decoder.samples), len(decoder.samples) * decoder.dtype.itemsize
    if shutil.disk_usage(path.parent).free < needed + SPARE_BYTES:
        raise OSError(0, f"they need {needed / 1e9:.1f} GB in {path.parent}")
    # Written, and not mapped: a mapped file on a full disk kills the process.
    with files.replacing(path) as aside, aside.open("wb") as file:
        for chunk in _chunks(decoder, count):
            file.write(chunk.tobytes())
        file.flush()
        os.fsync(file.fileno())
        if contents_print(decoder.samples) != contents:
            raise UserError(f"The pictures beside {decoder.samples[0][0]} changed while they were read. Start again.")
        label_entry(path, decoder.samples, f"{decoder.side} pixels")


def _chunks(decoder: Decoder, count: int) -> Iterator[NDArray]:
    with tqdm(desc="caching pictures", total=count, unit="picture", file=sys.__stderr__, disable=None) as bar:
        if bar.disable:
            print(f"Caching {count:,} pictures, once for all runs.", file=sys.stderr)
        for start in range(0, count, CHUNK):
            yield decoder[range(start, min(count, start + CHUNK))]
            bar.update(min(CHUNK, count - start))
