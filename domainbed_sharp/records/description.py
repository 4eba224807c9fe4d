"""What run.json holds. docs/formats.md describes each key."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from domainbed_sharp.records.execution import Execution
from domainbed_sharp.records.schema import Count, Index, Version
from domainbed_sharp.records.settings import HookSettings
from domainbed_sharp.records.warnings import WarningRecord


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
class DataPrint:
    """A fingerprint of a dataset. `files` is the same for all runs on it; `tensors` may depend on the seed."""

    sizes: tuple[int, ...]
    files: str | None = None
    tensors: str | None = None


@dataclass(frozen=True)
class Description:
    """An `error` says that the run failed in its `stage`. Without a `job`, plain DomainBed trained the run."""

    format: Version
    engine: str = "domainbed"
    fast: bool = False
    execution: Execution | None = None
    stage: Stage | None = None
    error: str | None = None
    started: float = 0.0
    job: dict[str, Any] | None = None
    fork_flags: tuple[str, ...] = ()
    hook: HookSettings | None = None
    clean_hook: HookSettings | None = None
    environments: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    data: DataPrint | None = None
    code: str | None = None
    domainbed_commit: str | None = None
    search: dict[str, str] | None = None  # a fingerprint of each hyper-parameter's random search
    revisions: dict[str, int] = field(default_factory=dict)  # of our algorithms and readers; 1 where absent
    versions: dict[str, str] = field(default_factory=dict)
    progress: Progress | None = None
    averager: dict[str, Any] = field(default_factory=dict)
    tracker_id: str | None = None
    warnings: tuple[WarningRecord, ...] = ()

    @property
    def executed(self) -> Execution:
        return self.execution or Execution.unrecorded(self.engine, self.fast)
