"""One run's network and examples, on which any weights can be tried."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from domainbed_sharp.algorithms import batch_norm
from domainbed_sharp.data import placement
from domainbed_sharp.data.fingerprints import environment_names
from domainbed_sharp.errors import UserError
from domainbed_sharp.hook.run import Run
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.measures.head import as_logits, logits_of
from domainbed_sharp.networks.heads import centred
from domainbed_sharp.networks.trained_weights import Weight, exposed, predicting_weights
from domainbed_sharp.state.devices import without_tf32
from domainbed_sharp.state.isolation import assign_weights, forked_generators, uncompiled, without_autocast
from domainbed_sharp.store.files import Row
from domainbed_sharp.trained.ensemble import Ensemble
from domainbed_sharp.trained.run import TrainedRun


def weights_of(trained: TrainedRun) -> dict[str, Weight]:
    if isinstance(trained.model, Ensemble):
        raise UserError(f"{trained.folder.path} is an ensemble, which has no weights of its own. Use a soup or a run.")
    return predicting_weights(trained.model, torch.zeros(2, *trained.input_shape, device=trained.execution.device))


class Surface:
    """The examples are the first of each in-split, which the trial's seed has shuffled. They are read once."""

    def __init__(
        self, trained: TrainedRun, run: Run, weights: dict[str, Tensor], n_examples: int, bn_batches: int | None
    ) -> None:
        self._run, self._model, self._bn_batches = run, trained.model, bn_batches
        self.weights, self._names = weights, environment_names(run.dataset)
        self._examples: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for env in (env for env, split in run.splits if split == "in"):
            batches = run.unaugmented((env, "in")).in_order(run.eval_batch_size, 0, n_examples)
            held = sum(x.nbytes for own in self._examples.values() for x, _ in own)
            resident = placement.fits(4 * n_examples * math.prod(trained.input_shape), held, run.device)
            self._examples[env] = [(x.to(run.device if resident else "cpu"), y.cpu()) for x, y, _ in batches]

    @torch.no_grad()
    def at(self, weights: list[Tensor]) -> Iterator[Row]:
        """A row for each domain. A loss that is not a number counts as infinite, and its example as an error."""
        run = self._run
        assign_weights(list(self.weights.values()), weights)
        if self._bn_batches:
            self._reestimate()
        for env, batches in self._examples.items():
            with forked_generators(0):
                logits = torch.cat(
                    [as_logits(logits_of(self._model.predict(x.to(run.device)))) for x, _ in batches]
                ).cpu()
            labels = torch.cat([y for _, y in batches])
            loss = F.cross_entropy(logits.double(), labels).item()
            right = (logits.argmax(1) == labels) & logits.isfinite().all(1)
            where = {"env": env, "env_name": self._names[env], "role": run.role(env)}
            yield where | {
                "n": len(labels),
                "loss": loss if math.isfinite(loss) else math.inf,
                "error": 1 - right.double().mean().item(),
            }

    def _reestimate(self) -> None:
        """Each batch mixes the sources, as those of training did."""
        self._model.train()
        live = batch_norm.unfrozen_names(self._model)
        self._model.eval()
        mixed = zip(*(self._examples[env] for env in self._run.source_envs), strict=False)
        inputs = (torch.cat([x for x, _ in parts]).to(self._run.device) for parts in islice(mixed, self._bn_batches))
        batch_norm.reestimate(self._model, live, inputs)


@contextmanager
def surface_of(trained: TrainedRun, n_examples: int, bn_batches: int | None) -> Iterator[Surface]:
    with trained.evaluating(HookSettings(), trained.step + 1) as run, uncompiled(), without_autocast(), without_tf32():
        read = weights_of(trained)
        with exposed(trained.model) as live, centred(trained.model):
            weights = {name: live.get(name, weight.sources[0]) for name, weight in read.items()}
            yield Surface(trained, run, weights, n_examples, bn_batches)


def variances_of(trained: TrainedRun) -> list[bool]:
    """For each of `weights_of`, whether it is a BatchNorm's running variance."""
    known = {layer.running_var for layer in trained.model.modules() if isinstance(layer, _BatchNorm)}
    return [weight.sources[0] in known for weight in weights_of(trained).values()]
