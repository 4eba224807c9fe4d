"""The readouts of one checkpoint, arranged as the bounds take them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from domainbed_sharp.bounds.partitions import grid_cells, kmeans_cells
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.measures.losses import bounded_losses, cross_entropy, loss_ceiling
from domainbed_sharp.measures.readout import Readout, Sample


@dataclass
class Evidence:
    readouts: dict[tuple[int, str], Readout]
    sources: list[int]
    targets: list[int]
    settings: HookSettings
    candidates: float  # the models among which the source out-splits may have chosen this one
    n_parameters: int
    hides_domains: bool = False
    subjects: dict[tuple[int, str], NDArray] = field(
        default_factory=dict
    )  # of each example, where none is in two splits
    _kept: dict[Callable, Any] = field(default_factory=dict)

    @property
    def delta(self) -> float:
        return self.settings.delta

    @property
    def n_classes(self) -> int:
        return self.readouts[self.sources[0], "in"].n_classes

    def once(self, function: Callable, *arguments: Any) -> Any:
        """Compute only once a costly result that is the same for every target and loss."""
        if function not in self._kept:
            self._kept[function] = function(*arguments)
        return self._kept[function]

    def _sample(self, envs: list[int], split: str) -> Sample:
        samples: list[Any] = [self.readouts[env, split].sample for env in envs]
        return samples[0] if len(samples) == 1 else Sample.join(samples)

    @cached_property
    def train(self) -> Sample:
        return self._sample(self.sources, "in")

    @cached_property
    def holdout(self) -> Sample:
        return self._sample(self.sources, "out")

    def target(self, env: int) -> Sample:
        return self._sample([env], "in")

    @cached_property
    def head(self) -> tuple[NDArray, NDArray]:
        readout = self.readouts[self.sources[0], "in"]
        return readout.weight.double().numpy(), readout.bias

    def ceiling(self, loss: str) -> float | None:
        return loss_ceiling(loss, self.n_classes)

    def losses(self, sample: Sample, loss: str) -> NDArray:
        return bounded_losses(loss, sample.logits, sample.labels, cross_entropy(sample.logits, sample.labels))

    @property
    def n_cells(self) -> int:
        return self.settings.n_cells * (self.n_classes if self.settings.partition_labels else 1)

    def cells(self, env: int) -> tuple[NDArray, NDArray]:
        return self._cells[-1], self._cells[env]

    @cached_property
    def _cells(self) -> dict[int, NDArray]:
        """Each target's cells, and under -1 the source's. A target that could not be read has none."""
        samples = {env: self.target(env) for env in self.targets if not self.readouts[env, "in"].reason}
        if self.settings.partition == "kmeans":
            joined = np.concatenate([sample.features for sample in samples.values()])
            source, others = kmeans_cells(self.train.features, joined, n_cells=self.settings.n_cells)
        else:
            joined = np.concatenate([sample.projected for sample in samples.values()])
            source, others = grid_cells(self.train.projected, joined, self.settings.n_cells)
        ends = np.cumsum([len(sample.labels) for sample in samples.values()])
        cells = dict(zip([-1, *samples], [source, *np.split(others, ends[:-1])], strict=True))
        if self.settings.partition_labels:
            samples[-1] = self.train
            cells = {env: cells[env].astype(np.int64) * self.n_classes + samples[env].labels for env in cells}
        return cells
