"""What is known of DomainBed's algorithms. A subclass inherits it, and an edit of the class voids it.

Whatever is not known is tried out on the algorithm itself. Cautions that no trial could replace outlast an edit.
"""

import inspect
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from domainbed_sharp.job import upstream
from domainbed_sharp.store.code import parsed


@dataclass(frozen=True)
class Traits:
    known: bool = False  # whether all its code is DomainBed's or ours, so that nothing needs a trial
    erm_update: bool = False  # whether its update is ERM's, which calls `predict` once on the whole batch
    no_step_rule: str | None = None  # this and the next two say why it cannot take one
    no_head: str | None = None
    no_fixed_head: str | None = None
    batch_dependent: bool = False  # whether a prediction depends on the rest of its batch
    changes_inputs: bool = False
    has_lars: bool = False
    fault: tuple[tuple[str, ...], str] = ((), "")  # text in an exception, and what DomainBed does wrong
    by_place: bool = False  # whether it keeps something for each place in the list of batches
    hides_domains: bool = False  # whether it trains its features not to show the domain
    sgd_adversary: bool = False  # whether it trains a helper with SGD, which `optimizer` leaves alone


_LIBRARIES = ("builtins", "torch")
_CAUTIONS = ("by_place", "hides_domains", "sgd_adversary")
_MASKED = "its direction is masked, and so is not the gradient of a loss"
_INNER = "it takes inner steps on a copy of the network"
_SEVERAL = "it steps several optimisers"
_SECOND_HEAD = "its adversary is a second head, which must train"
_NEEDS_GPU = ("CUDA", "NVIDIA"), "calls .cuda(), so it needs a GPU"
TRAITS = {
    "ADRMX": Traits(
        no_step_rule=_SEVERAL,
        no_head="it classifies the sum of two networks' features, and the domain too",
        by_place=True,
        hides_domains=True,
    ),
    "ANDMask": Traits(no_step_rule=_MASKED),
    "ARM": Traits(batch_dependent=True, changes_inputs=True),
    "AbstractDANN": Traits(no_step_rule=_SEVERAL, by_place=True, hides_domains=True),
    "ERMPlusPlus": Traits(no_step_rule="it switches optimisers and predicts from its own average", has_lars=True),
    "Fish": Traits(no_step_rule=_INNER),
    "Fishr": Traits(
        no_step_rule="it takes each example's gradient through BackPACK's hooks",
        fault=(("grad_batch", "backpack"), "needs BackPACK 1.3 and a torch of its time"),
        by_place=True,
    ),
    "GroupDRO": Traits(by_place=True),
    "MLDG": Traits(no_step_rule=_INNER),
    "MTL": Traits(no_head="its classifier also reads an embedding of the domain", by_place=True),
    "Mixup": Traits(changes_inputs=True),
    "RDM": Traits(fault=_NEEDS_GPU),
    "SANDMask": Traits(no_step_rule=_MASKED),
    "SagNet": Traits(no_step_rule=_SEVERAL, no_fixed_head=_SECOND_HEAD),
    "TRM": Traits(
        no_step_rule=_SEVERAL,
        no_head="it builds classifiers of its own",
        fault=_NEEDS_GPU,
        by_place=True,
        sgd_adversary=True,
    ),
    "Transfer": Traits(no_step_rule=_SEVERAL, no_fixed_head=_SECOND_HEAD, sgd_adversary=True),
    "URM": Traits(no_step_rule=_SEVERAL, sgd_adversary=True),
}


def traits_of(*bases: type) -> Traits:
    """The traits of a class with these bases."""
    lineage = [cls for base in bases for cls in base.__mro__ if cls.__module__.split(".")[0] not in _LIBRARIES]
    listed = next((cls for cls in lineage if cls.__name__ in TRAITS), None)
    traits = TRAITS[listed.__name__] if listed else Traits()
    if listed and not _is_unedited(listed):
        traits = Traits(**{name: getattr(traits, name) for name in _CAUTIONS})
    updating = [cls for cls in lineage if "update" in vars(cls)]
    if any(_replaces_update(cls) for cls in updating if listed and cls is not listed and issubclass(cls, listed)):
        traits = replace(traits, no_step_rule=None)
    known = all(map(_is_unedited, lineage))
    return replace(traits, known=known, erm_update=known and [cls.__name__ for cls in updating[:1]] == ["ERM"])


def _replaces_update(cls: type) -> bool:
    """Whether the class has an `update` of its own that does not call its parent's."""
    update = inspect.unwrap(vars(cls)["update"])
    return inspect.isfunction(update) and "update" not in update.__code__.co_names


def _is_unedited(cls: type) -> bool:
    """Neither in its file nor by a method that was set on it afterwards."""
    methods = {name: value for name, value in vars(cls).items() if inspect.isfunction(value)}
    own = all(method.__qualname__ == f"{cls.__qualname__}.{name}" for name, method in methods.items())
    return own and (cls.__module__.startswith("domainbed_sharp.") or _fingerprint(cls) in upstream.ALGORITHMS)


@cache
def _fingerprint(cls: type) -> str | None:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    part = parsed(Path(file).read_bytes()).parts.get(cls.__qualname__) if file else None
    return part.fingerprint() if part else None
