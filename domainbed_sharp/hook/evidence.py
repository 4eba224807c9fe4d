"""The readouts of one checkpoint, arranged as the bounds take them."""

import operator
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from domainbed_sharp.bounds.partitions import grid_cells, kmeans_cells
from domainbed_sharp.bounds.robustness import sharpness_terms
from domainbed_sharp.hook.run import Key, Run
from domainbed_sharp.measures.losses import Tally, bounded_losses, cross_entropy, loss_ceiling
from domainbed_sharp.measures.readout import Readout, Sample


class Evidence:
    """`candidates` counts the models among which the source out-splits may have chosen this one."""

    def __init__(self, run: Run, readouts: dict[Key, Readout], candidates: int, n_parameters: int) -> None:
        self.settings = run.settings
        self.delta = run.settings.delta
        self.sources, self.targets = run.source_envs, run.targets
        self.readouts = readouts
        self.candidates = candidates
        self.n_parameters = n_parameters

    def tally(self, envs: list[int], split: str, loss: str) -> Tally:
        return reduce(operator.add, (self.readouts[env, split].tallies[loss] for env in envs))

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
        return loss_ceiling(loss, len(self.head[0]))

    def losses(self, sample: Sample, loss: str) -> NDArray:
        return bounded_losses(loss, sample.logits, sample.labels, cross_entropy(sample.logits, sample.labels))

    @property
    def n_cells(self) -> int:
        return self.settings.n_cells * (len(self.head[0]) if self.settings.partition_labels else 1)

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
            cells = {env: cells[env].astype(np.int64) * len(self.head[0]) + samples[env].labels for env in cells}
        return cells

    @cached_property
    def sharpness_terms(self) -> dict[str, Any]:
        return sharpness_terms(self.train.features, self.train.labels, self._cells[-1], *self.head)
