"""What is known of a dataset's domains before it is opened, and which part each plays in a run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from domainbed_sharp.errors import refuse
from domainbed_sharp.job.config import Config, RunConfig
from domainbed_sharp.job.protocol import Protocol, Role

MAX_DOMAINS = 20  # of a manifest; with more, those of each role are pooled into one environment


@dataclass(frozen=True)
class Outline:
    names: Sequence[str]
    own_splits: bool = False
    splits: Sequence[frozenset[str]] | None = None  # those that each domain has rows of, if that is known
    test_envs: tuple[int, ...] = ()  # the domains that are meant for testing, if it has such
    val_envs: tuple[int, ...] = ()
    score: str | None = None  # a dataset with an official score takes no other targets
    pools: bool = False  # whether a run's environments are made from its domains by their roles
    pooled: bool = False  # whether its source is one environment of many domains
    subjects: bool = False
    doubts: tuple[str, ...] = ()  # about its splits or its subjects; they bar a new run, and an old one still opens

    @property
    def needs_native_loop(self) -> bool:
        return self.own_splits or self.pools or self.subjects

    def targets(self, val_envs: Sequence[int]) -> list[list[int]]:
        """The --test_envs of each run of a whole sweep."""
        if self.test_envs and self.pools:
            return [list(self.test_envs)]
        return [[env] for env in self.test_envs or range(len(self.names)) if env not in val_envs]

    def with_defaults(self, config: Config) -> Config:
        """Fill in the dataset's own targets and validation domains, where none were typed."""
        if self.test_envs and "test_envs" not in config.given:
            config = config.with_(test_envs=self.targets(())[0])
        own = [env for env in self.val_envs if self.score or env not in config.test_envs]
        return config.with_(val_envs=own) if own and not config.val_envs else config

    def protocol(self, config: RunConfig) -> Protocol:
        refuse(self.doubts, f"Cannot use {config.data_dir}")
        test, val = sorted(config.test_envs), sorted(set(config.val_envs))
        if not (val or self.needs_native_loop):
            return Protocol()
        roles = [self._role(env, test, val) for env in range(len(self.names))]
        refuse(self._problems(config, test, val, roles), f"Cannot split {config.dataset}")
        if self.pools:
            pools: tuple[Role, ...] = ("source", "validation", "target") if val else ("source", "target")
            return Protocol(
                pools, (len(pools) - 1,), self.own_splits, True, tuple(test), tuple(val), subjects=self.subjects
            )
        targets = tuple(env for envs in self.targets(val) for env in envs)
        return Protocol(tuple(roles), targets, self.own_splits, self.pooled, score=self.score, subjects=self.subjects)

    def _role(self, env: int, test: list[int], val: list[int]) -> Role:
        if env in test or env in val:
            return "target" if env in test else "validation"
        return "source" if self.splits is None or "train" in self.splits[env] else "unused"

    def _problems(self, config: RunConfig, test: list[int], val: list[int], roles: list[Role]) -> Iterator[str]:
        if not self.names:
            yield "It does not list its ENVIRONMENTS. Add them to its class."
        elif "source" not in roles:
            yield "No domain with rows to train on is left. Hold out fewer with --test_envs and --val_envs."
        if self.score and (test, val) != (list(self.test_envs), list(self.val_envs)):
            yield (
                f"Its official protocol tests on environment {self.test_envs[0]} and validates on {self.val_envs[0]}. "
                "Leave out --test_envs and --val_envs."
            )
        for env in val:
            if not 0 <= env < len(self.names):
                yield f"It has no validation environment {env}. They are numbered from 0 to {len(self.names) - 1}."
            elif self.splits and self.splits[env] == {"test"}:
                yield f"The validation domain {self.names[env]!r} has only test rows, which may choose no model."
        if config.uda_holdout_fraction:
            yield "--uda_holdout_fraction needs DomainBed's random splits and no validation domain. Leave it out."
