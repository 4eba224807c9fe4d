"""How a bound tells the hook what it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto

from domainbed_sharp.bounds.bound import Bound
from domainbed_sharp.bounds.evidence import Evidence

Compute = Callable[[Evidence, int, str], Bound]


class Needs(Flag):
    LOGITS = 0  # which every predictor has
    HEAD = auto()  # a linear head, and its features
    HOLDOUT = auto()  # the source out-splits, on which the model may have been chosen
    CELLS = auto()  # the partition that the settings describe


@dataclass(frozen=True)
class Definition:
    compute: Compute  # of the evidence, an environment and a loss; its docstring describes the bound
    kind: Bound
    losses: tuple[str, ...]
    needs: Needs
    on_sources: bool  # whether each source environment gets a row too
    version: int  # of its method; the values of two versions are never pooled

    @property
    def stamp(self) -> dict[str, int]:
        return {"version": self.version} if self.version > 1 else {}


def defines(
    kind: Bound,
    needs: Needs = Needs.LOGITS,
    losses: tuple[str, ...] = ("zero_one",),
    on_sources: bool = False,
    version: int = 1,
) -> Callable[[Compute], Definition]:
    return lambda compute: Definition(compute, kind, losses, needs, on_sources, version)
