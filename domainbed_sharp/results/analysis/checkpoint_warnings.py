"""The warnings that depend on which checkpoints an output shows."""

from collections.abc import Callable, Iterable, Iterator

import pandas as pd

from domainbed_sharp.results.analysis.declarations import of_fixed_head, settings_by_row
from domainbed_sharp.results.analysis.selection import ends, searched, single
from domainbed_sharp.results.grouping.comparability import unequal_draws
from domainbed_sharp.store.warnings import Place, WarningRecord, listed


def selection_warnings(
    frame: pd.DataFrame, rules: list[str], selected: Callable[[str], pd.DataFrame]
) -> Iterator[WarningRecord]:
    """The warnings that depend on which checkpoints are shown."""
    flags = frame.columns.intersection(["near_chance", "target_collapsed"])
    for rule in rules if frame[flags].any(axis=None) else ():
        yield from unsound_models(selected(rule))
    if set(rules) - {"last"}:
        yield from _unequal_draws(frame)


def about_checkpoints(kind: str, cause: str, mend: str, rows: pd.DataFrame) -> list[WarningRecord]:
    cells = rows.reindex(columns=["dataset", "algorithm", "test_env_name"]).astype(str).itertuples(index=False)
    places, runs = tuple(dict.fromkeys(Place(*cell) for cell in cells)), tuple(map(str, rows["run"].unique()))
    return [WarningRecord(kind, cause, mend, places, runs)] * bool(places)


def unsound_models(checkpoints: pd.DataFrame) -> list[WarningRecord]:
    """Warn of unsound models. One that diverged is left out, since its whole run gets that better explanation."""
    flags = checkpoints.reindex(columns=["near_chance", "target_collapsed", "diverged"], fill_value=False).astype(bool)
    return about_checkpoints(
        "near_chance",
        "Some models are near chance on the source domains, and such a model is flat because it has learnt nothing.",
        "Draw no conclusion from their sharpness; look at their hyper-parameters. For a model that was trained "
        "elsewhere, check image_size, the normalisation and the order of the classes.",
        checkpoints[flags["near_chance"] & ~flags["diverged"]],
    ) + about_checkpoints(
        "collapsed",
        "Some models have collapsed on the target: they predict one class, so their accuracy is that class's share.",
        "Do not read it as generalisation.",
        checkpoints[flags["target_collapsed"] & ~flags["near_chance"]],
    )


def fixed_head_notes(frame: pd.DataFrame, metrics: Iterable[str]) -> list[WarningRecord]:
    """The notes on a head that did not train, for an output that has no cells to mark."""
    names = [metric for metric in metrics if of_fixed_head(frame, metric).any()]
    cause = f"The head of some runs did not train, so their {listed(names)} is no evidence of flatness."
    return [WarningRecord("fixed_head", cause)] if names else []


def _unequal_draws(frame: pd.DataFrame) -> Iterator[WarningRecord]:
    runs = single(searched(ends(frame)))
    for dataset, own in runs.groupby("dataset", sort=False):
        seeded = [label for label, settings in settings_by_row(own).items() if "seed" in settings]
        draws = own.groupby("algorithm", sort=False)["hparams_seed"].nunique().drop(seeded)
        yield from unequal_draws(str(dataset), draws.to_dict())
