"""Which bases a step rule may wrap: those with one objective and one optimiser step."""

from itertools import islice
from typing import Any

import torch

from domainbed_sharp.algorithms.interface import SourceDomains, before_step, stepped_parameters, trial_update
from domainbed_sharp.algorithms.two_pass import not_one_step
from domainbed_sharp.errors import UserError
from domainbed_sharp.state.isolation import forked_generators
from domainbed_sharp.state.weights import copy_model

SOUND = frozenset(
    {"ERM", "Mixup", "CORAL", "MMD", "SD", "IRM", "VREx", "IB_ERM", "IB_IRM", "EQRM", "RDM", "IGA", "CAD"}
    | {"CondCAD", "CausIRL_CORAL", "CausIRL_MMD", "SelfReg", "ARM", "GroupDRO", "MTL", "RSC"}
)
UNSOUND = {
    name: reason
    for reason, names in {
        "its direction is masked, and so is not the gradient of a loss": ("ANDMask", "SANDMask"),
        "it takes inner steps on a copy of the network": ("Fish", "MLDG"),
        "it steps several optimisers": ("DANN", "CDANN", "ADRMX", "URM", "SagNet", "Transfer", "TRM"),
        "its penalty keeps a moving average that a second pass would advance": ("Fishr",),
        "it switches optimisers and predicts from its own average": ("ERMPlusPlus",),
    }.items()
    for name in names
}


def update_owner(base: type) -> str:
    """The name of the class that defines the base's `update`."""
    return next((cls.__name__ for cls in base.__mro__ if "update" in vars(cls)), base.__name__)


def unsound_reason(name: str, base: type) -> str | None:
    """Why no step rule can wrap `base`, which may inherit a refused algorithm's `update`."""
    lineage = [name, *(cls.__name__ for cls in base.__mro__ if update_owner(cls) == update_owner(base))]
    return next((UNSOUND[ancestor] for ancestor in lineage if ancestor in UNSOUND), None)


def check_one_step(name: str, base: Any, sources: SourceDomains) -> None:
    """Train a copy of a fork's algorithm for a few updates, and count its optimiser steps."""
    trial = copy_model(base)
    steps: list[frozenset[int]] = []

    def count(optimizer: torch.optim.Optimizer) -> None:
        steps.append(frozenset(map(id, stepped_parameters(optimizer))))

    with forked_generators(sources.seed), before_step(count):
        for done, minibatches in enumerate(islice(sources.minibatches(sources.seed), 3), start=1):
            if trial_update(trial, minibatches) is None:
                return  # the rule itself still counts the steps of each update
            if len(steps) != done:
                raise UserError(not_one_step(name, "none" if len(steps) < done else "several"))
    if any(not step & steps[0] for step in steps):
        raise UserError(not_one_step(name, "turns between optimisers"))
