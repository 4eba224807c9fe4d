"""A sharpness.jsonl as arrays by split, step and environment. A large sweep has millions of these rows."""

import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from domainbed_sharp.errors import counted
from domainbed_sharp.results.reading.run_data import Roles, is_number
from domainbed_sharp.store import migrate
from domainbed_sharp.store.files import MAX_LINE, decoded_whole, read_rows
from domainbed_sharp.store.quantities import CLASS_SCORES
from domainbed_sharp.values import Index, fitting

IN, OUT = 0, 1
_ABSENT = -np.inf  # which JSON cannot hold, unlike null


class _SplitRow(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    step: Index
    env: Index
    n: Index
    split: str
    role: str = ""
    reason: str | None = None
    diverged: bool | None = None


@cache
def _decoder(columns: tuple[str, ...]) -> msgspec.json.Decoder:
    """A decoder for rows with these further numbers, which it puts in the fields c0, c1 and so on."""
    fields: list[Any] = [(f"c{i}", float | None, msgspec.field(default=_ABSENT, name=c)) for i, c in enumerate(columns)]
    return msgspec.json.Decoder(msgspec.defstruct("Row", fields, bases=(_SplitRow,)))


@cache
def _numbers(count: int) -> attrgetter:
    return attrgetter("n", *(f"c{index}" for index in range(count)))


class SharpnessTable:
    """Its arrays have a last axis for the `names`. With `sparse`, the rows of other steps are passed over."""

    _expected: tuple[str, ...] = ()  # the columns of earlier files, which the next one most likely has too

    def __init__(self, path: Path, steps: list[int], roles: Roles, warn: Callable[[str], None], sparse: bool) -> None:
        columns = SharpnessTable._expected
        rows = _of_steps(path, steps, _decoder(columns)) if sparse else None
        if rows is None and (rows := decoded_whole(path, _decoder(columns))) is None:
            columns, rows = _read_carefully(path, warn)
            SharpnessTable._expected = tuple(dict.fromkeys(columns + SharpnessTable._expected))[:100]
        first = {step: index * roles.n_envs for index, step in enumerate(steps)}
        offset = {"in": 0, "out": len(steps) * roles.n_envs}
        placed = {
            offset[row.split] + first[row.step] + row.env: row
            for row in rows
            if row.env < roles.n_envs and row.step in first and row.split in offset
        }
        values: NDArray = np.full((2 * len(steps) * roles.n_envs, 1 + len(columns)), _ABSENT)
        if placed:
            values[list(placed)] = np.array(list(map(_numbers(len(columns)), placed.values())), float).reshape(
                len(placed), -1
            )
        absent = values == _ABSENT
        values[absent] = np.nan
        values = values.reshape(2, len(steps), roles.n_envs, -1)
        there = zip(("n", *columns), (~absent.all(0)).tolist(), strict=True)
        index = {name: place for place, (name, present) in enumerate(there) if present}
        self.names = [name for name in index if name != "n" and not name.endswith(("_n", "_stderr"))]
        self.values = values[..., [index[name] for name in self.names]]
        self.sizes = np.fmax(values[..., 0], values[..., index.get("split_n", 0)])
        self._counts = {name: values[..., index[f"{name}_n"]] for name in self.names if f"{name}_n" in index}
        self._sources = roles.sources

        self.reasons: dict[int, str] = {}  # by the step's index, why a measure of a source is null
        self.diverged = np.zeros(len(steps))
        for place, row in sorted(item for item in placed.items() if item[1].reason is not None):
            if row.env in roles.sources:
                self.reasons.setdefault(step := place // roles.n_envs % len(steps), row.reason)
                self.diverged[step] += migrate.diverged(row.diverged, row.reason)

    def pooled(self) -> NDArray:
        """The mean over the sources, by split and step. It is weighted by size, except for a score, as for accuracy."""
        weights = self.sizes[:, :, self._sources, None]
        weights = np.where([name in CLASS_SCORES for name in self.names], 1.0, weights)
        with np.errstate(all="ignore"):
            return (self.values[:, :, self._sources] * weights).sum(2) / weights.sum(2)

    def sample(self, name: str) -> int | None:
        """The most examples of an environment that a measure saw, unless it saw them all."""
        counts = self._counts.get(name)
        return int(np.nanmax(counts)) if counts is not None and (counts < self.sizes).any() else None


def _of_steps(path: Path, steps: list[int], decoder: msgspec.json.Decoder) -> list[Any] | None:
    """Find the steps' lines by bisection.

    That needs the file as we write it, ordered by the step that begins each line.
    """
    with (
        suppress(msgspec.DecodeError, ValueError, OSError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):

        def step_at(place: int) -> int:
            start = content.rfind(b"\n", 0, place) + 1
            return int(content[start : start + 30].partition(b",")[0].removeprefix(b'{"step":'))

        rows, end = [], 0
        for step in steps:
            start = bisect_left(range(len(content)), step, end, key=step_at)
            end = bisect_right(range(len(content)), step, start, key=step_at)
            own = decoder.decode_lines(content[start:end]) if end - start <= MAX_LINE else []
            if {row.step for row in own} != {step}:
                return None
            rows += own
        return rows
    return None


def _read_carefully(path: Path, warn: Callable[[str], None]) -> tuple[tuple[str, ...], list[Any]]:
    """A value that is no number counts as null."""
    rows = read_rows(path, warn)
    names = (name for name in dict.fromkeys(chain(*rows)) if name not in _SplitRow.__struct_fields__)
    columns = tuple(name for name in names if name.isprintable() and not {*name} & {*'"\\'})
    valid: list[Any] = []
    model: Any = _decoder(columns).type
    for row in rows:
        cleaned = {name: row[name] if is_number(row[name]) else None for name in columns if name in row}
        cleaned |= {name: row[name] for name in _SplitRow.__struct_fields__ if name in row and name != "role"}
        valid += filter(None, [fitting(cleaned, model)])
    if len(valid) < len(rows):
        warn(f"{path}: left out {counted(len(rows) - len(valid), 'row')} without a valid step, env, n or split.")
    return columns, valid
