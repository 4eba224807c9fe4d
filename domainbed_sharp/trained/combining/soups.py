"""The mean of several models' trained weights, built inside one model so that at most two more are in memory."""

import math
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from domainbed_sharp.algorithms import batch_norm
from domainbed_sharp.errors import UserError
from domainbed_sharp.hook.run import Run
from domainbed_sharp.host.catalogue import Catalogue
from domainbed_sharp.networks.trained_weights import fit_to, predicting_weights, set_weights
from domainbed_sharp.state.isolation import evaluating, forked_generators
from domainbed_sharp.state.weights import predicting_tensors, read_model_file, under_own_names


class Soup:
    """A soup in `run.algorithm`, which holds the first member.

    What plays no part in predictions stays that member's.
    """

    def __init__(self, run: Run, catalogue: Catalogue, bn_batches: int) -> None:
        self._run, self._catalogue, self._bn_batches, self._model = run, catalogue, bn_batches, run.algorithm
        self._x, self._count, self._live = run.sources().first_inputs(2), 1, set[str]()
        self._mean = {name: value.clone() for name, value in self._values().items()}

    def _values(self) -> dict[str, Tensor]:
        return {name: weight.value() for name, weight in predicting_weights(self._model, self._x).items()}

    @torch.no_grad()
    def _load(self, path: Path) -> None:
        fit_to(self._model, state := under_own_names(self._model, read_model_file(path)["model_dict"]))
        saved = self._model.state_dict().keys()  # a buffer may be left out of it
        with evaluating(self._model):
            read = predicting_tensors(self._model, self._x)
        for name in (name for name in read if name in saved):
            if name not in state or state[name].shape != read[name].shape:
                raise UserError(
                    f"{path} has another network than the soup's first member: its {name} differs. Fix the "
                    "hyper-parameters that shape the network with --hparams, and use --shared_start."
                )
            read[name].copy_(state[name])

    def _with(self, path: Path) -> dict[str, Tensor]:
        """The mean with one more member, which the model then holds."""
        self._load(path)
        mean = {}
        for name, value in self._values().items():
            # Frozen statistics are the same in every member, whatever its hyper-parameters say.
            if name.endswith("running_mean") and not value.equal(self._mean[name]):
                owner = name.rpartition(".")[0]
                self._live |= {owner} if isinstance(self._model.get_submodule(owner), _BatchNorm) else set()
            mean[name] = self._mean[name].lerp(value, 1 / (self._count + 1))
        set_weights(self._model, mean)
        return mean

    @property
    def has_live_batch_norm(self) -> bool:
        return bool(self._live)

    def _reestimate(self, n_batches: int) -> None:
        if self._live:
            batch_norm.reestimate_on_sources(self._model, sorted(self._live), self._run.sources(), n_batches)

    def _validation_accuracy(self) -> float:
        run, seed = self._run, self._catalogue.evaluation_seed(self._run.config.seed, 0)
        splits = (run.splits[env, "out"].in_order(run.eval_batch_size, seed) for env in run.source_envs)
        with forked_generators(seed):
            return fmean(
                self._catalogue.accuracy(self._model, ((x, y) for x, y, _ in batches), run.device) for batches in splits
            )

    def uniform(self, others: Iterable[Path]) -> list[Path]:
        """Adds all of `others`, and returns them."""
        added = []
        for path in others:
            self._mean, self._count = self._with(path), self._count + 1
            added.append(path)
        self._reestimate(self._bn_batches)
        return added

    def greedy(self, others: Iterable[Path]) -> list[Path]:
        """Adds, and returns, each of `others` with which the accuracy on the source out-splits does not fall."""
        added, best = list[Path](), self._validation_accuracy()
        for path in others:
            mean = self._with(path)
            self._reestimate(math.ceil(self._bn_batches / 10))
            if (accuracy := self._validation_accuracy()) >= best:
                added, best, self._mean, self._count = [*added, path], accuracy, mean, self._count + 1
            del mean
        set_weights(self._model, self._mean)
        if added:
            self._reestimate(self._bn_batches)
        return added
