"""Datasets, backbones and loaders that both catalogues share."""

from domainbed_sharp.data.digits import RotatedMNIST5k
from domainbed_sharp.data.environments import Environments
from domainbed_sharp.data.folders import Folders
from domainbed_sharp.data.manifest import Manifest
from domainbed_sharp.data.wilds_datasets import Camelyon17, FMoW, IWildCam

DATASETS: dict[str, type[Environments]] = {
    cls.__name__: cls for cls in (RotatedMNIST5k, Folders, Manifest, Camelyon17, FMoW, IWildCam)
}
