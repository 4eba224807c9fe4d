"""A base algorithm with a step rule, an averager, a schedule or a margin."""

import copy
import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_sharp.algorithms import batch_norm, soundness
from domainbed_sharp.algorithms.interface import Minibatches, SourceDomains
from domainbed_sharp.algorithms.optimization import at_step
from domainbed_sharp.algorithms.recipe import AVERAGERS, STEP_RULES, Recipe
from domainbed_sharp.errors import UserError
from domainbed_sharp.networks.trained_weights import set_weights, weights_of
from domainbed_sharp.state.isolation import assign_buffer, evaluating, forked_generators
from domainbed_sharp.state.patching import patched
from domainbed_sharp.state.weights import copy_model

_OWN = ("base", "averaged", "hparams", "training")


class Composite(nn.Module):
    """Trains `base`, and predicts from the average once there is one.

    Its state dict is that of the predicting model, in the base's own form, so plain DomainBed can load it.
    What training needs beyond that is in its attributes, which a snapshot saves.
    """

    def __init__(
        self, base: Any, recipe: Recipe, hparams: Mapping[str, Any], stepping: Mapping[str, Any] | None = None
    ) -> None:
        """`stepping` has the schedule and the margin, where those hyper-parameters are ours and not a fork's."""
        super().__init__()
        self._stepping = stepping
        self.base = base
        self.hparams = hparams
        self._recipe = recipe
        self._rule = STEP_RULES[recipe.step_rule](hparams) if recipe.step_rule else None
        # Copied now: after a step, some algorithms hold tensors that cannot be.
        self.averaged = copy_model(base) if recipe.averager else None
        self._names = list(weights_of(base, every=True))
        self._step = 0
        self._stale = False
        self._averaging = False
        self._averaged_from: int | None = None

    def __getattr__(self, name: str) -> Any:
        """A fork's script may use its algorithm's own attributes and methods. They are those of what is trained."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "base" not in vars(self).get("_modules", ()):
                raise
            return getattr(self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A fork's script may also replace an attribute of the base, as by wrapping the network in DataParallel."""
        if name in _OWN or name.startswith("_") or "_averaged_from" not in vars(self):
            return super().__setattr__(name, value)
        if self.averaged is not None:
            twins = dict(self.averaged.named_modules())
            memo = {id(module): twins[path] for path, module in self.base.named_modules() if path in twins}
            setattr(self.averaged, name, copy.deepcopy(value, memo) if isinstance(value, nn.Module) else value)
        setattr(self.base, name, value)
        if not self._step:
            self._names = list(weights_of(self.base, every=True))

    def attach(self, sources: SourceDomains) -> None:
        """Hand over the source data, before the first update."""
        self._sources = sources
        if self._rule:
            self._rule.wraps_erm = self._recipe.traits.erm_update
        if self._rule and not self._recipe.traits.known:
            soundness.check_one_step(self._recipe.base, self.base, sources)
        if self._recipe.averager:
            self._averager = AVERAGERS[self._recipe.averager](self.hparams, sources.n_steps)
            self._averager.begin(self._weights())
            wanted = self.hparams[batch_norm.BN_BATCHES.name]
            self._most_batches = batch_norm.most_batches(self.base, wanted, sources.n_steps)

    def update(self, minibatches: Minibatches, *args: Any, **kwargs: Any) -> dict[str, float]:
        with at_step(self._step, self._sources.n_steps, self._stepping, self.base) if self._stepping else nullcontext():
            if self._rule:
                with patched(torch.amp.GradScaler, "scale", _refuse_scaling):
                    logged = self._rule.update(self.base, minibatches, *args, **kwargs)
            else:
                logged = self.base.update(minibatches, *args, **kwargs)
        if self.averaged is not None:
            self._averager.observe(self._step, list(self._weights().values()), self._validation_loss)
            self._stale = True
        self._step += 1
        return logged

    def _weights(self) -> dict[str, Tensor]:
        """The base's own weights, without those that training has added, such as Fish's inner network."""
        live = weights_of(self.base, every=True)
        return {name: live[name].value() for name in self._names}

    def summary(self) -> dict[str, Any]:
        return self._averager.summary() | {"first_step": self._averaged_from} if self.averaged is not None else {}

    def predict(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.predictor().predict(x, *args, **kwargs)

    def predictor(self) -> Any:
        if self._stale:
            self._stale = False
            self._load_average()
        return self.averaged if self._averaging else self.base

    def train(self, mode: bool = True) -> "Composite":
        self.predictor()  # while the base's modes still show which BatchNorm layers are frozen
        self.training = mode
        for model in self.children():
            # Not train(mode), which TRM does not take.
            model.train() if mode else model.eval()
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.predictor().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.predictor().load_state_dict(*args, **kwargs)

    def _load_average(self) -> None:
        average = self._averager.average()
        self._averaging = average is not None
        if average is None or self.averaged is None:
            return
        self._averaged_from = self._step - 1 if self._averaged_from is None else self._averaged_from
        set_weights(self.averaged, dict(zip(self._names, average, strict=True)))
        modules = dict(self.averaged.named_modules())
        for path, buffer in self.base.named_buffers():
            owner, _, name = path.rpartition(".")
            if owner in modules:
                assign_buffer(modules[owner], name, buffer)
        unfrozen = [name for name in batch_norm.unfrozen_names(self.base) if name in modules]
        if unfrozen:
            count = self.hparams[batch_norm.BN_BATCHES.name]
            count = count if self._step >= self._sources.n_steps else math.ceil(count / 10)
            batch_norm.reestimate_on_sources(self.averaged, unfrozen, self._sources, min(count, self._most_batches))

    @torch.no_grad()
    def _validation_loss(self) -> float:
        """The live model's cross-entropy on the source out-splits, each environment weighing the same."""
        sources = self._sources
        total = 0.0
        with forked_generators(sources.seed), evaluating(self.base):
            for split in sources.validation:
                for x, y, _ in split.in_order(sources.eval_batch_size, sources.seed):
                    logits = self.base.predict(x.to(sources.device))
                    total += F.cross_entropy(logits, y.to(sources.device), reduction="sum").item() / len(split)
        return total / len(sources.validation)


def _refuse_scaling(scaler: Any, loss: Tensor) -> Tensor:
    if scaler.is_enabled():
        raise UserError(
            "This algorithm scales its loss with a GradScaler, and a step rule would mix scaled and unscaled "
            "gradients. Take the scaler out and use --precision bf16, or use an averager alone."
        )
    return loss


def predictor_of(algorithm: Any) -> Any:
    """The module that an algorithm's predictions and state dict come from."""
    return algorithm.predictor() if isinstance(algorithm, Composite) else algorithm
