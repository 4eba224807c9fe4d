"""From a picture to the input of a trained model, as its run prepared those of a target."""

import tempfile
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.datasets.folder import default_loader
from torchvision.transforms.functional import to_tensor

from domainbed_sharp.data import reader
from domainbed_sharp.data.splits import EVAL_BATCH
from domainbed_sharp.data.transforms import standard_transform
from domainbed_sharp.errors import UserError
from domainbed_sharp.networks.timm_models import timm_network
from domainbed_sharp.store.description import Network

_PLAIN_READERS = (default_loader, reader.read_picture, reader.read_as_first_released)
DIGIT_SIDE = 32  # at most; DomainBed normalises larger inputs


class Preprocessing:
    """Without a `dataset` that has a transform, DomainBed's usual inputs are `assumed`."""

    def __init__(
        self,
        dataset: Any,
        target: int,
        shape: tuple[int, ...],
        hparams: Mapping[str, Any],
        device: str,
        kept: Network,
    ) -> None:
        dataset = getattr(dataset, "original", dataset)
        # A target is never augmented, so its transform is the one that evaluation uses.
        environment = None if dataset is None else dataset[target]
        self._shape, self._device = shape if dataset is None else tuple(dataset.input_shape), device
        if len(self._shape) != 3 or self._shape[0] > 3:
            raise UserError(
                f"This run's inputs have the shape {shape}, and it is not known how pictures become those. "
                "Give --data_dir if its data has moved, or pass tensors to open_run(folder).predict."
            )
        self.assumed: str | None = None
        self.transform: Any = getattr(environment, "transform", None)
        if self.transform is None and self._shape[-1] <= DIGIT_SIDE:
            self.transform = self._as_digits
            self.assumed = f"Pictures are resized to {self._shape[-1]} pixels with values from 0 to 1, as digits are."
        elif self.transform is None:
            self.transform = standard_transform(False, self._shape[-1])
            self.assumed = "The run's own transform is not known, so pictures are prepared as DomainBed prepares PACS."
        loader = getattr(environment, "loader", default_loader)
        self.read = reader.read_picture if loader in _PLAIN_READERS else loader
        frozen = hparams.get("frozen_features")
        self._network = frozen and timm_network(frozen, self._shape, True, kept).eval().to(device)

    def _as_digits(self, image: Image.Image) -> Tensor:
        channels, height, width = self._shape
        image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
        return to_tensor(image)[:channels]

    def picture(self, image: str | Path | Image.Image) -> Tensor:
        return self.transform(reader.as_shown(image) if isinstance(image, Image.Image) else self.read(image))

    @torch.no_grad()
    def batch(self, pictures: list[Tensor]) -> Tensor:
        x = torch.stack(pictures).to(self._device)
        return torch.cat(list(map(self._network, x.split(EVAL_BATCH)))) if self._network else x


def stand_in_dataset(run: Any) -> Any:
    """The run's dataset class on a few blank pictures, which supplies its transform where the data is gone."""
    catalogue, name = run.catalogue, run.config.dataset
    if (folder := catalogue.picture_folder(name)) is None:
        return None
    n_envs = len(run.description.environments or catalogue.dataset_class(name).ENVIRONMENTS)
    with tempfile.TemporaryDirectory() as root:
        for env, label in product(range(n_envs), "ab"):
            (home := Path(root, folder, f"{env:05}", label)).mkdir(parents=True)
            Image.new("RGB", (8, 8)).save(home / "blank.png")
        config = run.config.with_(data_dir=root, dataset="Folders" if catalogue.has_own_pictures(name) else name)
        return catalogue.unaugmented_pictures(config, run.hparams, run.description.network)
