"""What a catalogue provides, and what is built on that in the same way for both."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from platform import python_version
from typing import Any

import torch
from torch import Tensor

from domainbed_sharp import __version__
from domainbed_sharp.algorithms import hparams as hparams_module
from domainbed_sharp.algorithms import optimization
from domainbed_sharp.algorithms.composite import Composite
from domainbed_sharp.algorithms.recipe import AVERAGERS, STEP_RULES, Recipe, every_hparam
from domainbed_sharp.algorithms.zero_shot import untrained_hparams
from domainbed_sharp.data.environments import Environments, split_environments
from domainbed_sharp.data.features import FrozenFeatures
from domainbed_sharp.data.fingerprints import has_subjects
from domainbed_sharp.data.folders import Folders
from domainbed_sharp.data.listed import Listed
from domainbed_sharp.data.outline import Outline
from domainbed_sharp.data.own_splits import PooledSplit, own_splits
from domainbed_sharp.data.splits import Batch, Split
from domainbed_sharp.data.transforms import MEAN, STD, imagenet_steps, replace_plain_transforms, resize_dataset
from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.host.code import function_fingerprints, plugin_fingerprints
from domainbed_sharp.job.config import Config, RunConfig
from domainbed_sharp.job.execution import Loop
from domainbed_sharp.job.protocol import Protocol
from domainbed_sharp.job.search import GRID_SEARCH, point_of, searched_grid
from domainbed_sharp.job.seeds import seed_hash
from domainbed_sharp.networks.factory import Networks
from domainbed_sharp.networks.plan import chosen_backbone
from domainbed_sharp.networks.python_modules import PythonModule
from domainbed_sharp.networks.sources import pretrained_fingerprints, source_of
from domainbed_sharp.state.isolation import forked_generators
from domainbed_sharp.store.description import NEW_NETWORK, Network
from domainbed_sharp.store.fingerprints import Fingerprints, digest

OF_TRAINING = (
    "tune",
    "lr",
    "weight_decay",
    "batch_size",
    "domains_per_step",
    "class_balanced",
    "freeze_bn",
    "nonlinear_classifier",
    GRID_SEARCH,
)
Key = tuple[int, str]
Streams = dict[Key, tuple[int, Tensor | None]]  # for each split that is trained on, its seed and its examples' weights


class Catalogue(ABC):
    name: str  # as --engine spells it
    checkout: Any = None
    bases: Mapping[str, type]
    datasets: Mapping[str, Any]

    @abstractmethod
    def base_hparams(self, base: str, dataset: str, seed: int | None) -> dict[str, Any]:
        """A base algorithm's defaults, or with a seed a random draw."""

    @abstractmethod
    def streams(self, splits: dict[Key, Split], config: RunConfig, hparams: Mapping[str, Any]) -> Streams:
        """How the native loop draws its batches."""

    @abstractmethod
    def evaluation_seed(self, seed: int, n_earlier: int) -> int:
        """What draws the augmentation in a checkpoint's evaluation."""

    @abstractmethod
    def accuracy(self, model: Any, batches: Iterable[Batch], device: str) -> float:
        """Leaves the model in training mode."""

    def loop(self, config: RunConfig) -> Loop:
        return config.execution.loop or "native"

    def explaining_faults(self, algorithm: str) -> AbstractContextManager[Any]:
        """A block in which a known fault of the catalogue's own code is reported as that."""
        return nullcontext()

    @abstractmethod
    def building_with(self, networks: Networks, hparams: Mapping[str, Any]) -> AbstractContextManager[Any]:
        """The block in which algorithms get their featurizers and heads from `networks`."""

    @contextmanager
    def building(
        self,
        hparams: Mapping[str, Any],
        pretrained: bool = True,
        algorithm: str = "ERM",
        networks: Networks | None = None,
    ) -> Iterator[Networks]:
        """The block in which algorithms are built and trained, on the network that `hparams` ask for."""
        ours = self.our_hparams(hparams, algorithm)
        with self.building_with(networks := networks or Networks(ours, pretrained), ours):
            yield networks

    def adopting(self, adopt: Callable[[Any], Any]) -> AbstractContextManager[Any]:
        """A block within `building` in which each featurizer that is built goes through `adopt`."""
        return nullcontext()

    def defaults(self) -> tuple[list[str], list[str]]:
        """The datasets and algorithms of a sweep that names none."""
        return ["RotatedMNIST5k"], ["ERM"]

    def launchers(self) -> dict[str, Any]:
        """Launchers of the catalogue's own, each a function of a list of shell commands."""
        return {}

    def check_data(
        self, dataset: str, data_dir: str | None, output_dir: str | None = None, uncorrected: Collection[str] = ()
    ) -> None:
        """Refuse early if the dataset's files are missing, or known to be unusable."""
        if issubclass(cls := self.dataset_class(dataset, uncorrected), Environments):
            cls.check(data_dir, output_dir)

    def has_own_pictures(self, dataset: str) -> bool:
        """Whether it is one of our datasets of photographs."""
        return issubclass(self.dataset_class(dataset), (Folders, Listed))

    def picture_folder(self, dataset: str) -> str | None:
        """Where in --data_dir the dataset's tree of domain/class/picture lies, if one can stand in for it."""
        return "" if self.has_own_pictures(dataset) else None

    def our_hparams(self, hparams: Mapping[str, Any], algorithm: str = "ERM") -> Mapping[str, Any]:
        """`hparams` without those of our keys that the catalogue has itself, and that are so not for us to read."""
        return hparams

    def why_unread(self, name: str, config: RunConfig, hparams: Mapping[str, Any]) -> str | None:
        """Why the catalogue's own code does not act on this hyper-parameter in this run, if it does not."""
        known = name in ("lr", "weight_decay", "batch_size", "class_balanced")
        return (
            None
            if known or (name == "data_augmentation" and self.has_own_pictures(config.dataset))
            else "nothing reads it"
        )

    def network_name(self, hparams: Mapping[str, Any], input_shape: tuple[int, ...]) -> str | None:
        """The name of the pretrained network that a run starts from, with its pretraining's tag where that is known."""
        spec = str(hparams.get("frozen_features") or hparams.get("backbone"))
        source = source_of(spec)
        return f"{spec.partition(':')[0]}:{source.full_name()}" if source and source.name else None

    def as_trained(self, config: Config) -> Config:
        """The run with what its dataset prescribes.

        ZeroShot takes one idle step, and drops whatever is about training.
        """
        outline = self.outline(config.dataset, config.data_dir)
        config = outline.with_defaults(config)
        if outline.needs_native_loop and self.checkout and not config.execution.loop:
            fast = replace(config, execution=replace(config.execution, fast=True))
            config = fast if self.loop(fast) == "native" else config
        if not self.recipe(config.algorithm).is_untrained:
            return config
        kept = untrained_hparams(config.typed, _of_training(self, config.dataset))
        return config.without("checkpoint_freq").with_(
            steps=1, hparams_seed=0, hparams=json.dumps(kept, sort_keys=True)
        )

    def open_dataset(self, config: RunConfig, hparams: Mapping[str, Any]) -> Any:
        cls = self.dataset_class(config.dataset, config.execution.uncorrected)
        protocol = [config.protocol] if issubclass(cls, Listed) else []
        return cls(config.data_dir, config.held_out, hparams, *protocol)

    def recipe(self, algorithm: str) -> Recipe:
        return Recipe.parse(algorithm, self.bases)

    def dataset_class(self, name: str, uncorrected: Collection[str] = ()) -> Any:
        if name not in self.datasets:
            raise UserError(unknown(f"dataset of the {self.name} engine,", name, self.datasets))
        cls = self.datasets[name]
        return cls.without(tuple(uncorrected)) if issubclass(cls, (Folders, Listed)) else cls

    def environment_names(self, dataset: str, data_dir: str | None) -> list[str]:
        cls = self.dataset_class(dataset)
        if hasattr(cls, "environment_names"):
            return cls.environment_names(data_dir)
        return [str(name) for name in cls.ENVIRONMENTS or ()]

    def outline(self, dataset: str, data_dir: str | None) -> Outline:
        if issubclass(cls := self.dataset_class(dataset), Listed):
            return cls.outline(data_dir)
        names = self.environment_names(dataset, data_dir)
        return Outline(names, getattr(cls, "OWN_SPLITS", False), subjects=has_subjects(cls))

    def protocol(self, config: RunConfig) -> Protocol:
        return self.outline(config.dataset, config.data_dir).protocol(config)

    def registry_hparams(self, algorithm: str, dataset: str, seed: int | None) -> dict[str, Any]:
        """The base's hyper-parameters and ours, before --hparams."""
        recipe, base = self.recipe(algorithm), self.host_base(algorithm)
        values = self.base_hparams(base, getattr(self.dataset_class(dataset), "HPARAMS_LIKE", dataset), seed)
        values = {name: hparams_module.plain(value) for name, value in values.items()}
        return values | hparams_module.draw(recipe.search_space(), dataset, seed)

    def drawn_hparams(self, config: RunConfig, algorithm: str, dataset: str, seed: int | None) -> dict[str, Any]:
        """The registry's draw. Where a grid is searched, it is the defaults with the run's point of the grid."""
        point = point_of(config.typed, config.hparams_seed)
        return self.registry_hparams(algorithm, dataset, None if point else seed) | point

    def hparams(self, config: RunConfig) -> dict[str, Any]:
        seed = seed_hash(config.hparams_seed, config.trial_seed) if config.hparams_seed else None
        return self.drawn_hparams(config, config.algorithm, config.dataset, seed) | config.typed

    def search(self, algorithm: str, dataset: str, typed: Mapping[str, Any] | None = None) -> dict[str, str]:
        """The hyper-parameters that a draw can change, each with a fingerprint of some of its draws."""
        if grid := searched_grid(typed or {}):
            return {name: digest(values)[:8] for name, values in grid.items()}
        defaults = self.registry_hparams(algorithm, dataset, None)
        draws = [self.registry_hparams(algorithm, dataset, seed) for seed in range(1, 17)]
        values = {name: [draw.get(name) for draw in draws] for name in defaults}
        # Rounded, since 10 ** x differs in its last digit between machines.
        return {
            name: digest(f"{value:.9g}" if isinstance(value, float) else value for value in drawn)[:8]
            for name, drawn in values.items()
            if any(value != defaults[name] for value in drawn)
        }

    def image_size(self, hparams: Mapping[str, Any]) -> int | None:
        """Our `image_size`, unless the catalogue has a hyper-parameter of that name, which it then acts on itself."""
        ours = hparams.get("image_size") and "image_size" not in self.base_hparams("ERM", "PACS", None)
        return hparams["image_size"] if ours else None

    def _fit_to_network(
        self, dataset: Any, hparams: Mapping[str, Any], kept: Network, uncorrected: Collection[str]
    ) -> None:
        """A pretrained model gets the size and the normalisation that it was trained with."""
        side = self.image_size(hparams)
        source = source_of(hparams.get("frozen_features") or chosen_backbone(hparams), kept)
        if source and (steps := imagenet_steps(dataset)) and (own := source.inputs()):
            own_side = side or own.side or dataset.input_shape[-1]
            unusual = (own.mean, own.std) != (MEAN, STD) or (not side and own_side != dataset.input_shape[-1])
            if unusual and len(own.mean) == 3 and (own.transform or "inputs" not in uncorrected):
                side = own_side
                for step in steps:
                    step.mean, step.std = own.mean, own.std
            if own.transform:
                resize_dataset(dataset, own_side)
                return replace_plain_transforms(dataset, own.transform(own_side))
        if side:
            resize_dataset(dataset, side)

    def _fitted_dataset(self, config: RunConfig, hparams: Mapping[str, Any], kept: Network) -> Any:
        dataset = self.open_dataset(config, hparams)
        self._fit_to_network(dataset, self.our_hparams(hparams, config.algorithm), kept, config.execution.uncorrected)
        return dataset

    def unaugmented_pictures(self, config: RunConfig, hparams: Mapping[str, Any], kept: Network = NEW_NETWORK) -> Any:
        return self._fitted_dataset(config, {**hparams, "data_augmentation": False}, kept)

    def make_dataset(self, config: RunConfig, hparams: Mapping[str, Any], kept: Network = NEW_NETWORK) -> Any:
        if not (frozen := hparams.get("frozen_features")):
            return self._fitted_dataset(config, hparams, kept)
        images = self.unaugmented_pictures(config, hparams, kept)
        # Forked, so that the run which fills the cache trains like those that find it full.
        with forked_generators():
            return FrozenFeatures(images, frozen, default_device(), kept)

    def split_examples(self, dataset: Any, config: RunConfig) -> dict[Key, Any]:
        return split_environments(dataset, config)

    def splits(self, dataset: Any, config: RunConfig, per_step: int = 0) -> dict[Key, Split]:
        """`per_step` are the domains that a step draws from a pooled source. With 0 it draws from all its pictures."""
        protocol, execution = config.protocol, config.execution
        examples = (own_splits if protocol.own_splits or protocol.subjects else self.split_examples)(dataset, config)
        found = {key: Split(own, dataset.N_WORKERS, execution) for key, own in examples.items()}
        if protocol.pooled and per_step:
            domains = getattr(dataset, "original", dataset).domains(0)
            found[0, "in"] = PooledSplit(examples[0, "in"], dataset.N_WORKERS, execution, domains, per_step)
        return found

    def make_algorithm(self, name: str, *signature: Any, **named: Any) -> Any:
        """The arguments are the base's own: DomainBed's four, and whatever a fork has added."""
        recipe = self.recipe(name)
        base = recipe.base_class(self.bases)(*signature, **named)
        hparams = named.get("hparams") or next((each for each in signature if isinstance(each, Mapping)), {})
        stepping = ours if optimization.acts_at_each_step(ours := self.our_hparams(hparams, name)) else None
        return Composite(base, recipe, hparams, stepping) if recipe.step_rule or recipe.averager or stepping else base

    def host_base(self, algorithm: str) -> str:
        """The catalogue's own algorithm that this one is built on."""
        base = self.recipe(algorithm).base
        return base if base in self.bases else "ERM"

    def code_fingerprints(self, config: RunConfig, with_script: bool = False) -> Fingerprints:
        """The fingerprints of the user's code that a run depends on. Changes to our own code are `corrections`."""
        recipe = self.recipe(config.algorithm)
        classes: list[Any] = [STEP_RULES.get(recipe.step_rule or ""), AVERAGERS.get(recipe.averager or "")]
        found = {label: value for cls in filter(None, classes) for label, value in plugin_fingerprints(cls).items()}
        source = source_of(config.typed.get("backbone"))
        if isinstance(source, PythonModule) and (place := source.file()):
            found |= function_fingerprints(*place, source.function)
        return found

    def inputs(self, config: RunConfig, hparams: Mapping[str, Any], with_script: bool = False) -> Fingerprints:
        """The `inputs` of run.json."""
        return self.code_fingerprints(config, with_script) | pretrained_fingerprints(
            self.our_hparams(hparams, config.algorithm)
        )

    def provenance(self) -> dict[str, Any]:
        """What run.json says of where the catalogue comes from."""
        versions = {"domainbed_sharp": __version__, "python": python_version()}
        versions |= {name: version(name) for name in ("torch", "torchvision", "numpy")}
        return {"domainbed_commit": None, "versions": versions, "threads": torch.get_num_threads()}


@cache
def _of_training(catalogue: Catalogue, dataset: str) -> set[str]:
    """The hyper-parameters of any one algorithm, those that ERM searches, and ours."""
    names = {name for each in catalogue.defaults()[1] for name in catalogue.registry_hparams(each, dataset, None)}
    names -= set(catalogue.registry_hparams("ERM", dataset, None)) - set(catalogue.search("ERM", dataset))
    return {*names, *(each.name for each in [*every_hparam(), *optimization.HPARAMS]), *OF_TRAINING}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
