"""Tables as plain strings, before a format is chosen."""

import math
from dataclasses import dataclass, field

Section = tuple[str, list[list[str]]]  # a heading, which may be empty, and its rows


@dataclass
class Table:
    title: str
    columns: list[str]  # the first holds the rows' labels
    sections: list[Section]


@dataclass
class Document:
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def number(value: float, percent: bool = False, signed: bool = False) -> str:
    """One decimal for a percentage, as in DomainBed; otherwise three significant digits."""
    sign = "+" if signed else ""
    if math.isnan(value):
        return "-"
    value = 100 * value if percent else value
    if abs(value) >= 1e5:
        return f"{value:{sign}.1e}".replace("e+0", "e").replace("e+", "e")
    if percent or abs(value) >= 100:
        return f"{value:{sign}.{int(percent)}f}"
    return f"{value:{sign}#.3g}".rstrip(".")
