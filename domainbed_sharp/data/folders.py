"""A user's own images, in a domain/class/image tree."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from torchvision.datasets.folder import IMG_EXTENSIONS

from domainbed_sharp.data.environments import Environments, n_cores
from domainbed_sharp.data.transforms import SIDE, standard_transform
from domainbed_sharp.errors import UserError, refuse

LAYOUT = "DATA_DIR/<domain>/<class>/<image>, with at least two domains and two classes"


def _visible_folders(path: Path) -> list[Path]:
    return sorted(p for p in path.iterdir() if p.is_dir() and not _hidden(p.name))


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _images(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not _hidden(name))
        for name in sorted(names):
            if not _hidden(name) and name.lower().endswith(IMG_EXTENSIONS):
                yield os.path.join(parent, name)


def read_picture(path: str | Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return image.convert("RGB")
    except OSError as error:
        raise UserError(f"Cannot read the image {path} ({error}). Replace or remove it.") from None


class Images:
    def __init__(self, samples: list[tuple[str, int]], classes: list[str], augment: bool) -> None:
        self.samples, self.classes = samples, classes
        self.loader, self.transform = read_picture, standard_transform(augment)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        return self.transform(self.loader(path)), label

    def __len__(self) -> int:
        return len(self.samples)


class Folders(Environments):
    """Your own images: --data_dir holds domain/class/image. Domains and classes are numbered by name."""

    CHECKPOINT_FREQ = 300
    HPARAMS_LIKE = "PACS"

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Mapping[str, Any]) -> None:
        self.ENVIRONMENTS = self.environment_names(root)
        self.N_WORKERS = min(8, n_cores())
        self.datasets = []
        for env, domain in enumerate(self.ENVIRONMENTS):
            classes = _visible_folders(Path(str(root), domain))
            samples = [(path, label) for label, folder in enumerate(classes) for path in _images(folder)]
            if not samples:
                raise UserError(f"The domain {domain!r} in {root} has no images. Expected {LAYOUT}.")
            augment = hparams["data_augmentation"] and env not in test_envs
            self.datasets.append(Images(samples, [folder.name for folder in classes], augment))
        self.input_shape = (3, SIDE, SIDE)
        self.num_classes = len(classes)

    @classmethod
    def environment_names(cls, root: str | None) -> list[str]:
        if root is None or not Path(root).is_dir():
            raise UserError(f"Folders needs a --data_dir that exists (got {root}), laid out as {LAYOUT}.")
        classes = {d.name: {c.name for c in _visible_folders(d)} for d in _visible_folders(Path(root))}
        every = set().union(*classes.values())
        if len(classes) < 2 or len(every) < 2:
            raise UserError(f"{root} has {len(classes)} domains and {len(every)} classes. Expected {LAYOUT}.")
        refuse(
            (
                f"The domain {domain!r} lacks {', '.join(map(repr, sorted(every - own)))}. "
                "Rename a misspelt folder, or add an empty one for a class that the domain does not have."
                for domain, own in classes.items()
                if own != every
            ),
            f"The domains in {root} have different class folders, so their labels would disagree",
        )
        return list(classes)
