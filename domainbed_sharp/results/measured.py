"""A folder's measures and bounds, for each step that it has a record of."""

import math
import sys
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from domainbed_sharp.records.description import Description
from domainbed_sharp.records.files import Row, read_rows
from domainbed_sharp.records.folder import RunFolder
from domainbed_sharp.records.schema import Index, fitting
from domainbed_sharp.records.settings import HookSettings
from domainbed_sharp.results.run_data import TERMS, BoundValue, Measured, is_number, numbers

T = TypeVar("T", bound=msgspec.Struct)
NOTHING = Measured((), np.empty((0, 0)), {}, {}, ())
_NOT_MEASURES = ("step", "env", "split", "role", "n", "reason", "diverged")
# Release 0.1.0 wrote neither a bound's settings nor `diverged` into its rows.
_PARTITIONED_THEN = ("robust", "robust_sharpness")
_DIVERGED_THEN = "The model diverged"


class _Split(msgspec.Struct, gc=False):
    step: Index
    env: Index
    n: Index
    split: str


class _Bound(msgspec.Struct, gc=False):
    step: Index
    env: Index
    bound: str
    loss: str


def read_measured(
    folder: RunFolder,
    description: Description,
    steps: list[int],
    targets: list[int],
    sources: list[int],
    held_out: NDArray,
    warn: Callable[[str], None],
) -> Measured:
    """`held_out` has the accuracies on the sources' out-splits, a row for each step."""
    columns: dict[str, NDArray] = {}
    reasons: dict[int, str] = {}
    samples: dict[str, int | None] = {}
    bounds: dict[tuple, BoundValue] = {}
    for clean, suffix in ((False, ""), (True, "_clean")):
        if (path := folder.rows_file("sharpness", clean)).is_file():
            splits = _Splits(_valid_rows(path, _Split, warn), steps, max(*targets, *sources) + 1)
            for name in splits.measures():
                columns[name + suffix], samples[name + suffix] = splits.pooled(name, sources), splits.sample(name)
            found, diverged = splits.reasons(sources)
            reasons |= found
            columns["diverged"] = np.fmax(columns.get("diverged", 0), diverged)
            if (sizes := splits.out_sizes[:, sources]).all(1).any():
                with np.errstate(all="ignore"):
                    spread = np.sqrt((held_out * (1 - held_out) / sizes).sum(1)) / len(sources)
                columns["val_stderr"] = np.where(sizes.all(1), spread, columns.get("val_stderr", np.nan))
            if not clean and "relative_flatness" in columns:
                columns |= {f"env{e}_relative_flatness": v for e, v in enumerate(splits.grid("relative_flatness").T)}
        if (path := folder.rows_file("bounds", clean)).is_file():
            hook = (description.clean_hook if clean else description.hook) or HookSettings()
            for place, row in _valid_rows(path, _Bound, warn):
                if place.loss == "zero_one" and place.env in targets and place.step in steps:
                    key = place.step, place.env, sys.intern(place.bound + suffix)
                    bounds.setdefault(key, _bound_value(key, row, hook))
    values = np.array(list(columns.values())).reshape(len(columns), len(steps)).T
    return Measured(tuple(map(sys.intern, columns)), values, reasons, samples, tuple(bounds.values()))


def _valid_rows(path: Path, model: type[T], warn: Callable[[str], None]) -> list[tuple[T, Row]]:
    rows = read_rows(path, warn)
    places: list[Any] = fitting(rows, list[model]) or [fitting(row, model) for row in rows]  # type: ignore[valid-type]
    valid = [pair for pair in zip(places, rows, strict=True) if pair[0] is not None]
    if len(valid) < len(rows):
        warn(f"{path}: left out {len(rows) - len(valid)} rows without a valid {' or '.join(model.__struct_fields__)}.")
    return valid


class _Splits:
    """The rows of sharpness.jsonl, by step and environment."""

    def __init__(self, rows: list[tuple[_Split, Row]], steps: list[int], n_envs: int) -> None:
        self._shape = len(steps), n_envs
        first = {step: index * n_envs for index, step in enumerate(steps)}
        self._in: list[Row] = [{}] * (len(steps) * n_envs)
        out_sizes = [0] * len(self._in)
        for place, row in rows:
            if place.env < n_envs and place.step in first:
                if place.split == "in":
                    self._in[first[place.step] + place.env] = row
                elif place.split == "out":
                    out_sizes[first[place.step] + place.env] = place.n
        self.out_sizes = np.reshape(out_sizes, self._shape)
        self._keys = dict.fromkeys(chain.from_iterable(self._in))
        self._sizes = np.fmax(self.grid("n"), self.grid("split_n")) if "split_n" in self._keys else self.grid("n")

    def grid(self, name: str) -> NDArray:
        return numbers([row.get(name) for row in self._in]).reshape(self._shape)

    def measures(self) -> list[str]:
        return [name for name in self._keys if name not in _NOT_MEASURES and not name.endswith(("_n", "_stderr"))]

    def pooled(self, name: str, sources: list[int]) -> NDArray:
        """A run's measure is that of its pooled source in-splits: the mean over them, weighted by size."""
        sizes = self._sizes[:, sources]
        with np.errstate(all="ignore"):
            return np.where(sizes.all(1), (self.grid(name)[:, sources] * sizes).sum(1) / sizes.sum(1), np.nan)

    def sample(self, name: str) -> int | None:
        return int(np.nan_to_num(self.grid(f"{name}_n")).max()) if f"{name}_n" in self._keys else None

    def reasons(self, sources: list[int]) -> tuple[dict[int, str], NDArray]:
        """By the step's index, why a measure of a source is null; and whether the model had diverged."""
        found, diverged = dict[int, str](), np.zeros(self._shape[0])
        for index, row in enumerate(self._in) if "reason" in self._keys else ():
            step, env = divmod(index, self._shape[1])
            if env in sources and "reason" in row:
                found.setdefault(step, str(row["reason"]))
                diverged[step] += row.get("diverged", found[step].startswith(_DIVERGED_THEN)) is True
        return found, diverged


def _bound_value(key: tuple[int, int, str], row: Row, hook: HookSettings) -> BoundValue:
    used = row.get("settings", hook.of_partition() if row["bound"] in _PARTITIONED_THEN else {})
    terms = row["terms"] if isinstance(row.get("terms"), dict) else {}
    given: list[Any] = [row.get("value"), *map(terms.get, TERMS)]
    value, *parts = (number if is_number(number) else math.nan for number in given)
    status, reads, reason = (sys.intern(str(row.get(name) or "")) for name in ("status", "reads", "reason"))
    return BoundValue(*key, value, status, reads, reason, sys.intern(repr([row.get("delta"), used])), tuple(parts))
