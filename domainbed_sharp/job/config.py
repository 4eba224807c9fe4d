"""The one value that flags, a spec or a stored folder resolve into."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from domainbed_sharp.job.arguments import ARGUMENTS, PLACE_ARGS, TRAIN_DEFAULTS, Arguments, as_recorded
from domainbed_sharp.job.execution import Execution
from domainbed_sharp.job.options import picked
from domainbed_sharp.job.protocol import DOMAINBEDS, Protocol
from domainbed_sharp.job.seeds import Seeds, seed_hash
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.job.typed import parse_hparams

Config = TypeVar("Config", bound="RunConfig")


@dataclass(frozen=True)
class Title:
    """What tells the jobs of a sweep apart."""

    dataset: str
    algorithm: str
    test_envs: tuple[int, ...]
    hparams_seed: int
    trial_seed: int
    hparams: str | None = None

    def __str__(self) -> str:
        place = f"test_envs={list(self.test_envs)} hparams_seed={self.hparams_seed} trial_seed={self.trial_seed}"
        return " ".join([self.dataset, self.algorithm, place, *filter(None, [self.hparams])])


@dataclass(frozen=True)
class RunConfig(Arguments):
    execution: Execution = field(default_factory=Execution)
    settings: HookSettings = field(default_factory=HookSettings)
    protocol: Protocol = DOMAINBEDS  # which the catalogue finds once the dataset is known
    given: frozenset[str] = frozenset()  # the arguments that were set; for the others a fork's defaults apply
    fork_flags: tuple[str, ...] = ()  # as they were typed
    fork_args: Mapping[str, object] = field(default_factory=dict)  # as the fork's train.py read them

    def with_args(self: Config, args: Mapping[str, Any]) -> Config:
        """A copy with these train arguments, which have the form that flags or records give them."""
        own, theirs = picked(Arguments, args), {name: args[name] for name in args if name not in ARGUMENTS}
        return replace(self, **own, given=self.given.union(own), fork_args={**self.fork_args, **theirs})

    def with_(self: Config, **args: object) -> Config:
        return self.with_args(args)

    def without(self: Config, name: str) -> Config:
        return replace(self, **{name: ARGUMENTS[name].default}, given=self.given - {name})

    @property
    def typed(self) -> dict[str, Any]:
        """The hyper-parameters that --hparams sets."""
        return parse_hparams(self.hparams)

    @property
    def held_out(self) -> list[int]:
        """Every environment that is no source, the targets first."""
        return self.protocol.held_out or list(self.test_envs)

    def schedule(self, dataset: Any) -> tuple[int, int]:
        """The steps and the checkpoint frequency, which are the dataset's unless they were set."""
        return self.steps or dataset.N_STEPS, self.checkpoint_freq or dataset.CHECKPOINT_FREQ

    @property
    def seeds(self) -> Seeds:
        if not self.execution.shared_start:
            return Seeds(self.seed, self.seed, self.seed)
        group = self.dataset, sorted(self.held_out), self.trial_seed
        return Seeds(seed_hash("data", *group), seed_hash("weights", *group), self.seed)

    @property
    def given_args(self) -> dict[str, Any]:
        return {name: as_recorded(getattr(self, name)) for name in ARGUMENTS if name in self.given}

    @property
    def args(self) -> dict[str, Any]:
        """The train arguments as they were asked for, which are the `job` of run.json."""
        return TRAIN_DEFAULTS | self.given_args

    @property
    def record_args(self) -> dict[str, Any]:
        """The train arguments as DomainBed's records and model files have them."""
        own = {name: as_recorded(getattr(self, name)) for name in TRAIN_DEFAULTS}
        return {**own, "test_envs": self.held_out, **self.fork_args}

    @property
    def trained(self) -> dict[str, Any]:
        """The arguments that say what is trained, in one spelling."""
        what = {name: as_recorded(getattr(self, name)) for name in TRAIN_DEFAULTS if name not in PLACE_ARGS}
        what |= {"val_envs": sorted(self.val_envs)} if self.val_envs else {}
        return what | {"hparams": self.typed, "uda_holdout_fraction": self.uda_holdout_fraction or 0}

    @property
    def identity(self) -> str:
        """Equal for two sets of arguments that make the same run, however they are spelt."""
        return json.dumps(self.trained, sort_keys=True)

    @property
    def title(self) -> Title:
        return Title(self.dataset, self.algorithm, self.test_envs, self.hparams_seed, self.trial_seed, self.hparams)

    def __str__(self) -> str:
        return str(self.title)
