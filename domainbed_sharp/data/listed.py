"""A dataset that is a table of pictures, each with its class, its domain, and perhaps its split and its group."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from domainbed_sharp.data import reader
from domainbed_sharp.data.environments import Environments, n_cores
from domainbed_sharp.data.folders import Images
from domainbed_sharp.data.outline import Outline
from domainbed_sharp.data.transforms import SIDE
from domainbed_sharp.job.protocol import Protocol


@dataclass(frozen=True)
class PictureList:
    """The arrays have an entry for each picture, and all but `splits` and `subjects` hold indices."""

    paths: list[str]
    labels: NDArray
    domains: NDArray
    classes: list[str]
    splits: NDArray | None = None  # "train", "val" or "test"
    groups: NDArray | None = None  # -1 for a picture that counts in none
    subjects: NDArray | None = None  # their names


class Listed(Environments, ABC):
    CHECKPOINT_FREQ = 300
    HPARAMS_LIKE = "PACS"
    read = staticmethod(reader.read_picture)

    def __init__(
        self, root: str | None, test_envs: Sequence[int], hparams: Mapping[str, Any], protocol: Protocol | None = None
    ) -> None:
        self.table = table = self.read_table(root)
        protocol = protocol or Protocol(own_splits=table.splits is not None, subjects=table.subjects is not None)
        rows = self.environment_rows(root, protocol)
        self.ENVIRONMENTS, self.rows = list(rows), list(rows.values())
        self.OWN_SPLITS = protocol.own_splits and table.splits is not None
        self.BY_SUBJECT = protocol.subjects
        self.N_WORKERS, self.input_shape, self.num_classes = min(8, n_cores()), (3, SIDE, SIDE), len(table.classes)
        self.datasets = []
        for env, own in enumerate(self.rows):
            samples = list(zip((table.paths[row] for row in own.tolist()), table.labels[own].tolist(), strict=True))
            augment = hparams["data_augmentation"] and env not in test_envs
            self.datasets.append(Images(samples, table.classes, augment, self.read))

    @classmethod
    @abstractmethod
    def read_table(cls, root: str | None) -> PictureList: ...

    @classmethod
    @abstractmethod
    def outline(cls, root: str | None) -> Outline: ...

    @abstractmethod
    def environment_rows(self, root: str | None, protocol: Protocol) -> dict[str, NDArray]:
        """The table's rows for each environment, by its name."""

    @classmethod
    def environment_names(cls, root: str | None) -> list[str]:
        return list(cls.outline(root).names)

    def splits(self, env: int) -> NDArray:
        assert self.table.splits is not None
        return self.table.splits[self.rows[env]]

    def groups(self, env: int) -> NDArray | None:
        return None if self.table.groups is None else self.table.groups[self.rows[env]]

    def subjects(self, env: int) -> NDArray | None:
        return None if self.table.subjects is None else self.table.subjects[self.rows[env]]

    def domains(self, env: int) -> NDArray:
        return self.table.domains[self.rows[env]]
