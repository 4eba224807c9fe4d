"""DomainBed's algorithms, datasets and hyper-parameters, with ours beside them."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import timm
import torch
import torchvision

from domainbed_sharp.algorithms import optimization
from domainbed_sharp.data import DATASETS
from domainbed_sharp.data.environments import split_environments
from domainbed_sharp.data.splits import Batch, Split
from domainbed_sharp.data.transforms import SIDE
from domainbed_sharp.errors import UserError
from domainbed_sharp.host.catalogue import Catalogue, Key, Streams
from domainbed_sharp.host.domainbed import datasets
from domainbed_sharp.host.domainbed.checkout import Checkout, is_upstream_script
from domainbed_sharp.host.domainbed.code import CheckoutCode
from domainbed_sharp.host.domainbed.host import import_host
from domainbed_sharp.job.arguments import TRAIN_DEFAULTS
from domainbed_sharp.job.config import RunConfig
from domainbed_sharp.job.execution import Loop
from domainbed_sharp.networks.backbone import Backbone, Tuned
from domainbed_sharp.networks.factory import Networks
from domainbed_sharp.networks.plan import KEYS, chosen_backbone
from domainbed_sharp.networks.sources import source_of
from domainbed_sharp.state.patching import patched
from domainbed_sharp.store.fingerprints import Fingerprints

_OF_RESNET = ("resnet18", "resnet50_augmix", "resnet_dropout", "freeze_bn")
_OF_DINO = ("dinov2", "vit_attn_tune", "vit_dropout")


class DomainBed(Catalogue):
    name = "domainbed"

    def __init__(self, checkout: Checkout) -> None:
        self.checkout = checkout
        self._git = checkout.git_state()
        self.script_source = checkout.train_script.read_bytes()
        flags = checkout.train_flags()
        # A script that gets its parser from another file is taken to have all of DomainBed's flags.
        self.script_flags = flags if "--dataset" in flags else {f"--{name}" for name in TRAIN_DEFAULTS}
        self._misc = import_host(checkout, "lib.misc")
        self._class_weights: Any = getattr(self._misc, "make_weights_for_balanced_classes", None)
        algorithms, own = import_host(checkout, "algorithms"), import_host(checkout, "datasets")
        registry = import_host(checkout, "hparams_registry")
        self._networks = import_host(checkout, "networks")
        # The registry seeds a generator for every key, and a run asks it dozens of times.
        self._default_hparams = lru_cache(1024)(registry.default_hparams)
        self._random_hparams = lru_cache(1024)(registry.random_hparams)
        self._listed = [name for name in own.DATASETS if "Debug" not in name], list(algorithms.ALGORITHMS)
        # A fork may define a class without adding it to DomainBed's lists.
        self.bases = {
            name: cls
            for name, cls in vars(algorithms).items()
            if isinstance(cls, type) and hasattr(cls, "update") and hasattr(cls, "predict")
            if name in algorithms.ALGORITHMS or not name.startswith(("Abstract", "Algorithm"))
        }
        self.datasets = DATASETS | {
            name: cls
            for name, cls in vars(own).items()
            if isinstance(cls, type) and (name in own.DATASETS or getattr(cls, "ENVIRONMENTS", None))
        }
        self._parts = CheckoutCode(checkout, {*self.bases, *self.datasets})

    def defaults(self) -> tuple[list[str], list[str]]:
        return self._listed

    def base_hparams(self, base: str, dataset: str, seed: int | None) -> dict[str, Any]:
        return deepcopy(
            self._default_hparams(base, dataset) if seed is None else self._random_hparams(base, dataset, seed)
        )

    def check_data(
        self, dataset: str, data_dir: str | None, output_dir: str | None = None, uncorrected: Collection[str] = ()
    ) -> None:
        super().check_data(dataset, data_dir, output_dir, uncorrected)
        datasets.check_files(dataset, self.dataset_class(dataset), data_dir, output_dir)

    def picture_folder(self, dataset: str) -> str | None:
        return datasets.tree_folder(self.dataset_class(dataset)) or super().picture_folder(dataset)

    def our_hparams(self, hparams: Mapping[str, Any], algorithm: str = "ERM") -> Mapping[str, Any]:
        """A key that a fork registers or reads is its own, but for a `backbone` whose value it never names."""
        ours = {*KEYS, *(each.name for each in optimization.HPARAMS)} - {"frozen_features"}
        if not (given := {name for name in ours if hparams.get(name)}):
            return hparams
        base = self.host_base(algorithm)
        theirs = given & {*self.base_hparams(base, "PACS", None), *self._parts.keys(base)}
        if "backbone" in theirs and source_of(value := hparams["backbone"]):
            named = ":" not in value and re.search(f"['\"]{value}['\"]", inspect.getsource(self._networks))
            theirs -= set() if named else {"backbone"}
        return {name: value for name, value in hparams.items() if name not in theirs}

    def why_unread(self, name: str, config: RunConfig, hparams: Mapping[str, Any]) -> str | None:
        own = not chosen_backbone(self.our_hparams(hparams, config.algorithm))
        mentions = partial(self._parts.mentions, name, self.host_base(config.algorithm), config.dataset)
        if not mentions(with_featurizer=own):
            replaced = mentions(with_featurizer=True) and "only the checkout's own network reads it"
            return super().why_unread(name, config, hparams) and (replaced or "no code that this run uses names it")
        if not (own and self._parts.has_upstreams_networks and name in (*_OF_RESNET, *_OF_DINO, "vit")):
            return None
        if getattr(self.dataset_class(config.dataset), "INPUT_SHAPE", None) == (3, 28, 28) or "MNIST" in config.dataset:
            return "the network for digits has no such setting"
        if name in (_OF_RESNET if hparams.get("vit") else _OF_DINO):
            return f"it belongs to the network that vit={str(not hparams.get('vit')).lower()} selects"
        return (
            "resnet50_augmix replaces that network" if name == "resnet18" and hparams.get("resnet50_augmix") else None
        )

    def network_name(self, hparams: Mapping[str, Any], input_shape: tuple[int, ...]) -> str | None:
        photographs = self.image_size(hparams) or input_shape[1:] == (SIDE, SIDE)
        if chosen_backbone(hparams) or not (photographs and self._parts.has_upstreams_networks):
            return super().network_name(hparams, input_shape)
        if hparams.get("vit"):
            return "torch-hub:dinov2_vitb14.lvd142m"
        if hparams.get("resnet50_augmix"):
            return "timm:resnet50.ram_in1k"
        return f"torchvision:resnet{18 if hparams.get('resnet18') else 50}.in1k"

    def open_dataset(self, config: RunConfig, hparams: Mapping[str, Any]) -> Any:
        if self.has_own_pictures(config.dataset):
            return super().open_dataset(config, hparams)
        return datasets.open_dataset(self.dataset_class(config.dataset), config, hparams)

    @contextmanager
    def building_with(self, networks: Networks, hparams: Mapping[str, Any]) -> Iterator[None]:
        host, plan = self._networks, networks.plan
        own_featurizer, own_classifier, own_cnn = (
            host.Featurizer,
            getattr(host, "Classifier", None),
            getattr(host, "MNIST_CNN", None),
        )

        def native(shape: Any, *args: Any, **kwargs: Any) -> Any:
            # DomainBed chooses a network by the size of its input, and a ResNet takes any size.
            with patched(host, "MNIST_CNN", own_cnn):
                return own_featurizer((shape[0], SIDE, SIDE) if self.image_size(hparams) else shape, *args, **kwargs)

        def featurizer(input_shape: Any, *args: Any, **kwargs: Any) -> Any:
            given = kwargs.get("hparams") or next((each for each in args if isinstance(each, Mapping)), hparams)
            return networks.featurizer(input_shape, given, partial(native, input_shape, *args, **kwargs))

        def classifier(in_features: int, out_features: int, *args: Any, **kwargs: Any) -> Any:
            assert own_classifier
            return networks.classifier(
                in_features, out_features, partial(own_classifier, in_features, out_features, *args, **kwargs)
            )

        with ExitStack() as stack:
            stack.enter_context(patched(host, "Featurizer", featurizer))
            if plan.backbone or not plan.is_plain:
                # URM accepts only featurizers of DomainBed's own types.
                stack.enter_context(patched(host, "MNIST_CNN", Backbone if plan.is_plain else Tuned))
            if plan.head != "random" and own_classifier:
                stack.enter_context(patched(host, "Classifier", classifier))
            if not plan.backbone and (plan.weights or not networks.pretrained):
                for owner, name in (
                    (timm, "create_model"),
                    (torchvision.models, "resnet18"),
                    (torchvision.models, "resnet50"),
                ):
                    stack.enter_context(patched(owner, name, partial(_untrained, getattr(owner, name))))
            yield

    def adopting(self, adopt: Callable[[Any], Any]) -> AbstractContextManager[Any]:
        build = self._networks.Featurizer
        return patched(self._networks, "Featurizer", lambda *args, **kwargs: adopt(build(*args, **kwargs)))

    def launchers(self) -> dict[str, Any]:
        return import_host(self.checkout, "command_launchers").REGISTRY

    def code_fingerprints(self, config: RunConfig, with_script: bool = False) -> Fingerprints:
        own = self._parts.fingerprints(self.host_base(config.algorithm), config.dataset, with_script)
        return own | super().code_fingerprints(config)

    def provenance(self) -> dict[str, Any]:
        return super().provenance() | self._git

    def loop(self, config: RunConfig) -> Loop:
        """Unless a loop is asked for, ours is used only where it is known to do what the checkout's train.py would."""
        if config.execution.loop:
            return config.execution.loop
        same = is_upstream_script(self.script_source, with_uda=bool(config.uda_holdout_fraction))
        return "native" if config.execution.fast and same and not config.fork_flags else "script"

    # The checkout's own helpers do the rest, as they do for train.py, since a fork may have changed them.

    def split_examples(self, dataset: Any, config: RunConfig) -> dict[Key, Any]:
        return split_environments(dataset, config, self._misc.split_dataset, self._misc.seed_hash)

    def streams(self, splits: dict[Key, Split], config: RunConfig, hparams: Mapping[str, Any]) -> Streams:
        # Of every split and in train.py's order, because reading an augmented example draws on the generators.
        weighed = sorted(splits, key=lambda key: key[0]) if hparams.get("class_balanced") else []
        weights = {key: self.class_weights(splits[key]) for key in weighed}
        trained = [(e, name) for e, name in splits if name == "uda" or (name == "in" and e not in config.held_out)]
        return {key: (stream_seed(), weights.get(key)) for key in trained}

    def class_weights(self, split: Split) -> Any:
        """DomainBed's function decodes every picture to learn its label, so it is given the labels alone."""
        if split.n_domains > 1:
            return split.balancing_weights()
        return self._class_weights([(None, y) for y in split.labels().tolist()] if split.cached else split.examples)

    def evaluation_seed(self, seed: int, n_earlier: int) -> int:
        return seed + n_earlier + 1

    def accuracy(self, model: Any, batches: Iterable[Batch], device: str) -> float:
        weights = [None] * (len(inspect.signature(self._misc.accuracy).parameters) != 3)  # a fork may have dropped it
        with staying_on(device):
            return self._misc.accuracy(model, batches, *weights, device)

    @contextmanager
    def explaining_faults(self, algorithm: str) -> Iterator[None]:
        try:
            yield
        except (AssertionError, AttributeError, RuntimeError) as error:
            recipe = self.recipe(algorithm)
            base, (signs, fault) = recipe.base, recipe.traits.fault
            if not any(sign in str(error) for sign in signs):
                raise
            raise UserError(
                f"DomainBed's own {base} {fault}; it fails here without the plugin too ({error}). "
                "Run it where it works, or leave it out."
            ) from error


def staying_on(device: str) -> AbstractContextManager[None]:
    """A block for evaluation.

    Older forks' misc.accuracy calls .cuda() whatever the device, which a CPU can leave out.
    """
    return patched(torch.Tensor, "cuda", lambda tensor, *args, **kwargs: tensor) if device == "cpu" else nullcontext()


def stream_seed() -> int:
    """The seed of a stream of batches, which both loops draw where train.py makes its loader."""
    return int(torch.randint(2**31, ()))


def _untrained(build: Any, *args: Any, pretrained: Any = None, weights: Any = None, **kwargs: Any) -> Any:
    return build(*args, **kwargs)
