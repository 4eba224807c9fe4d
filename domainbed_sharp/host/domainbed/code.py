"""Which parts of a checkout a run depends on: those of its algorithm and its dataset, and those that all share."""

import sys
from collections.abc import Collection
from pathlib import Path

from domainbed_sharp.host.code import Code
from domainbed_sharp.host.domainbed.checkout import Checkout
from domainbed_sharp.job import upstream
from domainbed_sharp.store.code import ON_IMPORT
from domainbed_sharp.store.fingerprints import Fingerprints, digest

# A run records what the registry gave it. That and the two lists grow with every algorithm that is added.
IGNORED = ("hparams_registry.py", "ALGORITHMS", "DATASETS")
SCRIPT = "scripts/train.py"


class CheckoutCode:
    """The checkout's code as it is on the disk now, so make this straight after importing it."""

    def __init__(self, checkout: Checkout, algorithms_and_datasets: Collection[str]) -> None:
        modules = (module for name, module in list(sys.modules.items()) if name.startswith("domainbed."))
        loaded = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
        files = [checkout.train_script, *(path for path in loaded if path.is_relative_to(checkout.root))]
        self._code = code = Code(checkout.root, files, algorithms_and_datasets, IGNORED)
        # What nothing mentions may be looked up by its name at run time, by any run.
        self._roots = [ON_IMPORT, *code.names - code.reached(algorithms_and_datasets)]
        self._classes = {*algorithms_and_datasets}
        self._shared = code.reached(self._roots, avoiding=self._classes)

    def mentions(self, key: str, algorithm: str, dataset: str, with_featurizer: bool) -> bool:
        unbuilt = set() if with_featurizer else {"Featurizer"}
        reached = self._code.reached(self._roots, self._classes | unbuilt) | self._code.reached(
            [algorithm, dataset], unbuilt
        )
        return self._code.mentions(reached, key)

    def keys(self, algorithm: str) -> set[str]:
        return self._code.keys(self._shared | self._code.reached([algorithm]))

    @property
    def has_upstreams_networks(self) -> bool:
        return self._code.fingerprints(["Featurizer", "ResNet", "DinoV2"]) == upstream.NETWORKS

    def fingerprints(self, algorithm: str, dataset: str, with_script: bool) -> Fingerprints:
        found = self._code.fingerprints(self._shared | self._code.reached([algorithm, dataset]))
        # A module that had no such statements has no fingerprint of them that could differ.
        found["what the modules do on import"] = digest(self._code.fingerprints([ON_IMPORT]))[:8]
        return {label: value for label, value in found.items() if with_script or not label.endswith(SCRIPT)}
