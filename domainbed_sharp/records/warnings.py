"""Warnings as data, so that they reach the tables and not only a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class WarningRecord:
    kind: str
    cause: str
    mend: str = ""

    def __str__(self) -> str:
        return f"{self.cause} {self.mend}".strip()


_listeners: list[Callable[[WarningRecord], None]] = []


def give(kind: str, cause: str, mend: str = "") -> None:
    """Print a warning, and tell the innermost listener."""
    record = WarningRecord(kind, cause, mend)
    print(f"warning: {record}", file=sys.stderr)
    if _listeners:
        _listeners[-1](record)


@contextmanager
def listening(listener: Callable[[WarningRecord], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()
