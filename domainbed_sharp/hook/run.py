"""What a train loop tells the hook about a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray

from domainbed_sharp.algorithms.composite import predictor_of
from domainbed_sharp.algorithms.interface import SourceDomains
from domainbed_sharp.algorithms.recipe import Recipe
from domainbed_sharp.data.fingerprints import groups_of, subjects_of
from domainbed_sharp.data.splits import EVAL_BATCH, Split, large_batch
from domainbed_sharp.hook.candidates import Candidates, candidates
from domainbed_sharp.job.config import RunConfig
from domainbed_sharp.job.execution import Execution
from domainbed_sharp.job.protocol import Protocol, Role
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.measures import Measure, measures_of
from domainbed_sharp.measures.measure import Where
from domainbed_sharp.networks.backbone import Tuned
from domainbed_sharp.state.isolation import evaluating, forked_generators, preserved_buffers
from domainbed_sharp.store.description import Combination

Key = tuple[int, str]  # an environment and "in", "out" or "uda"


@dataclass
class Run:
    config: RunConfig
    hparams: dict[str, Any]
    recipe: Recipe
    algorithm: Any
    dataset: Any
    splits: dict[Key, Split]
    n_steps: int
    combined: Combination | None = None
    chunk_size: int | None = None  # for a predictor that cuts its own batches
    from_elsewhere: bool = False  # whether its first weights may have been trained on this very dataset
    spare: dict[Key, NDArray] = field(default_factory=dict, init=False)  # see Readout.spare
    _unaugmented: dict[Key, Split] = field(default_factory=dict, init=False)

    @property
    def settings(self) -> HookSettings:
        return self.config.settings

    @property
    def execution(self) -> Execution:
        return self.config.execution

    @property
    def protocol(self) -> Protocol:
        return self.config.protocol

    @property
    def device(self) -> str:
        return self.execution.device or "cpu"

    @property
    def targets(self) -> list[int]:
        return self.protocol.envs("target") or sorted(self.config.held_out)

    @property
    def source_envs(self) -> list[int]:
        return [env for env, split in self.splits if split == "in" and self.role(env) == "source"]

    def role(self, env: int) -> Role:
        """A further test set is numbered after the dataset's environments."""
        if env in self.targets or env >= len(self.dataset):
            return "target"
        return "validation" if env in self.config.held_out else "source"

    def where(self, key: Key) -> Where:
        """The split's name in a measure's `splits`. A validation domain counts as a target."""
        named: dict[str, Where] = {"in": "train", "out": "val"} if self.role(key[0]) == "source" else {"in": "target"}
        return named.get(key[1], "other")

    @cached_property
    def measures(self) -> dict[str, Measure]:
        return measures_of(self.settings.measures)

    def due(self, key: Key, selected: bool) -> dict[str, Measure]:
        where = self.where(key)
        return {name: each for name, each in self.measures.items() if each.is_due(where, selected)}

    @property
    def is_ensemble(self) -> bool:
        return bool(self.combined and self.chunk_size)

    @property
    def n_domains(self) -> int:
        """The number of domains of which each step has a batch."""
        return sum(self.splits[env, "in"].n_domains for env in self.source_envs)

    def groups(self, key: Key) -> NDArray | None:
        return self._of_examples(groups_of, key)

    def subjects(self, key: Key) -> NDArray | None:
        return self._of_examples(subjects_of, key)

    def _of_examples(self, column: Callable[[Any, int], NDArray | None], key: Key) -> NDArray | None:
        found = column(self.dataset, key[0]) if key[0] < len(self.dataset) else None
        return None if found is None else found[self.splits[key].rows]

    @property
    def hides_domains(self) -> bool:
        """Whether its features were trained not to show which domain an input is from."""
        return self.recipe.traits.hides_domains or self.config.task == "domain_adaptation"

    @property
    def featurizers(self) -> list[Tuned]:
        """The featurizers that were given, and not built by the catalogue."""
        models = getattr(self.algorithm, "members", None) if self.is_ensemble else None
        return [each for model in models or [self.algorithm] for each in model.modules() if isinstance(each, Tuned)]

    def candidates(self, n_checkpoints: int) -> Candidates:
        if self.combined:
            return Candidates(self.combined.candidates, all(member.choices for member in self.combined.members))
        return candidates(self.recipe, self.config, self.hparams, self.dataset, self.n_steps, max(1, n_checkpoints))

    def evaluated_size(self, key: Key, step: int) -> int:
        """How many of a split's examples are evaluated. No selection rule reads a source's in-split."""
        sampled = key[1] == "in" and self.role(key[0]) == "source" and step < self.n_steps - 1
        return min(len(self.splits[key]), (sampled and self.execution.eval_samples) or len(self.splits[key]))

    def record_key(self, key: Key) -> str:
        """A split's name in results.jsonl, where uda splits are numbered from 0 and not by environment."""
        env, split = key
        if split == "uda":
            env = [other for other in self.splits if other[1] == "uda"].index(key)
        return f"env{env}_{split}_acc"

    def sources(self) -> SourceDomains:
        return SourceDomains(
            train=[self.splits[env, "in"] for env in self.source_envs],
            validation=[self._validation(env) for env in self.source_envs],
            n_steps=self.n_steps,
            batch_size=self.hparams["batch_size"],
            eval_batch_size=self.eval_batch_size,
            seed=self.config.seed,
            device=self.device,
            balanced=bool(self.recipe.averager and self.hparams.get("class_balanced")),
        )

    def unaugmented(self, key: Key) -> Split:
        """A target is never augmented, so its transform serves."""
        if key not in self._unaugmented:
            split, plain = self.splits[key], getattr(self.dataset[self.targets[0]], "transform", None)
            augmented = plain is not None and repr(getattr(split.environment, "transform", plain)) != repr(plain)
            self._unaugmented[key] = split.with_transform(plain) if augmented else split
        return self._unaugmented[key]

    def _validation(self, env: int) -> Split:
        """SWAD's authors validate without augmentation."""
        return self.splits[env, "out"] if self.recipe.averager in (None, "SWA") else self.unaugmented((env, "out"))

    @property
    def eval_batch_size(self) -> int:
        return self.chunk_size or (EVAL_BATCH if self.batch_dependent else large_batch(self.dataset.input_shape))

    @cached_property
    def batch_dependent(self) -> bool:
        """Whether an example's prediction depends on its batch. Only a fork's algorithm needs the probe."""
        if self.recipe.traits.known:
            return self.recipe.traits.batch_dependent
        x, _, _ = next(self.splits[self.source_envs[0], "in"].in_order(4, seed=0, limit=4))
        first, second = (self._probe(batch, seed=0)[0] for batch in (x, torch.cat([x[:1], -x[1:]])))
        return not torch.allclose(first, second, rtol=1e-5, atol=1e-7, equal_nan=True)

    def predicts_at_random(self) -> bool:
        x, _, _ = next(self.splits[self.source_envs[0], "in"].in_order(4, seed=0, limit=4))
        return not torch.allclose(self._probe(x, seed=0), self._probe(x, seed=1), equal_nan=True)

    @torch.no_grad()
    def _probe(self, x: torch.Tensor, seed: int) -> torch.Tensor:
        model = predictor_of(self.algorithm)
        with forked_generators(seed), evaluating(model), preserved_buffers(model):
            return model.predict(x.to(self.device))

    def model_file(self, state: dict[str, Any]) -> dict[str, Any]:
        """`state` in the form of DomainBed's model.pkl."""
        return {
            "args": self.config.record_args,
            "model_input_shape": self.dataset.input_shape,
            "model_num_classes": self.dataset.num_classes,
            "model_num_domains": self.n_domains,
            "model_hparams": self.hparams,
            "model_dict": state,
            # Tells the loader whose ERM to build.
            **({"engine": "standalone"} if self.execution.engine == "standalone" else {}),
        }
