"""Warnings as data, so that they reach the tables and not only a log."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from domainbed_sharp.errors import counted

SHOWN = 5  # of the causes, rows or runs that one warning sums up


@dataclass(frozen=True)
class Place:
    """A cell of the tables, or without a `test_env` a whole row."""

    dataset: str
    algorithm: str
    test_env: str | None = None


@dataclass(frozen=True)
class WarningRecord:
    kind: str
    cause: str
    mend: str = ""
    cells: tuple[Place, ...] = ()
    runs: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows: dict[str, list[str]] = defaultdict(list)
        for cell in self.cells:
            rows[f"{cell.dataset} {cell.algorithm}"] += [cell.test_env] if cell.test_env else []
        places = [
            f"{row} on {', '.join(sorted(envs, key=lambda env: (len(env) * env.isdecimal(), env)))}" if envs else row
            for row, envs in rows.items()
        ]
        unnamed = [run for run in self.runs if run not in self.cause]
        count = counted(len(self.runs), "run")
        where = [f"Cells: {listed(places, '; ')}."] * bool(places) + [f"{count}: {listed(unnamed, most=3)}."] * bool(
            unnamed
        )
        return " ".join(filter(None, [self.cause, self.mend, *where]))

    def concerns(self, dataset: str | None, algorithm: str | None, test_env: str | None = None) -> bool:
        """Whether it concerns this cell, where None stands for any.

        A warning that could not be placed concerns none.
        """
        envs = self._envs.get((dataset, algorithm), ())
        return bool(envs) and (test_env is None or None in envs or test_env in envs)

    @cached_property
    def _envs(self) -> dict[tuple, set[str | None]]:
        found = defaultdict(set)
        for cell in self.cells:
            for row in product((None, cell.dataset), (None, cell.algorithm)):
                found[row].add(cell.test_env)
        return dict(found)


def listed(names: Iterable[str], between: str = ", ", most: int = SHOWN) -> str:
    """
    >>> listed("abcd", most=2)
    'a, b and 2 more'
    """
    every = list(names)
    return between.join(every[:most]) + f" and {len(every) - most} more" * (len(every) > most)


def summed(records: Iterable[WarningRecord]) -> list[WarningRecord]:
    """One record for all those of a kind that have the same mend."""
    groups: dict[tuple[str, str], list[WarningRecord]] = defaultdict(list)
    for record in records:
        groups[record.kind, record.mend].append(record)
    found = []
    for (kind, mend), group in groups.items():
        causes = list(dict.fromkeys(record.cause for record in group))
        cause = " ".join(causes[:SHOWN]) + f" There are {len(causes) - SHOWN} more like these." * (len(causes) > SHOWN)
        cells = tuple(dict.fromkeys(cell for record in group for cell in record.cells))
        found.append(WarningRecord(kind, cause, mend, cells, tuple(dict.fromkeys(r for g in group for r in g.runs))))
    return found


def show(records: Iterable[WarningRecord], level: str = "warning") -> None:
    for record in records:
        print(f"{level}: {record}", file=sys.stderr)


_listeners: list[Callable[[WarningRecord], None]] = []


def give(kind: str, cause: str, mend: str = "") -> None:
    """Print a warning inside a run, and tell the innermost listener, which keeps it in run.json."""
    record = WarningRecord(kind, cause, mend)
    show([record])
    if _listeners:
        _listeners[-1](record)


@contextmanager
def listening(listener: Callable[[WarningRecord], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()
