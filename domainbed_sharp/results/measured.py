"""A folder's measures and bounds, for each step that it has a record of."""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from domainbed_sharp.records.description import Description
from domainbed_sharp.records.files import Row, read_rows
from domainbed_sharp.records.folder import RunFolder
from domainbed_sharp.records.schema import Index, fitting
from domainbed_sharp.records.settings import HookSettings
from domainbed_sharp.results.run_data import TERMS, BoundValue, Measured, is_number
from domainbed_sharp.results.sharpness_table import SharpnessTable

NOTHING = Measured((), np.empty((0, 0)), {}, {}, ())
# Release 0.1.0 did not write a bound's settings into its row.
_PARTITIONED_THEN = ("robust", "robust_sharpness")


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
            splits = SharpnessTable(path, steps, max(*targets, *sources) + 1, warn)
            for name, values in splits.pooled(sources).items():
                columns[name + suffix], samples[name + suffix] = values, splits.sample(name)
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
            for place, row in _valid_bounds(path, warn):
                if place.loss == "zero_one" and place.env in targets and place.step in steps:
                    key = place.step, place.env, sys.intern(place.bound + suffix)
                    bounds.setdefault(key, _bound_value(key, row, hook))
    values = np.array(list(columns.values())).reshape(len(columns), len(steps)).T
    return Measured(tuple(map(sys.intern, columns)), values, reasons, samples, tuple(bounds.values()))


def _valid_bounds(path: Path, warn: Callable[[str], None]) -> list[tuple[_Bound, Row]]:
    rows = read_rows(path, warn)
    valid = [(place, row) for row in rows if (place := fitting(row, _Bound))]
    if len(valid) < len(rows):
        warn(f"{path}: left out {len(rows) - len(valid)} rows without a valid step, env, bound or loss.")
    return valid


def _bound_value(key: tuple[int, int, str], row: Row, hook: HookSettings) -> BoundValue:
    used = row.get("settings", hook.of_partition() if row["bound"] in _PARTITIONED_THEN else {})
    terms = row["terms"] if isinstance(row.get("terms"), dict) else {}
    given: list[Any] = [row.get("value"), *map(terms.get, TERMS)]
    value, *parts = (number if is_number(number) else math.nan for number in given)
    status, reads, reason = (sys.intern(str(row.get(name) or "")) for name in ("status", "reads", "reason"))
    return BoundValue(*key, value, status, reads, reason, sys.intern(repr([row.get("delta"), used])), tuple(parts))
