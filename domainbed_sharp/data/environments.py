"""A dataset of several environments, in the form that DomainBed's train loop takes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch.utils.data import Subset

from domainbed_sharp.records.job import seed_hash


def n_cores() -> int:
    """The cores that this process may use, which under a scheduler is fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Environments:
    N_STEPS = 5001
    CHECKPOINT_FREQ = 100
    N_WORKERS = 0
    ENVIRONMENTS: Sequence[str] = ()
    HPARAMS_LIKE: ClassVar[str]  # DomainBed picks learning rates and batch sizes by a dataset's name

    datasets: list[Any]
    input_shape: tuple[int, ...]
    num_classes: int

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Mapping[str, Any]) -> None:
        """The signature with which the engines build a dataset."""

    @classmethod
    def environment_names(cls, root: str | None) -> list[str]:
        return list(cls.ENVIRONMENTS)

    def __getitem__(self, index: int) -> Any:
        return self.datasets[index]

    def __len__(self) -> int:
        return len(self.datasets)


def split_environments(dataset: Any, args: Mapping[str, Any]) -> dict[tuple[int, str], Subset]:
    """The splits that DomainBed makes, by (environment, split), in the order in which it evaluates them."""
    parts: dict[str, dict[int, list[int]]] = {"in": {}, "out": {}, "uda": {}}
    for env in range(len(dataset)):
        seed = seed_hash(args["trial_seed"], env)
        rest = np.random.RandomState(seed).permutation(len(dataset[env]))
        out, rest = np.split(rest, [int(len(rest) * args["holdout_fraction"])])
        if env in args["test_envs"]:
            # Shuffled again even when no example goes to the uda split.
            rest = rest[np.random.RandomState(seed).permutation(len(rest))]
            uda, rest = np.split(rest, [int(len(rest) * args["uda_holdout_fraction"])])
            if len(uda):
                parts["uda"][env] = uda.tolist()
        parts["in"][env], parts["out"][env] = rest.tolist(), out.tolist()
    return {
        (env, split): Subset(dataset[env], indices)
        for split, by_env in parts.items()
        for env, indices in by_env.items()
    }
