"""What a catalogue provides, and what is built on that in the same way for both."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib.metadata import version
from platform import python_version
from typing import Any, Literal

import torch
from torch import Tensor

from domainbed_sharp import __version__
from domainbed_sharp.algorithms import hparams as hparams_module
from domainbed_sharp.algorithms.composite import Composite
from domainbed_sharp.algorithms.recipe import AVERAGERS, STEP_RULES, Recipe
from domainbed_sharp.catalogues.code import plugin_prints
from domainbed_sharp.data.environments import Environments, split_environments
from domainbed_sharp.data.features import FrozenFeatures
from domainbed_sharp.data.splits import Batch, Split
from domainbed_sharp.data.transforms import MEAN, STD, imagenet_steps, resize_dataset
from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.networks.backbone import chosen_backbone, pretrained_prints
from domainbed_sharp.networks.timm_models import own_inputs
from domainbed_sharp.records import revisions
from domainbed_sharp.records.execution import Execution
from domainbed_sharp.records.fingerprints import Fingerprints, digest
from domainbed_sharp.records.job import Job, parse_hparams, seed_hash
from domainbed_sharp.records.search import grid_point, searched_grid
from domainbed_sharp.state.isolation import forked_generators

Key = tuple[int, str]
Streams = dict[Key, tuple[int, Tensor | None]]  # for each split that is trained on, its seed and its examples' weights


class Catalogue(ABC):
    name: str  # as --engine spells it
    code: str | None = None  # a fingerprint of a checkout's whole text, as release 0.2.0 took it
    checkout: Any = None
    bases: Mapping[str, type]
    datasets: Mapping[str, Any]

    @abstractmethod
    def base_hparams(self, base: str, dataset: str, seed: int | None) -> dict[str, Any]:
        """A base algorithm's defaults, or with a seed a random draw."""

    @abstractmethod
    def streams(self, splits: dict[Key, Split], args: Mapping[str, Any], hparams: Mapping[str, Any]) -> Streams:
        """How the native loop draws its batches."""

    @abstractmethod
    def evaluation_seed(self, seed: int, n_earlier: int) -> int:
        """What draws the augmentation in a checkpoint's evaluation."""

    @abstractmethod
    def accuracy(self, model: Any, batches: Iterable[Batch], device: str) -> float:
        """Leaves the model in training mode."""

    def default_loop(self, job: Job) -> Literal["script", "native"]:
        return "native"

    def explaining_faults(self, algorithm: str) -> AbstractContextManager[Any]:
        """A block in which a known fault of the catalogue's own code is reported as that."""
        return nullcontext()

    def building(self, hparams: Mapping[str, Any], pretrained: bool = True) -> AbstractContextManager[Any]:
        """The block in which algorithms are built and trained, with the backbone that `hparams` names."""
        return nullcontext()

    def adopting(self, adopt: Callable[[Any], Any]) -> AbstractContextManager[Any]:
        """Within `building`, a block in which each featurizer that is built goes through `adopt`."""
        return nullcontext()

    def defaults(self) -> tuple[list[str], list[str]]:
        """The datasets and algorithms of a sweep that names none."""
        return ["RotatedMNIST5k"], ["ERM"]

    def launchers(self) -> dict[str, Any]:
        """Launchers of the catalogue's own, each a function of a list of shell commands."""
        return {}

    def check_data(self, dataset: str, data_dir: str | None, output_dir: str | None = None) -> None:
        """Refuse early if the dataset's files are missing, or known to be unusable."""
        if issubclass(cls := self.dataset_class(dataset), Environments):
            cls.check(data_dir, output_dir)

    def picture_folder(self, dataset: str) -> str | None:
        """Where in --data_dir the dataset's tree of domain/class/picture lies, if it is one."""
        return "" if dataset == "Folders" else None

    def network_hparams(self, hparams: Mapping[str, Any]) -> Mapping[str, Any]:
        """`hparams` without a `backbone` that is the catalogue's own, and so not for us to read."""
        return hparams

    def open_dataset(self, args: Mapping[str, Any], hparams: Mapping[str, Any], execution: Execution) -> Any:
        return self.dataset_class(args["dataset"])(args["data_dir"], args["test_envs"], hparams)

    def recipe(self, algorithm: str) -> Recipe:
        return Recipe.parse(algorithm, self.bases)

    def dataset_class(self, name: str) -> Any:
        if name not in self.datasets:
            raise UserError(unknown(f"dataset of the {self.name} engine,", name, self.datasets))
        return self.datasets[name]

    def environment_names(self, dataset: str, data_dir: str | None) -> list[str]:
        cls = self.dataset_class(dataset)
        if hasattr(cls, "environment_names"):
            return cls.environment_names(data_dir)
        return [str(name) for name in cls.ENVIRONMENTS or ()]

    def registry_hparams(self, algorithm: str, dataset: str, seed: int | None) -> dict[str, Any]:
        """The base's hyper-parameters and ours, before --hparams."""
        recipe, base = self.recipe(algorithm), self.host_base(algorithm)
        values = self.base_hparams(base, getattr(self.dataset_class(dataset), "HPARAMS_LIKE", dataset), seed)
        values = {name: hparams_module.plain(value) for name, value in values.items()}
        return values | hparams_module.draw(recipe.search_space(), dataset, seed)

    def drawn_hparams(self, args: Mapping[str, Any], algorithm: str, dataset: str, seed: int | None) -> dict[str, Any]:
        """The registry's draw. Where a grid is searched, it is the defaults with the run's point of the grid."""
        grid = searched_grid(parse_hparams(args["hparams"]))
        return self.registry_hparams(algorithm, dataset, None if grid else seed) | grid_point(
            grid, args["hparams_seed"]
        )

    def hparams(self, args: Mapping[str, Any]) -> dict[str, Any]:
        seed = seed_hash(args["hparams_seed"], args["trial_seed"]) if args["hparams_seed"] else None
        return self.drawn_hparams(args, args["algorithm"], args["dataset"], seed) | parse_hparams(args["hparams"])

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
        """Unless the catalogue has a hyper-parameter of that name, which it then acts on itself."""
        ours = hparams.get("image_size") and "image_size" not in self.base_hparams("ERM", "PACS", None)
        return hparams["image_size"] if ours else None

    def _fit_to_network(self, dataset: Any, hparams: Mapping[str, Any]) -> None:
        """A timm model gets the size and the normalisation that it was trained with."""
        side, spec = self.image_size(hparams), hparams.get("frozen_features") or chosen_backbone(hparams) or ""
        if spec.startswith("timm:") and (steps := imagenet_steps(dataset)):
            own_side, mean, std = own_inputs(spec)
            own_side = side or own_side or dataset.input_shape[-1]
            unusual = (mean, std) != (MEAN, STD) or (not side and own_side != dataset.input_shape[-1])
            if unusual and len(mean) == 3 and revisions.applies("inputs"):
                side = own_side
                for step in steps:
                    step.mean, step.std = mean, std
        if side:
            resize_dataset(dataset, side)

    def _fitted_dataset(self, args: Mapping[str, Any], hparams: Mapping[str, Any], execution: Execution) -> Any:
        dataset = self.open_dataset(args, hparams, execution)
        self._fit_to_network(dataset, self.network_hparams(hparams))
        return dataset

    def unaugmented_pictures(self, args: Mapping[str, Any], hparams: Mapping[str, Any], execution: Execution) -> Any:
        return self._fitted_dataset(args, {**hparams, "data_augmentation": False}, execution)

    def make_dataset(self, args: Mapping[str, Any], hparams: Mapping[str, Any], execution: Execution) -> Any:
        if not (frozen := hparams.get("frozen_features")):
            return self._fitted_dataset(args, hparams, execution)
        images = self.unaugmented_pictures(args, hparams, execution)
        # Forked, so that the run which fills the cache trains like those that find it full.
        with forked_generators():
            return FrozenFeatures(images, frozen, default_device())

    def split_examples(self, dataset: Any, args: Mapping[str, Any]) -> dict[Key, Any]:
        return split_environments(dataset, args)

    def splits(self, dataset: Any, args: Mapping[str, Any], execution: Execution) -> dict[Key, Split]:
        examples = self.split_examples(dataset, args)
        return {key: Split(own, dataset.N_WORKERS, execution) for key, own in examples.items()}

    def make_algorithm(self, name: str, *signature: Any, **named: Any) -> Any:
        """The arguments are the base's own: DomainBed's four, and whatever a fork has added."""
        recipe = self.recipe(name)
        base = recipe.base_class(self.bases)(*signature, **named)
        if not (recipe.step_rule or recipe.averager):
            return base
        return Composite(base, recipe, named.get("hparams") or next(a for a in signature if isinstance(a, Mapping)))

    def host_base(self, algorithm: str) -> str:
        """The catalogue's own algorithm that this one is built on."""
        base = self.recipe(algorithm).base
        return base if base in self.bases else "ERM"

    def code_prints(self, args: Mapping[str, Any], with_script: bool = False) -> Fingerprints:
        """Of the user's code that a run depends on. Changes to our own are `revisions`."""
        recipe = self.recipe(args["algorithm"])
        classes: list[Any] = [STEP_RULES.get(recipe.step_rule or ""), AVERAGERS.get(recipe.averager or "")]
        return {label: value for cls in filter(None, classes) for label, value in plugin_prints(cls).items()}

    def inputs(self, args: Mapping[str, Any], hparams: Mapping[str, Any], with_script: bool = False) -> Fingerprints:
        """The `inputs` of run.json."""
        return self.code_prints(args, with_script) | pretrained_prints(self.network_hparams(hparams))

    def provenance(self) -> dict[str, Any]:
        """For run.json."""
        versions = {"domainbed_sharp": __version__, "python": python_version()}
        versions |= {name: version(name) for name in ("torch", "torchvision", "numpy")}
        return {"domainbed_commit": None, "code": self.code, "versions": versions, "threads": torch.get_num_threads()}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
