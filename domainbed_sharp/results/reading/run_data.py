"""One run as it is read from its folder. Nothing changes it afterwards."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from domainbed_sharp.errors import UserError
from domainbed_sharp.job.config import RunConfig
from domainbed_sharp.job.search import without_point
from domainbed_sharp.job.typed import parse_hparams
from domainbed_sharp.results.reading.metrics import LOGGED, Address
from domainbed_sharp.store.description import Cut, Description
from domainbed_sharp.store.files import Row
from domainbed_sharp.store.quantities import Quantity
from domainbed_sharp.store.warnings import WarningRecord
from domainbed_sharp.values import Index, fitting

T = TypeVar("T")
MAX_ENVIRONMENTS = 10_000
Environment = Annotated[int, msgspec.Meta(ge=0, lt=MAX_ENVIRONMENTS)]


class Slot(msgspec.Struct, frozen=True):
    """The train arguments that place a run in a table."""

    dataset: str
    algorithm: str
    test_envs: Annotated[tuple[Environment, ...], msgspec.Meta(min_length=1)]
    trial_seed: Index = 0
    hparams_seed: Index = 0

    @classmethod
    def of(cls, args: Any) -> "Slot | None":
        slot = fitting(args, cls)
        if slot is None or not (slot.dataset + slot.algorithm).isprintable():
            return None
        return msgspec.structs.replace(slot, test_envs=tuple(sorted(set(slot.test_envs))))

    @property
    def position(self) -> tuple[int, int, tuple[int, ...]]:
        """The run's position within its row."""
        return self.trial_seed, self.hparams_seed, self.test_envs


@dataclass(frozen=True)
class Wanted:
    """How much to read. A large sweep has hundreds of millions of numbers, of which an output shows few."""

    metrics: frozenset[str] | None = frozenset()  # besides the plain measures and bounds; None stands for all
    every_step: bool = True  # or only each run's last, and those with its best accuracies
    auto_lr: bool = False

    @cached_property
    def _addressed(self) -> set[str]:
        return {Address.of(metric).name for metric in self.metrics or ()}

    def addresses(self, name: str) -> bool:
        return self.metrics is None or name in self._addressed

    def logs(self, name: str) -> bool:
        return self.metrics is None or name in self.metrics or LOGGED + name in self.metrics


class Roles(NamedTuple):
    """The roles of a run's environments."""

    n_envs: int
    targets: list[int]
    sources: list[int]
    validation: list[int]


class BoundValue(NamedTuple):
    step: int
    test_env: int
    bound: str
    value: float
    status: str
    reads: str
    reason: str
    flag: str = ""  # why its assumption is in doubt
    counts: str = ""  # as JSON, if it reads the source out-splits; "null" where it has not stored them


@dataclass(frozen=True)
class Measured:
    """A run's numbers by address, apart from the accuracies by which DomainBed selects."""

    at: NDArray  # the indices of the steps that were read
    values: NDArray  # those steps × test environments × names
    names: tuple[str, ...] = ()
    reasons: dict[int, str] = field(default_factory=dict)  # why a measure is null, by the place in `at`
    samples: dict[str, int | None] = field(default_factory=dict)  # by measure, the size of its sample if it took one
    bounds: tuple[BoundValue, ...] = ()
    quantities: dict[str, Quantity] = field(default_factory=dict)  # of its measures and bounds

    def column(self, name: str) -> NDArray | None:
        return self.values[..., self.names.index(name)] if name in self.names else None

    def with_columns(self, columns: Mapping[str, NDArray]) -> "Measured":
        """Each has a row for each step, with one value or one for each test environment."""
        more = np.empty((*self.values.shape[:2], len(columns)))
        for index, column in enumerate(columns.values()):
            more[..., index] = column.reshape(len(self.at), -1)
        return replace(self, names=(*self.names, *columns), values=np.concatenate([self.values, more], axis=2))


@dataclass(frozen=True)
class RunData:
    path: str
    slot: Slot
    base: str  # the algorithm, or that of the members of an ensemble or a soup
    method: str  # by which those were combined
    seed: Any
    args: Row  # the other train arguments that say what is trained
    steps_asked: int | None  # None leaves it to the dataset
    checkpoint_freq: int | None
    holdout_fraction: float | None
    typed: Row  # --hparams
    hparams: Row  # as they were resolved
    description: Description
    environments: tuple[str, ...]
    finished: bool
    steps: NDArray
    target_in: NDArray  # accuracies: steps × test environments
    target_out: NDArray  # where a target has no out-split, its in-split stands in
    validation: NDArray  # for each step
    seconds: float  # that its steps took, without the evaluations
    measured: Measured
    diverged: NDArray  # for each step
    warnings: tuple[WarningRecord, ...]  # on this run alone, apart from those in its description

    @property
    def config(self) -> RunConfig:
        return self.description.config(self.args | msgspec.structs.asdict(self.slot) | {"seed": self.seed})

    @property
    def cut(self) -> Cut | None:
        return None if self.finished else self.description.cut


@dataclass(frozen=True)
class Absent:
    """A run that has no place in the tables yet."""

    path: str
    slot: Slot | None
    typed: Row
    error: str | None
    started: bool


def typed_hparams(args: Row) -> Row:
    given = args.get("hparams")
    try:
        return without_point(given if isinstance(given, dict) else parse_hparams(given))
    except (UserError, TypeError):
        return {"text": given}


def is_index(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_number(value: Any) -> bool:
    return (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) < 2**63)


def numbers(values: list[Any]) -> NDArray:
    """NaN for whatever is no finite number."""
    if (known := fitting(values, list[float | None])) is None:
        known = [value if is_number(value) else None for value in values]
    array = np.array(known, dtype=float)
    return np.where(np.isinf(array), np.nan, array)


_shared: dict[bytes, Any] = {}


def shared(table: T) -> T:
    """One object for all equal tables, since thousands of runs declare the same things."""
    return _shared.setdefault(msgspec.json.encode(table), table)
