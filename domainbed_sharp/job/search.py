"""A searched grid. It travels inside --hparams, and --hparams_seed says which of its points a run takes."""

import math
from collections.abc import Mapping
from itertools import count
from typing import Any

from domainbed_sharp.errors import UserError

GRID_SEARCH = "grid_search"
GRID_POINT = "grid_point"  # of a draw that a wider grid has added, in place of the one that its number gives


def searched_grid(typed: Mapping[str, Any]) -> dict[str, list]:
    grid = typed.get(GRID_SEARCH, {})
    if not isinstance(grid, dict) or not all(isinstance(values, list) and values for values in grid.values()):
        raise UserError(f'{GRID_SEARCH} must hold lists of values, as in {{"lr": [0.001, 0.01]}}, not {grid!r:.80}.')
    return grid


def grid_size(grid: Mapping[str, list]) -> int:
    return math.prod(map(len, grid.values()))


def grid_point(grid: Mapping[str, list], draw: int) -> dict[str, Any]:
    """Draw 0 takes the first of each list. Every point comes once before any repeats, in an order that spreads them.

    >>> [grid_point({"a": [1, 2], "b": "xy"}, draw) for draw in range(2)]
    [{'a': 1, 'b': 'x'}, {'a': 2, 'b': 'y'}]
    """
    size = grid_size(grid)
    stride = next(n for n in count(size * 618 // 1000) if math.gcd(n, size) == 1)  # near the golden section
    index, point = draw * stride % size, {}
    for name, values in sorted(grid.items()):
        index, place = divmod(index, len(values))
        point[name] = values[place]
    return point


def without_point(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """The hyper-parameters as they are for every draw of the search."""
    return {name: value for name, value in hparams.items() if name != GRID_POINT}


def point_of(typed: Mapping[str, Any], draw: int) -> dict[str, Any]:
    grid = searched_grid(typed)
    point = typed.get(GRID_POINT, grid_point(grid, draw))
    if not isinstance(point, dict) or point.keys() != grid.keys():
        raise UserError(f"{GRID_POINT} must hold one value for each list of {GRID_SEARCH}, not {point!r:.80}.")
    return point
