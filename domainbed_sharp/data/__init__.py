"""Datasets, backbones and loaders that both catalogues share."""

from domainbed_sharp.data.digits import RotatedMNIST5k
from domainbed_sharp.data.environments import Environments
from domainbed_sharp.data.folders import Folders

DATASETS: dict[str, type[Environments]] = {"RotatedMNIST5k": RotatedMNIST5k, "Folders": Folders}
