"""Hyper-parameters that a user has set, and that have no effect on a run."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from domainbed_sharp.algorithms import optimization
from domainbed_sharp.algorithms.recipe import every_hparam
from domainbed_sharp.errors import refuse
from domainbed_sharp.host.catalogue import Catalogue
from domainbed_sharp.job.config import RunConfig
from domainbed_sharp.job.search import GRID_SEARCH, searched_grid, without_point
from domainbed_sharp.networks.plan import KEYS, Plan
from domainbed_sharp.networks.sources import source_of
from domainbed_sharp.store.job import Job
from domainbed_sharp.store.warnings import Place, WarningRecord, summed

# No released program can have relied on these being accepted, so a launch in which one is idle is refused.
NEW = ("prompt", "text_margin", "wise_alpha", "bma_beta")


def idle_hparams(catalogue: Catalogue, config: RunConfig) -> dict[str, str]:
    """Each with the reason. A value that only spells out the default is not among them."""
    typed, hparams = config.typed, catalogue.hparams(config)
    defaults = catalogue.registry_hparams(config.algorithm, config.dataset, None) | {"text_margin": 0}
    names = [name for name in without_point(typed) if name != GRID_SEARCH and typed[name] != defaults.get(name)]
    found = {name: _why_idle(name, catalogue, config, hparams) for name in [*names, *searched_grid(typed)]}
    return {name: reason for name, reason in found.items() if reason}


def _why_idle(name: str, catalogue: Catalogue, config: RunConfig, hparams: Mapping[str, Any]) -> str | None:
    ours, recipe = catalogue.our_hparams(hparams, config.algorithm), catalogue.recipe(config.algorithm)
    plan, source = (
        Plan.of(ours),
        source_of(Plan.of(ours).backbone or ("mlp" if catalogue.name == "standalone" else None)),
    )
    if name == "domains_per_step":
        return None if catalogue.protocol(config).pooled else "each step takes a batch from every one of so few domains"
    if name in ("prompt", "text_margin") and name in ours:
        return None if plan.has_text_head else "it needs a text head"
    if name in (*KEYS, "image_size", *(each.name for each in [*optimization.HPARAMS, *recipe.search_space()])):
        return None
    if name == "data_augmentation" and (recipe.is_untrained or ours.get("frozen_features")):
        return "frozen features are never augmented" if hparams[name] else None
    if source and (
        (name == "resnet_dropout" and source.dropout) or (name == "freeze_bn" and plan.backbone not in (None, "mlp"))
    ):
        return None
    reason = catalogue.why_unread(name, config, hparams)
    if reason and name in (each.name for each in every_hparam()):
        return "it belongs to another algorithm"
    return f'{reason}; tune "attention" does that for any transformer' if reason and name == "vit_attn_tune" else reason


def idle_warnings(catalogue: Catalogue, jobs: list[Job], heading: str) -> list[WarningRecord]:
    """Warn of a key that is idle in every job, or that varies among jobs in which it is.

    A key in `NEW` that is idle in every job is refused.
    """
    kinds = {(job.dataset, job.algorithm, job.hparams): job for job in jobs}
    trained = [job for job in kinds.values() if not catalogue.recipe(job.algorithm).is_untrained]
    idle: dict[str, dict[Place, str]] = defaultdict(dict)
    values: dict[tuple[str, Place], set[str]] = defaultdict(set)
    acts: set[str] = set()
    for config in trained:
        place, found, typed = (
            Place(config.dataset, config.algorithm),
            idle_hparams(catalogue, config),
            without_point(config.typed),
        )
        for name in {*typed, *found}:
            values[name, place].add(repr(typed.get(name)))
            idle[name] |= {place: found[name]} if name in found else {}
            acts |= set() if name in found or _why_idle(name, catalogue, config, catalogue.hparams(config)) else {name}
    unused = [name for name in NEW if idle[name] and name not in acts]
    refuse(
        (f"{name} would have no effect: {next(iter(idle[name].values()))}. Leave it out." for name in unused), heading
    )
    return summed(
        WarningRecord("idle", f"{name} has no effect on {place.algorithm}: {reason}.", "Leave it out.", (place,))
        for name, places in idle.items()
        for place, reason in places.items()
        if name not in acts or len(values[name, place]) > 1
    )
