"""The one check of what two sets of examples share, by content and by subject."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from domainbed_sharp.data.fingerprints import file_samples, subjects_of
from domainbed_sharp.data.splits import Split
from domainbed_sharp.data.survey import RECORD, survey, tensor_keys
from domainbed_sharp.errors import counted
from domainbed_sharp.store.warnings import listed

TOLERATED = 0.05  # the share of a held-out set that may be copies, since real datasets have some
MAX_GROUPS = 20  # in a domain of a manifest; more are taken for subjects
_EXAMPLE = np.dtype([*RECORD.descr, ("path", object), ("subject", object), ("label", int)])
_SURVEYED = list(RECORD.names or ())
Examples = NDArray  # of that type. What is unknown is a key of 0, an empty text, or a label of -1.
_KEPT = "_dbsharp_examples"  # the attribute under which a dataset keeps them


@dataclass(frozen=True)
class Overlap:
    """What some held-out examples share with others."""

    n: int
    copies: int  # of the n, those that show the same pixels as one of the others
    first_copy: str  # in words, with its original
    related: int  # of the n, those whose subject the others have too
    subjects: list[str]

    @property
    def is_copied(self) -> bool:
        return self.copies > TOLERATED * self.n


def overlap(held_out: Examples, others: Examples) -> Overlap:
    copies = held_out[np.isin(held_out["key"], others["key"]) & (held_out["key"] != 0)]
    first = ""
    if len(copies):
        copy, original = copies[0]["path"], others["path"][others["key"] == copies[0]["key"]][0]
        first = (copy or "one in memory") if original in (copy, "") else f"{copy}, which equals {original}"
    both = shared_subjects(held_out["subject"], others["subject"])
    related = sum(map({*both}.__contains__, held_out["subject"])) if both else 0
    return Overlap(len(held_out), len(copies), first, related, both)


def shared_subjects(these: NDArray, those: NDArray) -> list[str]:
    return sorted({*these} & {*those} - {""})


def subject_leak(subjects: list[str], one: str, other: str) -> str:
    return (
        f"Both {one} and {other} have {counted(len(subjects), 'subject')} ({listed(subjects)}), so the scores would be "
        "too good. Keep all the pictures of a subject on one side, and give different subjects different names. A "
        f"manifest's groups count as subjects where a domain has over {MAX_GROUPS}; an empty column `subject` declares "
        "them to be subpopulations."
    )


def _unknown(count: int) -> Examples:
    return np.array([(0, 0, 0, 0, "", "", -1)], _EXAMPLE).repeat(count)


def joined(parts: Iterable[Examples]) -> Examples:
    return np.concatenate([_unknown(0), *parts])


def of_files(paths: Sequence[str], known: Examples) -> Examples:
    """A picture that is among the `known` ones has the subject that it has there."""
    found, named = _unknown(len(paths)), known[(known["subject"] != "") & (known["key"] != 0)]
    found[_SURVEYED], found["path"] = survey(paths).records, paths
    subjects = dict(zip(named["key"].tolist(), named["subject"], strict=True))
    found["subject"] = [subjects.get(key, "") for key in found["key"].tolist()]
    return found


def of_split(dataset: Any, env: int, split: Split) -> Examples:
    """Nothing is known of a split that a fork's script has made in a way of its own."""
    if split.environment is not (whole := Split(dataset[env])).environment:
        return _unknown(len(split))
    positions = np.zeros(len(whole.environment), int)
    positions[whole.rows] = np.arange(len(whole))
    return of_environments(dataset)[env][positions[split.rows]]


def of_environments(dataset: Any) -> list[Examples]:
    """The environments' content is known where they are files of pictures, or pictures in memory."""
    if kept := getattr(dataset := getattr(dataset, "original", dataset), _KEPT, None):
        return kept
    found = [_unknown(len(dataset[env])) for env in range(len(dataset))]
    for env, own in enumerate(found):
        whole = Split(dataset[env])  # an environment may be a subset of a larger folder
        if (subjects := subjects_of(dataset, env)) is not None:
            own["subject"] = subjects
        if len(samples := file_samples(whole.environment) or ()) == len(whole.environment):
            samples = [samples[row] for row in whole.rows.tolist()]
            own["path"] = [str(path) for path, _ in samples]
            if not getattr(whole.environment, "target_transform", None):
                own["label"] = [label if isinstance(label, int) else -1 for _, label in samples]
        elif whole.in_memory and (x := whole.environment.tensors[0]).ndim == 4:
            own["key"] = np.array(tensor_keys(x), np.uint64)[whole.rows]
    # All at once, since that is the set whose survey the check of the files has left in the cache.
    if paths := [path for own in found for path in own["path"] if path]:
        records = survey(paths).records
        for own in (own for own in found if len(own) and own["path"][0]):
            own[_SURVEYED], records = np.split(records, [len(own)])
    setattr(dataset, _KEPT, found)
    return found
