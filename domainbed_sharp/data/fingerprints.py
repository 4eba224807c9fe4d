"""What a dataset holds, in a form that shows whether it has changed. Where it lies does not count."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from domainbed_sharp.data.environments import is_in_memory
from domainbed_sharp.state.isolation import forked_generators
from domainbed_sharp.store.description import DataFingerprint, Description
from domainbed_sharp.store.fingerprints import contents_fingerprint, digest, what_was_edited
from domainbed_sharp.store.warnings import listed

PROBE_SIZES = ((256, 640), (700, 300))
TENSOR_SAMPLE = 512  # inputs of each environment in `tensors`, which the runs of every release have


def data_fingerprint(dataset: Any) -> DataFingerprint:
    """The fingerprint of the dataset as it was opened, before any cache stands in for it."""
    dataset = getattr(dataset, "original", dataset)
    found = _of_examples([dataset[env] for env in range(len(dataset))])
    columns = [[np.asarray(each).tolist() for each in _columns(dataset, env)] for env in range(len(dataset))]
    if not any(columns):
        return found
    parts = tuple(digest(each)[:8] for each in zip_longest(found.parts, columns))
    return replace(found, files=digest([found.files, *columns]), parts=parts)


def groups_of(dataset: Any, env: int) -> NDArray | None:
    """A number for each example, of a dataset that says whether it owns its splits and has a method `groups`."""
    dataset = getattr(dataset, "original", dataset)
    found = dataset.groups(env) if hasattr(dataset, "OWN_SPLITS") and hasattr(dataset, "groups") else None
    return None if found is None else np.asarray(found)


def has_subjects(dataset: Any) -> bool:
    return hasattr(dataset, "OWN_SPLITS") and callable(getattr(dataset, "subjects", None))


def subjects_of(dataset: Any, env: int) -> NDArray | None:
    """A name for each example, of a dataset that says whether it owns its splits and has a method `subjects`."""
    dataset = getattr(dataset, "original", dataset)
    found = dataset.subjects(env) if has_subjects(dataset) else None
    return None if found is None else np.array(list(map(str, np.asarray(found).tolist())), object)


def _columns(dataset: Any, env: int) -> Iterator[Any]:
    """What it says of its examples besides their labels."""
    if getattr(dataset, "OWN_SPLITS", False):
        yield dataset.splits(env)
    if getattr(dataset, "BY_SUBJECT", True) and (subjects := subjects_of(dataset, env)) is not None:
        yield subjects
    if (groups := groups_of(dataset, env)) is not None:
        yield groups
        yield from [dataset.domains(env)] if hasattr(dataset, "domains") else ()


def _of_examples(environments: list[Any]) -> DataFingerprint:
    sizes = tuple(map(len, environments))
    if all(map(is_in_memory, environments)):
        parts = [part for x, y in (e.tensors for e in environments) for part in (x[:: 1 + len(x) // TENSOR_SAMPLE], y)]
        sampled = digest(part.cpu().float().numpy().tobytes() for part in parts)
        whole = (digest(map(_checksum, environment.tensors))[:8] for environment in environments)
        return DataFingerprint(sizes, tensors=sampled, parts=tuple(whole))
    found = [contents_fingerprint(samples) for environment in environments if (samples := file_samples(environment))]
    if len(found) < len(sizes):
        return DataFingerprint(sizes)
    return DataFingerprint(sizes, digest(found), parts=tuple(each[:8] for each in found))


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.cpu().contiguous().view(torch.uint8).numpy().data)


def file_samples(environment: Any) -> list[tuple[str, int]] | None:
    """The (path, label) pairs of an environment that is a folder of files."""
    samples = getattr(environment, "samples", None)
    first = samples[0] if isinstance(samples, list) and samples else None
    return samples if isinstance(first, tuple) and len(first) == 2 and Path(str(first[0])).is_file() else None


def inputs_fingerprint(environment: Any) -> str:
    """The fingerprint of what a folder of pictures gives a network.

    Pictures of odd shapes show what a transform's name hides.
    """
    samples, noise = file_samples(environment) or [], np.random.default_rng(0)
    loader, transform = getattr(environment, "loader", None), getattr(environment, "transform", None)
    with forked_generators(0):
        inputs = [environment[index][0] for index in range(0, len(samples), 1 + len(samples) // 4)]
        if loader and transform and isinstance(first := loader(samples[0][0]), Image.Image):
            odd = (Image.fromarray(noise.integers(256, size=(*size, 3), dtype=np.uint8)) for size in PROBE_SIZES)
            inputs += [transform(each.convert(first.mode)) for each in odd]
    names = getattr(loader, "__name__", ""), re.sub(r" at 0x\w+", "", repr(transform))
    return digest([contents_fingerprint(samples), names, *(np.asarray(x).tobytes() for x in inputs)])


def environment_names(dataset: Any) -> list[str]:
    names = list(getattr(dataset, "ENVIRONMENTS", None) or ())
    return [str(name) for name in (names if len(names) == len(dataset) else range(len(dataset)))]


def class_names(dataset: Any) -> list[str]:
    dataset = getattr(dataset, "original", dataset)
    names = list(getattr(dataset[len(dataset) - 1], "classes", ()))
    return [str(name) for name in (names if len(names) == dataset.num_classes else range(dataset.num_classes))]


def data_change(then: Description, dataset: Any) -> str | None:
    """In words, how a dataset differs from the one that a run recorded."""
    if not then.data:
        return None
    now, classes, environments = data_fingerprint(dataset), class_names(dataset), environment_names(dataset)
    if environments != list(then.environments) and now != then.data:
        return f"its environments were {list(then.environments)} and are now {environments}"
    if classes != list(then.classes):
        odd = sorted({*classes} ^ {*then.classes})
        return f"it had {len(then.classes)} classes and has {len(classes)}; {odd or 'their order'} differ"
    sizes = zip(environments, then.data.sizes, now.sizes, strict=False)
    if resized := [
        f"{name} had {before} examples and now has {after}" for name, before, after in sizes if before != after
    ]:
        return listed(resized)
    names = [f"the domain {name}" for name in environments]
    edited = what_was_edited(*(dict(zip(names, data.parts, strict=False)) for data in (then.data, now)))
    if edited:
        return f"the contents of its examples differ: {edited}"
    return None if now == then.data else "the contents of its examples differ"
