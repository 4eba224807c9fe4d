"""The splits of a dataset that owns them or has subjects, and batches from a source of many domains."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Subset

from domainbed_sharp.data.fingerprints import environment_names, subjects_of
from domainbed_sharp.data.splits import Batch, Split
from domainbed_sharp.errors import UserError
from domainbed_sharp.job.config import RunConfig
from domainbed_sharp.job.execution import Execution
from domainbed_sharp.job.seeds import seed_hash
from domainbed_sharp.store import warnings
from domainbed_sharp.store.fingerprints import digest


def own_splits(dataset: Any, config: RunConfig) -> dict[tuple[int, str], Subset]:
    """Each is shuffled, since a readout takes a split's first examples for a random sample.

    Of a dataset's own splits, a held-out environment has an out-split only if it is a target with test and val rows.
    """
    protocol, original = config.protocol, getattr(dataset, "original", dataset)
    parts: dict[str, dict[int, NDArray]] = {"in": {}, "out": {}}
    to_cut: dict[int, NDArray] = {}
    for env, role in enumerate(protocol.roles):
        names = np.asarray(original.splits(env)) if protocol.own_splits else np.full(len(dataset[env]), "train")
        if len(names) != len(dataset[env]) or not {*np.unique(names)} <= {"train", "val", "test"}:
            raise UserError(f'{config.dataset}.splits({env}) must give "train", "val" or "test" for each example.')
        train, val, test, other = (
            np.random.RandomState(seed_hash(config.trial_seed, env)).permutation(np.flatnonzero(chosen))
            for chosen in (names == "train", names == "val", names == "test", names != "test")
        )
        if not protocol.own_splits or (role == "source" and not len(val)):
            to_cut[env] = train
        elif role == "source":
            parts["in"][env], parts["out"][env] = train, val
        elif role == "target" and len(test):
            parts["in"][env] = test
            parts["out"] |= {env: val} if len(val) else {}
        elif role != "unused":
            parts["in"][env] = other
    for env, held in _held_out(original, to_cut, config).items():
        parts["in"][env] = to_cut[env][~held]
        parts["out"] |= {env: to_cut[env][held]} if held.any() or protocol.roles[env] == "source" else {}
    if protocol.own_splits and to_cut:
        lacking = warnings.listed(environment_names(original)[env] for env in to_cut)
        cause = f"{lacking} has no val rows, so {config.holdout_fraction:.0%} of its train rows serve."
        warnings.give("splits", cause, "Mark some rows of each source as val.")
    elif protocol.own_splits and config.holdout_fraction != RunConfig.holdout_fraction:
        warnings.give("splits", "--holdout_fraction has no effect on a dataset's own splits.", "Leave it out.")
    return {
        (env, name): Subset(dataset[env], parts[name][env].tolist()) for name in parts for env in sorted(parts[name])
    }


def _held_out(dataset: Any, rows: dict[int, NDArray], config: RunConfig) -> dict[int, NDArray]:
    """For each of an environment's `rows`, whether it goes to the out-split.

    Subjects go whole, in an order that the trial draws for all environments, until each is nearest to its share.
    """
    subjects = {env: subjects_of(dataset, env) if config.protocol.subjects else None for env in rows}
    held = {env: np.arange(len(own)) < int(len(own) * config.holdout_fraction) for env, own in rows.items()}
    named = {env: own[rows[env]].tolist() for env, own in subjects.items() if own is not None}
    chosen: set[str] = set()
    for env, names in named.items():
        counts = Counter(names)
        order = sorted(counts, key=lambda name: digest([config.trial_seed, name]))
        if len(order) > 1:
            totals = np.cumsum([counts[name] for name in order[:-1]])
            chosen.update(order[: 1 + np.abs(totals - held[env].sum()).argmin()])
        elif config.protocol.roles[env] == "source":
            raise UserError(
                f"The source {environment_names(dataset)[env]} has one subject, so none can be held out to validate "
                "on. Join it with another domain."
            )
    return held | {env: np.array([name in chosen for name in names], bool) for env, names in named.items()}


class PooledSplit(Split):
    """Each step takes a batch from each of `per_step` domains, which are drawn alike and differ from one another."""

    def __init__(self, examples: Any, workers: int, execution: Execution, domains: NDArray, per_step: int) -> None:
        super().__init__(examples, workers, execution)
        self._domains = torch.from_numpy(np.unique(domains[self.rows], return_inverse=True)[1])
        self._members = self._domains.argsort(stable=True).split(self._domains.bincount().tolist())
        self.n_domains = min(per_step, len(self._members))

    def _draws(self, batch_size: int, generator: torch.Generator, weights: Tensor | None) -> Iterator[Tensor]:
        def draw(rows: Tensor) -> Tensor:
            if weights is None:
                return rows[torch.randint(len(rows), (batch_size,), generator=generator)]
            return rows[torch.multinomial(weights[rows], batch_size, True, generator=generator)]

        while True:
            chosen = torch.randperm(len(self._members), generator=generator)[: self.n_domains]
            yield torch.cat([draw(self._members[domain]) for domain in chosen.tolist()])

    def by_domain(self, batch: Batch) -> list[Batch]:
        return list(zip(*(part.chunk(self.n_domains) for part in batch), strict=True))

    def balancing_weights(self) -> Tensor:
        """The weights that balance the classes within each domain."""
        labels = self.labels()
        _, kinds, counts = (self._domains * (labels.max() + 1) + labels).unique(return_inverse=True, return_counts=True)
        return 1 / counts[kinds].double()
