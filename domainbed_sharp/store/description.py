"""What run.json holds. docs/reference/formats.md describes each key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from domainbed_sharp.job.config import RunConfig
from domainbed_sharp.job.execution import Execution
from domainbed_sharp.job.protocol import DOMAINBEDS, Protocol
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.store.quantities import Quantity
from domainbed_sharp.store.schema import Version
from domainbed_sharp.store.warnings import WarningRecord
from domainbed_sharp.values import Count, Index

METHODS = ("ensemble", "soup", "greedy_soup")


class Stage(Enum):
    TRAINING = "training"
    MEASURING = "measuring"  # from the moment that the model is saved
    COMPLETE = "complete"


@dataclass(frozen=True)
class Progress:
    done: Index  # steps
    steps: Count
    seconds: float  # that those steps took, with their evaluations
    seconds_per_step: float  # as expected for the rest, with their evaluations
    saved: Index = 0  # the steps that the saved state holds


@dataclass(frozen=True)
class DataFingerprint:
    """A fingerprint of a dataset. `files` is the same for all runs on it; `tensors` may depend on the seed."""

    sizes: tuple[int, ...]
    files: str | None = None
    tensors: str | None = None
    # Of each environment, whole. Earlier releases lack them, so they play no part in equality.
    parts: tuple[str, ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class Member:
    """A run that an ensemble or a soup was made from."""

    run: str  # its folder's name
    stamp: str  # a fingerprint of its source accuracies and its seed, and of which file held its weights
    step: Index = 0
    choices: Index | None = 1  # the models among which its validation examples chose that step; None is unknown
    used: bool = False
    target: str | None = None  # a fingerprint of its target accuracies, and one of its weights; 0.2.0 has neither
    weights: str | None = None


@dataclass(frozen=True)
class Combination:
    method: str  # one of METHODS
    members: tuple[Member, ...]
    bn_batches: Count | None = None  # on which a soup's live BatchNorm was estimated, if it has any

    @property
    def label(self) -> str:
        return self.method.replace("_", " ")

    @property
    def candidates(self) -> float:
        """The predictors that could have come out. A greedy soup may also leave out each member."""
        optional = self.method == "greedy_soup"
        count = math.prod(float((member.choices or 1) + optional) for member in self.members)
        return int(count) if count < 2**53 else count


@dataclass(frozen=True)
class Cut:
    """Where a run stopped that its search did not keep."""

    step: Index  # at which the draws were compared
    keep: Count


@dataclass(frozen=True)
class Network:
    name: str | None = None  # with the tag of its pretraining
    configuration: dict[str, Any] | None = None  # of a network from a folder or the hub
    cached: bool = False  # whether the outputs of its frozen blocks stood in for the pictures
    bypassed: bool = False  # whether they did so only where its algorithm did not ask for the pictures
    commit: str | None = None  # of the hub's repository that its weights came from
    quick_gelu: bool | None = None  # of frozen features, where it was not the activation that their weights need


NEW_NETWORK = Network()


@dataclass(frozen=True)
class TestSet:
    """A further labelled folder on which the run was scored."""

    folder: str
    fingerprint: str
    classes: tuple[str, ...]
    size: Count


@dataclass(frozen=True)
class Description:
    """An `error` says that the run failed in its `stage`. Without a `job`, plain DomainBed trained the run,
    or it is `combined` from others."""

    format: Version
    engine: str = "domainbed"  # or "unknown", where the file is damaged
    execution: Execution = field(default_factory=lambda: Execution(loop="script"))
    stage: Stage | None = None
    error: str | None = None
    started: float = 0.0
    job: dict[str, Any] | None = None
    fork_flags: tuple[str, ...] = ()
    hook: HookSettings | None = None
    clean_hook: HookSettings | None = None
    quantities: dict[str, Quantity] = field(default_factory=dict)
    environments: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    data: DataFingerprint | None = None
    protocol: Protocol = DOMAINBEDS
    network: Network = NEW_NETWORK
    paused_at: float | None = None  # the share of its steps after which it has waited for its search to be cut
    cut: Cut | None = None
    untrained: bool = False
    fixed_head: bool = False  # whether the last layer did not train
    idle: dict[str, str] = field(default_factory=dict)  # why each of these hyper-parameters had no effect
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints of its code, part by part, and first weights
    domainbed_commit: str | None = None
    search: dict[str, str] | None = None  # a fingerprint of each hyper-parameter's random search
    versions: dict[str, str] = field(default_factory=dict)
    progress: Progress | None = None
    averager: dict[str, Any] = field(default_factory=dict)
    measured_weights: str | None = None  # a fingerprint of the model.pkl that `measure` read
    selected_step: Index | None = None
    start: str | None = None  # under --shared_start, a fingerprint of the first weights
    combined: Combination | None = None
    test_sets: dict[str, TestSet] = field(default_factory=dict)
    tracker_id: str | None = None
    warnings: tuple[WarningRecord, ...] = ()
    notes: tuple[str, ...] = ()  # on the few pictures that its splits share

    def config(self, args: Mapping[str, Any]) -> RunConfig:
        """The configuration of the run whose job, records or model file have these train arguments."""
        how = RunConfig(execution=self.execution, settings=self.hook or HookSettings(), protocol=self.protocol)
        return replace(how, fork_flags=self.fork_flags).with_args(args)
