"""`frozen_features`: an image dataset as the cached features of a pretrained network."""

import hashlib
import math
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
from torch.utils.data import TensorDataset
from tqdm import tqdm

from domainbed_sharp.data.backbones import timm_network
from domainbed_sharp.data.environments import Environments
from domainbed_sharp.data.loaders import EVAL_BATCH, Source
from domainbed_sharp.errors import UserError
from domainbed_sharp.records import files, locks


def cache_folder() -> Path:
    return Path(os.environ.get("DBSHARP_CACHE") or platformdirs.user_cache_dir("domainbed_sharp"))


class FrozenFeatures(Environments):
    """`images`, which must not be augmented, with each image replaced by its features under `spec`."""

    def __init__(self, images: Any, spec: str, device: str) -> None:
        if len(images.input_shape) != 3:
            raise UserError(f"frozen_features takes images, and this dataset has shape {images.input_shape}.")
        network = cache(lambda: timm_network(spec, images.input_shape).eval().to(device))
        self.datasets = []
        for env in range(len(images)):
            digest = hashlib.sha256(spec.encode())
            for part in _fingerprint(images[env]):
                digest.update(part)
            path = cache_folder() / "features" / f"{digest.hexdigest()[:32]}.npz"
            if not path.exists():
                with locks.holding(path.with_suffix(".lock"), patience=math.inf):
                    if not path.exists():
                        _extract(network(), Source(images[env], images.N_WORKERS), path, device)
            self.datasets.append(_load(path))
        self.input_shape = tuple(self.datasets[0].tensors[0].shape[1:])
        self.num_classes = images.num_classes
        self.N_STEPS, self.CHECKPOINT_FREQ = images.N_STEPS, images.CHECKPOINT_FREQ
        self.ENVIRONMENTS = images.ENVIRONMENTS


def _fingerprint(env: Any) -> Iterator[bytes]:
    """Changes when an image, a label or the preprocessing does. Files go by path, size and times."""
    samples: Sequence[tuple[Any, int]] | None = getattr(env, "samples", None)
    if samples is None:
        for x, y, _ in Source(env).in_order(EVAL_BATCH, seed=0):
            yield x.numpy().tobytes() + y.numpy().tobytes()
        return
    yield repr(getattr(env, "transform", None)).encode()
    for path, label in samples:
        status = os.stat(path)
        yield repr((os.path.realpath(path), label, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()


@torch.no_grad()
def _extract(network: Any, source: Source, path: Path, device: str) -> None:
    batches = tqdm(
        source.in_order(EVAL_BATCH, seed=0),
        "caching features",
        total=math.ceil(len(source) / EVAL_BATCH),
        file=sys.__stderr__,
        disable=None,
    )
    features, labels = zip(*((network(x.to(device)).cpu(), y) for x, y, _ in batches), strict=True)
    with files.replacing(path) as aside, aside.open("wb") as file:
        np.savez(file, x=torch.cat(features).numpy(), y=torch.cat(labels).numpy())


def _load(path: Path) -> TensorDataset:
    try:
        with np.load(path) as stored:
            return TensorDataset(torch.from_numpy(stored["x"]), torch.from_numpy(stored["y"]))
    except Exception as error:
        raise UserError(f"The cached features {path} are damaged ({error}). Delete the file.") from error
