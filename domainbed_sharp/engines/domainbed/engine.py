"""DomainBed's algorithms, datasets and hyper-parameters, with ours beside them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import timm
import torchvision

from domainbed_sharp.data import DATASETS
from domainbed_sharp.data.backbones import Backbone, chosen_backbone
from domainbed_sharp.engines.domainbed import datasets
from domainbed_sharp.engines.domainbed.checkout import Checkout
from domainbed_sharp.engines.domainbed.host import import_host, patched
from domainbed_sharp.engines.domainbed.script import Script
from domainbed_sharp.engines.engine import Engine
from domainbed_sharp.errors import UserError
from domainbed_sharp.records.job import Job

# By base algorithm: text in the exception, and what DomainBed does wrong.
HOST_FAULTS = {
    "TRM": (("CUDA", "NVIDIA"), "calls .cuda(), so it needs a GPU"),
    "RDM": (("CUDA", "NVIDIA"), "calls .cuda(), so it needs a GPU"),
    "Fishr": (("grad_batch", "backpack"), "needs BackPACK 1.3 and a torch of its time"),
}


class DomainBed(Engine):
    name = "domainbed"

    def __init__(self, checkout: Checkout) -> None:
        self.checkout = checkout
        self.commit = checkout.commit()
        algorithms, own = import_host(checkout, "algorithms"), import_host(checkout, "datasets")
        registry = import_host(checkout, "hparams_registry")
        self._networks = import_host(checkout, "networks")
        self._default_hparams, self._random_hparams = registry.default_hparams, registry.random_hparams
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

    def defaults(self) -> tuple[list[str], list[str]]:
        return self._listed

    def base_hparams(self, base: str, dataset: str, seed: int | None) -> dict[str, Any]:
        return self._default_hparams(base, dataset) if seed is None else self._random_hparams(base, dataset, seed)

    def check_data(self, dataset: str, data_dir: str | None) -> None:
        super().check_data(dataset, data_dir)
        datasets.check_files(dataset, self.dataset_class(dataset), data_dir)

    def open_dataset(self, args: Mapping[str, Any], hparams: Mapping[str, Any], fast: bool) -> Any:
        return datasets.open_dataset(self.dataset_class(args["dataset"]), args, hparams, fast)

    @contextmanager
    def building(self, hparams: Mapping[str, Any], pretrained: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            if chosen_backbone(hparams):
                stack.enter_context(patched(self._networks, "Featurizer", partial(Backbone, pretrained=pretrained)))
                # URM accepts only featurizers of DomainBed's own types, and this one is now never built.
                stack.enter_context(patched(self._networks, "MNIST_CNN", Backbone))
            elif not pretrained:
                builders = [
                    (timm, "create_model"),
                    (torchvision.models, "resnet18"),
                    (torchvision.models, "resnet50"),
                ]
                for owner, name in builders:
                    stack.enter_context(patched(owner, name, partial(_untrained, getattr(owner, name))))
            yield

    def launchers(self) -> dict[str, Any]:
        return import_host(self.checkout, "command_launchers").REGISTRY

    def train(self, job: Job) -> None:
        try:
            with self.building(self.hparams(job.args)):
                Script(self, self.checkout, job).run()
        except (AssertionError, AttributeError, RuntimeError) as error:
            base = self.recipe(job.args["algorithm"]).base
            signs, fault = HOST_FAULTS.get(base, ((), ""))
            if not any(sign in str(error) for sign in signs):
                raise
            raise UserError(
                f"DomainBed's own {base} {fault}; it fails here without the plugin too ({error}). "
                "Run it where it works, or leave it out."
            ) from error


def _untrained(build: Any, *args: Any, pretrained: Any = None, weights: Any = None, **kwargs: Any) -> Any:
    return build(*args, **kwargs)
