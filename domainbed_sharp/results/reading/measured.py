"""A folder's measures and bounds, for each step that it has a record of."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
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
from domainbed_sharp.records.warnings import WarningRecord
from domainbed_sharp.results.reading.run_data import TERMS, BoundValue, Measured, RunData, is_number
from domainbed_sharp.results.reading.sharpness_table import SharpnessTable

NOTHING = Measured((), np.empty((0, 0)), {}, {}, ())
# Release 0.1.0 did not write a bound's settings into its row.
_PARTITIONED_THEN = ("robust", "robust_sharpness")
_FIRST_CRITIC = (
    "It is the bound of release 0.1.0, which can fall below the error with two or three classes, or with hundreds. "
    "`dbsharp measure --overwrite` replaces it."
)
_OF_THE_TARGET = "calibration_error"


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
    on_targets: dict[str, NDArray] = {}
    for clean, suffix in ((False, ""), (True, "_clean")):
        if (path := folder.rows_file("sharpness", clean)).is_file():
            splits = SharpnessTable(path, steps, max(*targets, *sources) + 1, warn)
            for name, values in splits.pooled(sources).items():
                if name != _OF_THE_TARGET:
                    columns[name + suffix], samples[name + suffix] = values, splits.sample(name)
                elif not clean:
                    on_targets[name] = splits.grid(name)[:, targets]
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
    return Measured(tuple(map(sys.intern, columns)), values, reasons, samples, tuple(bounds.values()), on_targets)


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
    status, reads, reason, flag = (sys.intern(str(row.get(key) or "")) for key in ("status", "reads", "reason", "flag"))
    version = 2 if isinstance(used, dict) and used.get("version", 1) != 1 else 1
    flag = flag or _FIRST_CRITIC * (row["bound"] == "disagreement" and version == 1)
    settings = sys.intern(repr([row.get("delta"), used]))
    return BoundValue(*key, value, status, reads, reason, settings, tuple(parts), flag, version)


def versions_apart(runs: list[RunData]) -> tuple[list[RunData], list[WarningRecord]]:
    """Where the runs hold two versions of a bound, the older becomes NAME_v1, so that nothing can pool them."""
    present = {(bound.bound, bound.version) for run in runs for bound in run.measured.bounds}
    mixed = sorted(name for name, version in present if version > 1 and (name, 1) in present)
    if not mixed:
        return runs, []

    def renamed(run: RunData) -> RunData:
        own = (
            b._replace(bound=f"{b.bound}_v1") if b.bound in mixed and b.version == 1 else b for b in run.measured.bounds
        )
        return replace(run, measured=replace(run.measured, bounds=tuple(own)))

    cause = f"Some runs have {' and '.join(mixed)} as release 0.1.0 computed them, which are kept apart as NAME_v1."
    return list(map(renamed, runs)), [
        WarningRecord("bound_settings", cause, "Run `dbsharp measure --overwrite` on those.")
    ]
