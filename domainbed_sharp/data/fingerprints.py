"""What a dataset holds, in a form that shows whether it has changed. Where it lies does not count."""

from pathlib import Path
from typing import Any

from domainbed_sharp.data.environments import is_in_memory
from domainbed_sharp.records.description import DataPrint, Description
from domainbed_sharp.records.fingerprints import contents_print, digest

TENSOR_SAMPLE = 512  # inputs of each environment; all of its labels count


def data_print(dataset: Any) -> DataPrint:
    """Of the dataset as it was opened, before any cache stands in for it."""
    dataset = getattr(dataset, "original", dataset)
    environments = [dataset[env] for env in range(len(dataset))]
    sizes = tuple(map(len, environments))
    if all(map(is_in_memory, environments)):
        parts = [part for x, y in (e.tensors for e in environments) for part in (x[:: 1 + len(x) // TENSOR_SAMPLE], y)]
        return DataPrint(sizes, tensors=digest(part.cpu().float().numpy().tobytes() for part in parts))
    listed = [samples for environment in environments if (samples := file_samples(environment))]
    return DataPrint(sizes, digest(map(contents_print, listed)) if len(listed) == len(sizes) else None)


def file_samples(environment: Any) -> list[tuple[str, int]] | None:
    """The (path, label) pairs of an environment that is a folder of files."""
    samples = getattr(environment, "samples", None)
    first = samples[0] if isinstance(samples, list) and samples else None
    return samples if isinstance(first, tuple) and len(first) == 2 and Path(str(first[0])).is_file() else None


def environment_names(dataset: Any) -> list[str]:
    names = list(getattr(dataset, "ENVIRONMENTS", None) or ())
    return [str(name) for name in (names if len(names) == len(dataset) else range(len(dataset)))]


def class_names(dataset: Any) -> list[str]:
    dataset = getattr(dataset, "original", dataset)
    names = list(getattr(dataset[len(dataset) - 1], "classes", ()))
    return [str(name) for name in (names if len(names) == dataset.num_classes else range(dataset.num_classes))]


def data_change(then: Description, now: DataPrint, classes: list[str], environments: list[str]) -> str | None:
    """In words, how a dataset differs from the one that a run recorded."""
    if not then.data or (now, classes) == (then.data, list(then.classes)):
        return None
    if environments != list(then.environments):
        return f"its environments were {list(then.environments)} and are now {environments}"
    if classes != list(then.classes):
        odd = sorted({*classes} ^ {*then.classes})
        return f"it had {len(then.classes)} classes and has {len(classes)}; {odd or 'their order'} differ"
    if now.sizes != then.data.sizes:
        return f"its environments had {list(then.data.sizes)} examples and now have {list(now.sizes)}"
    return "the contents of its examples differ"
