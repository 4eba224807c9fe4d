"""The one check of whether runs may be put side by side.

A side states facts: of its settings, its code, its data, its network, or how one of its quantities was measured.
A fact's key begins with the name that a message gives it. Two sides differ only in a fact that both state, so
runs of plain DomainBed and of every release can stand together. What follows from a difference is the caller's to
say: another row, an empty cell, a warning or a refusal.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from domainbed_sharp.store.description import Description
from domainbed_sharp.store.quantities import Quantity
from domainbed_sharp.store.warnings import Place, WarningRecord, listed

Facts = dict[tuple, str]
CLASSES, FILES, DEALT = "the classes", "the files", "the examples that the seed dealt"


class Difference(NamedTuple):
    key: tuple
    values: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.key[0].removeprefix("hparams.")

    def __str__(self) -> str:
        return f"{self.name} ({listed(self.values, ' and ')})"


def differences(sides: Iterable[Facts]) -> list[Difference]:
    """
    >>> [str(each) for each in differences([stated({"lr": 1, "steps": 5}), stated({"lr": 2.0})])]
    ['lr (1 and 2)']
    """
    values: dict[tuple, dict[str, None]] = defaultdict(dict)
    for facts in sides:
        for key, value in facts.items():
            values[key][value] = None
    return [Difference(key, tuple(found)) for key, found in values.items() if len(found) > 1]


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The differences of two whole sets of settings, in words. What one of them lacks is unset there.

    >>> changes({"steps": 5, "hparams": {"lr": 0.1}}, {"steps": 5.0, "hparams": {"lr": 0.2, "tune": "head"}})
    ['lr was 0.1 and is now 0.2', 'tune was unset and is now "head"']
    """
    sides = dict(_leaves(before)), dict(_leaves(now))
    unset = {key: "unset" for side in sides for key in side}
    found = differences(unset | side for side in sides)
    return [f"{each.name} was {each.values[0]:.80} and is now {each.values[1]:.80}" for each in found]


def _leaves(values: Mapping[str, Any], *tables: str) -> Iterator[tuple[tuple, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, name, *tables)
        elif value is not None:
            yield (name, *tables), text(value)


def unequal_draws(dataset: str, draws: Mapping[str, int]) -> Iterator[WarningRecord]:
    """`draws` has the size of each algorithm's search."""
    if len(set(draws.values())) > 1:
        most, least = max(draws, key=draws.__getitem__), min(draws, key=draws.__getitem__)
        cause = (
            f"On {dataset}, {most} has {draws[most]} draws of hyper-parameters and {least} has {draws[least]}, "
            "which can bias their comparison."
        )
        cells = tuple(Place(dataset, name) for name in draws if draws[name] < draws[most])
        mend = "Give each the same --n_hparams, which is 1 by default with a grid."
        yield WarningRecord("unequal_draws", cause, mend, cells)


def agree(these: Facts, those: Facts) -> bool:
    """A quick check that two sides have no `differences`."""
    return all(those.get(key, value) == value for key, value in these.items())


def cohorts(sides: Iterable[Facts]) -> list[int]:
    """A number for each side, which is the same only for sides that agree."""
    known: list[Facts] = []
    numbers = []
    for facts in sides:
        numbers.append(number := next((n for n, other in enumerate(known) if agree(facts, other)), len(known)))
        known[number : number + 1] = [facts | (known[number] if number < len(known) else {})]
    return numbers


def stated(values: Mapping[str, Any]) -> Facts:
    return {(name,): text(value) for name, value in values.items()}


def of_quantity(quantity: Quantity) -> Facts:
    return stated(quantity.settings | {"version": quantity.version, "split": quantity.split})


def of_data(description: Description) -> Facts:
    """Down to the very examples, which on DomainBed's MNIST sets each seed deals anew."""
    if not (data := description.data):
        return {}
    parts = {f"the examples of {name}": part for name, part in zip(description.environments, data.parts, strict=False)}
    return stated({CLASSES: description.classes, FILES: [data.sizes, data.files], DEALT: data.tensors} | parts)


def text(value: Any) -> str:
    """JSON that is equal for equal values, also for 0 and 0.0."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)}: {text(v)}" for k, v in sorted(value.items()) if v is not None) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(text, value)) + "]"
    return _scalar_text(value)


@lru_cache(maxsize=2**16, typed=True)
def _scalar_text(value: Any) -> str:
    if value in ("True", "true"):  # as published commands spell a switch
        value = True
    if isinstance(value, float):
        # A drawn value differs in its last digit between machines.
        value = int(value) if value.is_integer() else float(f"{value:.13g}")
    return json.dumps(value)
