"""One run as it is read from its folder, and the values that its files may hold."""

import math
from dataclasses import dataclass, field
from typing import Any

from domainbed_sharp.records.files import Row


@dataclass
class RunData:
    path: str
    args: Row
    settings: Row  # what must agree for two runs to share a row of a table
    environments: list[str]
    finished: bool
    n_records: int
    rows: list[Row]  # one for each step and test environment
    bounds: list[Row] = field(default_factory=list)
    measures: dict[str, bool] = field(default_factory=dict)  # whether each was taken on a sample


def is_index(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_number(value: Any) -> bool:
    return (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) < 2**63)
