"""classes.jsonl and confusion.jsonl, which are read only for the checkpoints that an output shows."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from domainbed_sharp.store.files import read_rows
from domainbed_sharp.store.folder import RunFolder
from domainbed_sharp.values import Index, fitting

T = TypeVar("T")


class Totals(msgspec.Struct):
    """The counts by class, and by bin of confidence."""

    n: list[Index]
    right: list[Index]
    bin_n: list[Index]
    bin_right: list[Index]
    bin_confidence: list[float]


class Confused(msgspec.Struct):
    label: Index = msgspec.field(name="class")
    predicted: list[Index]
    counts: list[Index]


def read_totals(run: str, step: int, env: int) -> Totals | None:
    found = _rows(RunFolder(run).classes, step, env, Totals)
    sound = (t for t in found if len(t.n) == len(t.right) and len(t.bin_n) == len(t.bin_right) == len(t.bin_confidence))
    return next(sound, None)


def read_confusion(run: str, step: int, env: int) -> list[Confused]:
    """Nothing, unless the rows hold every example of the split."""
    rows, totals = _rows(RunFolder(run).confusion, step, env, Confused), read_totals(run, step, env)
    sound = totals and all(
        len(r.predicted) == len(r.counts) and max([r.label, *r.predicted]) < len(totals.n) for r in rows
    )
    return rows if totals and sound and sum(sum(row.counts) for row in rows) == sum(totals.n) else []


def _rows(path: Path, step: int, env: int, model: type[T]) -> list[T]:
    rows: list[Any] = read_rows(path, lambda _: None) if path.is_file() else []
    return [
        found for row in rows if (row.get("step"), row.get("env")) == (step, env) and (found := fitting(row, model))
    ]
